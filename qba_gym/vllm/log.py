"""The plug-in's log."""

import logging

log = logging.getLogger("vllm.qba_gym")  # under vLLM's own, so that the server's log shows it
