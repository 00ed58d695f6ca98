"""The plug-in: `vllm serve MODEL --scheduler-cls qba_gym.vllm.Scheduler`. Only that name imports vLLM."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"scheduler": ["Scheduler"]})
