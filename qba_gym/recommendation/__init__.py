"""From a server and its traffic to the flags of `vllm serve`."""
