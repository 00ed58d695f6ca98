"""The waiting request that vLLM's server tries next, which under classes by cache depends on its pool."""

from qba_gym._compile import rarely_called
from qba_gym.engine import lifecycle, server
from qba_gym.engine.state import Sim
from qba_gym.engine.vllm_server import pool
from qba_gym.engine.vllm_server.batch import room
from qba_gym.engine.vllm_server.state import VllmServer
from qba_gym.scheduling import caching
from qba_gym.scheduling.state import NOBODY


@server.next_waiting.register(VllmServer)
def next_waiting(sim: Sim) -> int:
    return _by_cache(sim) if caching.looks_up(sim.queue.state) else lifecycle.next_by_rule(sim)


@rarely_called
def _by_cache(sim: Sim) -> int:
    vllm, has_moved = sim.server, True
    if room(vllm) <= 0:
        return NOBODY
    while has_moved:
        look_ups = vllm.look_ups[: caching.list_oldest(sim.queue, vllm.look_ups)]
        for found in look_ups:
            found.cached_tokens = server.find_cached(sim, sim.queue.entries[found.handle].id)[0]
        has_moved = caching.note_cached(sim.queue, look_ups)
        for found in look_ups[: len(look_ups) * has_moved]:
            entry = sim.queue.entries[found.handle]
            lifecycle.change_class(sim, entry.id, entry.predicted_class)
    leader, seconds = lifecycle.next_by_rule(sim), caching.protected_seconds(sim.queue.state)
    if seconds == 0 or vllm.state.running == 0:
        return leader
    spare_blocks = vllm.state.free_blocks - pool.freed_since(vllm, sim.replica.clock - seconds)
    return caching.spare_recent(sim.queue, leader, spare_blocks * vllm.limits.block_size)
