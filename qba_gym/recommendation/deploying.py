"""The routers that real programs have, and the commands that start a fleet behind each."""

import json
import shlex

from qba_gym.baselines.names import settings_of
from qba_gym.baselines.routers import (
    CacheAware,
    KvCost,
    LeastLoaded,
    LMetric,
    PowerOfTwo,
    RoundRobin,
    Router,
    VllmBalancer,
)
from qba_gym.scenario import Engine

# The simpler to run come first, since ties go to those.
REAL_ROUTERS: tuple[Router, ...] = (
    *(RoundRobin(), LeastLoaded(), PowerOfTwo(), VllmBalancer(), CacheAware()),
    *(CacheAware(threshold, gap) for threshold in (0.3, 0.1) for gap in (16, 4)),
    *(LMetric(), KvCost()),
)
_POLICIES = {
    RoundRobin: ["round_robin"],
    LeastLoaded: ["cache_aware", "--cache-threshold", "1"],  # which no match exceeds
    PowerOfTwo: ["power_of_two"],
    CacheAware: ["cache_aware"],
    LMetric: ["kv_aware"],
}
_EVENTS = shlex.join(["--kv-events-config", json.dumps({"enable_kv_cache_events": True, "publisher": "zmq"})])


def is_real(router: Router) -> bool:
    return router in REAL_ROUTERS or type(router) is CacheAware


def commands_for(router: Router, replicas: int, flags: str, engine: Engine) -> tuple[str, ...]:
    """The one for each replica, which has these `flags`, and then any for the router."""
    if replicas == 1:
        return (f"vllm serve MODEL {flags}",)
    if isinstance(router, VllmBalancer):  # several API servers would each count only their own requests
        return (f"vllm serve MODEL {flags} --data-parallel-size {replicas} --api-server-count 1",)
    publishes = isinstance(router, KvCost | LMetric) and engine.prefix_caching
    flags += f" {_EVENTS}" if publishes else ""
    if isinstance(router, KvCost):
        return f"python -m dynamo.vllm --model MODEL {flags}", "python -m dynamo.frontend --router-mode kv"

    hosts = [f"HOST{number}" for number in range(1, replicas + 1)]
    words = ["vllm-router", "--policy", *_POLICIES[type(router)]]
    for key, value in settings_of(router).items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    if publishes:
        words += ["--kv-event-model", "MODEL", "--kv-event-block-size", str(engine.block_size)]
        words += [f"--kv-event-source=http://{host}:8000=tcp://{host}:5557" for host in hosts]
    words += ["--worker-urls", *(f"http://{host}:8000" for host in hosts)]
    return f"vllm serve MODEL {flags}", shlex.join(words)
