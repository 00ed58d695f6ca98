"""The commands that start a fleet's replicas and their router."""

import json
import shlex

from qba_gym.agents.serving import model_word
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
from qba_gym.sizing.setups import serve_command

_POLICIES = {
    RoundRobin: ["round_robin"],
    LeastLoaded: ["cache_aware", "--cache-threshold", "1"],  # which no match exceeds
    PowerOfTwo: ["power_of_two"],
    CacheAware: ["cache_aware"],
    LMetric: ["kv_aware"],
}
_EVENTS = shlex.join(["--kv-events-config", json.dumps({"enable_kv_cache_events": True, "publisher": "zmq"})])
_DISCOVERY = "--discovery-backend file"  # or Dynamo needs etcd


def commands_for(router: Router, replicas: int, flags: str, engine: Engine) -> tuple[str, ...]:
    """The one for each replica, which has these `flags`, and then any for the router."""
    if replicas == 1:
        return (serve_command(engine, flags),)
    if isinstance(router, VllmBalancer):  # several API servers would each count only their own requests
        return (serve_command(engine, f"{flags} --data-parallel-size {replicas} --api-server-count 1"),)
    publishes = isinstance(router, KvCost | LMetric) and engine.prefix_caching
    flags += f" {_EVENTS}" if publishes else ""
    if isinstance(router, KvCost):
        unheard = "" if publishes else " --no-router-kv-events"
        return (
            f"python -m dynamo.vllm {_DISCOVERY} --model {shlex.quote(model_word(engine))} {flags}",
            f"python -m dynamo.frontend {_DISCOVERY} --router-mode kv{unheard}",
        )

    hosts = [f"HOST{number}" for number in range(1, replicas + 1)]
    words = ["vllm-router", "--policy", *_POLICIES[type(router)]]
    for key, value in settings_of(router).items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    if publishes:
        words += ["--kv-event-model", model_word(engine), "--kv-event-block-size", str(engine.block_size)]
        words += [f"--kv-event-source=http://{host}:8000=tcp://{host}:5557" for host in hosts]
    words += ["--worker-urls", *(f"http://{host}:8000" for host in hosts)]
    return serve_command(engine, flags), shlex.join(words)
