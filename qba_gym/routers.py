"""Routers for a fleet: those of vLLM, vllm-router, Dynamo and llm-d, a stronger one, and your own."""

from qba_gym.baselines.routers import (
    CacheAware,
    KvCost,
    LeastDelay,
    LeastLoaded,
    LMetric,
    PowerOfTwo,
    RoundRobin,
    Score,
    VllmBalancer,
    Weighted,
)

__all__ = [
    "CacheAware",
    "KvCost",
    "LMetric",
    "LeastDelay",
    "LeastLoaded",
    "PowerOfTwo",
    "RoundRobin",
    "Score",
    "VllmBalancer",
    "Weighted",
]
