"""The pool of KV blocks, and the prefix cache in it.

Blocks that cache nothing are interchangeable, so they are only counted. Cached ones are kept as *extents*:
consecutive blocks of one named run of tokens that have had the same history. That does for a long prompt in
a few steps what vLLM does block by block.

Extents that nobody uses form the free list, whose ends are extent 0. Blocks are erased from its head, and an
extent's last block goes first. An extent in use is not in that list, so its `before` leads to the one that
its first user published before it. The index is a ring of links for each bucket of names, oldest first.
The links of extent e are at e, and those that begin the buckets come after all extents.
"""

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, scrambled
from qba_gym.engine import server
from qba_gym.engine.state import Sim, run_with
from qba_gym.engine.vllm_server.state import VllmServer

_NONE = 0
_NO_END = 2**31 - 1


@server.open_server.register(VllmServer)
def _open(sim: Sim) -> None:
    extents, links = sim.server.extents, sim.server.links
    if len(extents):
        extents[_NONE].before = extents[_NONE].after = _NONE
    for bucket in range(len(extents), len(links)):
        links[bucket].before = links[bucket].after = bucket


@inlined
def blocks_for(limits: Record, tokens: int) -> int:
    return (tokens + limits.block_size - 1) // limits.block_size


@rarely_called
def find_hits(sim: Sim, index: int, known: int) -> tuple[int, int]:
    """The longest run of a request's first blocks that is cached, and how many of those are in use.

    At least one token is left to compute, since that gives the next one.
    """
    hits = in_use = 0
    most = (known - 1) // sim.server.limits.block_size if sim.server.limits.caches else 0
    while hits < most:
        extent, end = _oldest_copy(sim, index, hits)
        if extent == _NONE:
            break
        in_use += (min(end, most) - hits) * (sim.server.extents[extent].users > 0)
        hits = min(end, most)
    return hits, in_use


@rarely_called
def take_hits(sim: Sim, entry: Record, hits: int) -> None:
    vllm, position = sim.server, 0
    while position < hits:
        index, end = _oldest_copy(sim, entry.request, position)
        if position > vllm.extents[index].first:
            _split_off_below(vllm, index, position)
        position = min(end, hits)
        if position < vllm.extents[index].end:
            index = _split_off_below(vllm, index, position)
        extent = vllm.extents[index]
        if extent.users == 0:
            _uncache(vllm, index, extent.end - extent.first)
            vllm.state.free_blocks -= extent.end - extent.first
        extent.users += 1
    entry.held = entry.hits = entry.published = hits
    entry.computed, entry.last_extent = hits * vllm.limits.block_size, _NONE


@inlined
def grow(vllm: VllmServer, entry: Record, held: int) -> None:
    """Blocks that cache nothing are taken first."""
    vllm.state.free_blocks -= held - entry.held
    entry.held = held
    if vllm.state.cached_free > vllm.state.free_blocks:
        _erase_oldest(vllm)


@inlined
def publish(sim: Sim, entry: Record, tokens: int) -> None:
    """Make the full blocks among a request's first so many tokens findable."""
    limits = sim.server.limits
    if limits.caches and tokens >= (entry.published + 1) * limits.block_size:
        _publish(sim, entry, tokens // limits.block_size)


@rarely_called
def release(sim: Sim, entry: Record) -> None:
    """Last block first."""
    state, extents = sim.server.state, sim.server.extents
    state.free_blocks += entry.held - entry.published
    position, own = entry.published, entry.last_extent
    while position > 0:
        # A hit is still the oldest copy, since it cannot be erased while it is in use.
        index = own if position > entry.hits else _oldest_copy(sim, entry.request, position - 1)[0]
        extent = extents[index]
        position, own = extent.first, extent.before
        extent.users -= 1
        if extent.users == 0:
            _link_after(extents, extents[_NONE].before, index)
            state.free_blocks += extent.end - extent.first
            state.cached_free += extent.end - extent.first
            state.recent_free += extent.end - extent.first
            state.first_recent = index if state.first_recent == _NONE else state.first_recent
            extent.freed_at = sim.replica.clock
    entry.held = entry.hits = entry.published = entry.computed = 0


@inlined
def freed_since(vllm: VllmServer, time: float) -> int:
    """The free blocks that cache something and were freed at this time or later. It must never fall."""
    state = vllm.state
    state.recent_since = max(state.recent_since, time)
    while state.first_recent != _NONE and vllm.extents[state.first_recent].freed_at < state.recent_since:
        extent = vllm.extents[state.first_recent]
        state.recent_free, state.first_recent = state.recent_free - (extent.end - extent.first), extent.after
    return state.recent_free


@server.age_overwritten.register(VllmServer)
def _age_overwritten(sim: Sim, tokens: int) -> float:
    vllm, now, seconds = sim.server, sim.replica.clock, sim.queue.state.terms.protect_cache
    over = blocks_for(vllm.limits, tokens) - vllm.state.free_blocks + freed_since(vllm, now - seconds)
    age, index = seconds, vllm.state.first_recent
    while over > 0 and index != _NONE:
        extent = vllm.extents[index]
        over, age, index = over - (extent.end - extent.first), now - extent.freed_at, extent.after
    return age if over <= 0 else 0.0


@inlined
def oldest_recent(vllm: VllmServer) -> float:
    """When the first of those was freed."""
    return np.inf if vllm.state.first_recent == _NONE else vllm.extents[vllm.state.first_recent].freed_at


@inlined
def _uncache(vllm: VllmServer, index: int, blocks: int) -> None:
    """So many of a free extent's blocks are taken. If those are all, it leaves the free list."""
    state, extent = vllm.state, vllm.extents[index]
    state.cached_free -= blocks
    state.recent_free -= blocks * (extent.freed_at >= state.recent_since)
    if blocks == extent.end - extent.first:
        state.first_recent = extent.after if state.first_recent == index else state.first_recent
        _unlink(vllm.extents, index)


@rarely_called
def _publish(sim: Sim, entry: Record, full_blocks: int) -> None:
    vllm = sim.server
    while entry.published < full_blocks:
        name, end = _name_of(sim, entry.request, entry.published)
        last, newest = vllm.extents[entry.last_extent], vllm.links[_bucket(vllm, name)].before
        if newest != entry.last_extent or last.name != name or last.users > 1:
            index = _new_extent(vllm)
            last = vllm.extents[index]
            last.name, last.first, last.users, last.before = name, entry.published, 1, entry.last_extent
            _link_after(vllm.links, newest, index)
            entry.last_extent = index
        entry.published = last.end = min(end, full_blocks)


@rarely_called
def _erase_oldest(vllm: VllmServer) -> None:
    state = vllm.state
    while state.cached_free > state.free_blocks:
        index = vllm.extents[_NONE].after
        extent = vllm.extents[index]
        erased = min(state.cached_free - state.free_blocks, extent.end - extent.first)
        _uncache(vllm, index, erased)
        extent.end -= erased
        if extent.end == extent.first:
            _unlink(vllm.links, index)
            extent.after, state.spare_extent = state.spare_extent, index


@rarely_called
def _split_off_below(vllm: VllmServer, index: int, position: int) -> int:
    """Returns a new extent for the blocks before this position."""
    lower = _new_extent(vllm)
    vllm.extents[lower] = vllm.extents[index]
    vllm.extents[lower].end = vllm.extents[index].first = position
    _link_after(vllm.links, index, lower)
    if vllm.extents[index].users == 0:
        _link_after(vllm.extents, index, lower)
    else:
        vllm.extents[index].before = lower
    return lower


@rarely_called
def _oldest_copy(sim: Sim, index: int, position: int) -> tuple[int, int]:
    """The extent with the oldest copy of a request's block, or _NONE, and how far it stays the oldest."""
    vllm = sim.server
    name, end = _name_of(sim, index, position)
    bucket = _bucket(vllm, name)
    link = vllm.links[bucket].after
    while link != bucket:
        extent = vllm.extents[link]
        if extent.name == name and extent.end > position:
            if extent.first <= position:
                return link, min(end, extent.end)
            end = min(end, extent.first)
        link = vllm.links[link].after
    return _NONE, position


@inlined
def _name_of(sim: Sim, index: int, position: int) -> tuple[np.uint64, int]:
    """The name of the run in which a request's block ends, and the first block that ends beyond it."""
    request, size = sim.requests[index], sim.server.limits.block_size
    last_token = (position + 1) * size - 1
    if last_token >= request.prefix_tokens:
        return scrambled(~np.uint64(index)), _NO_END  # no other request has these tokens
    run, end = run_with(sim, request, last_token)
    return sim.prefixes[request.first_prefix + run], max(end // size, position + 1)


@inlined
def _bucket(vllm: VllmServer, name: np.uint64) -> int:
    buckets = len(vllm.links) - len(vllm.extents)  # a power of two
    return len(vllm.extents) + int(np.int64(name & np.uint64(buckets - 1)))


@inlined
def _new_extent(vllm: VllmServer) -> int:
    state, index = vllm.state, vllm.state.spare_extent
    if index == _NONE:
        state.extents_used += 1
        return state.extents_used
    state.spare_extent = vllm.extents[index].after
    return index


@inlined
def _link_after(ring: Array, before: int, index: int) -> None:
    after = ring[before].after
    ring[index].before, ring[index].after = before, after
    ring[before].after = ring[after].before = index


@inlined
def _unlink(ring: Array, index: int) -> None:
    before, after = ring[index].before, ring[index].after
    ring[before].after, ring[after].before = after, before
