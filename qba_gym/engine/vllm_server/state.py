"""The memory of vLLM's server."""

from typing import NamedTuple

import numpy as np

from qba_gym._checks import InputError
from qba_gym._compile import Array, Record, record
from qba_gym.engine import server
from qba_gym.engine.state import NO_REQUEST, Sim
from qba_gym.scenario import Engine, limits_of
from qba_gym.scheduling.caching import LOOK_UP, LOOKED_UP

MAX_TOTAL_BLOCKS = 100_000_000

LIMITS = record(
    token_budget="i8",
    running_limit="i8",
    chunk_limit="i8",
    block_size="i8",
    usable_blocks="i8",
    watermark_blocks="i8",
    is_async="?",
    caches="?",
    is_by_priority="?",
    resumes_first="?",  # a preempted request goes before new ones of any priority
)

STATE = record(
    free_blocks="i8",
    cached_free="i8",  # of those, the ones that still cache something
    # Of those in turn, the ones that were freed since a time, and the first of their extents.
    recent_free="i8",
    recent_since="f8",
    first_recent="i8",
    spare_extent="i8",  # the first of a chain of erased ones
    extents_used="i8",
    running="i8",
    preempted="i8",
    prefill_left="i8",
    # The batch being formed, or the last one.
    decoding="i8",
    ending="i8",  # running requests that it leaves out, since their last token is on its way
    prefill_tokens="i8",
    context="i8",  # the tokens that it attends to
    pairs="f8",
    kv_at_opening="i8",
    # A request that did not fit, and the blocks that it needs until some are freed or shared.
    misfit="i8",
    misfit_needs="i8",
)

ACTIVE = record(
    preempted_at="f8",
    request="u4",
    prompt="i4",
    total="i4",  # prompt and response
    known="i4",  # the prompt, and the response that has come back so far
    computed="i4",  # of those, the tokens that are in the cache or scheduled
    held="i4",  # blocks, of which it found the first `hits` in the cache and took the rest from the free list
    hits="i4",
    published="i4",
    last_extent="u4",
    chunk="i4",  # in the open batch, once the running requests have been passed
    is_prefilling="?",
    emits="?",  # the open batch gives it a token
    in_flight="?",  # the batch that is running will
)

EXTENT = record(name="u8", freed_at="f8", first="i4", end="i4", users="i4", before="u4", after="u4")
LINK = record(before="u4", after="u4")


class VllmServer(NamedTuple):
    limits: Record
    state: Record
    active: Array  # the running requests in their order of admission, then the preempted
    extents: Array  # this and `links` are empty without prefix caching
    links: Array
    due: Array  # scratch for skipping
    look_ups: Array  # and for choosing


def allocate(engine: Engine, rows: int, requests: int) -> VllmServer:
    assert engine.block_size is not None
    count = engine.kv_capacity // engine.block_size
    listed = count if engine.prefix_caching else 0
    if rows * listed > MAX_TOTAL_BLOCKS:
        raise InputError(
            f"{rows:,} envs of {count:,} KV blocks exceed the limit of {MAX_TOTAL_BLOCKS:,} blocks in "
            "memory; use fewer envs"
        )
    limits, running = np.zeros(rows, LIMITS), limits_of(engine).running
    is_by_priority = engine.scheduling_policy == "priority"
    resumes_first = not is_by_priority or bool(engine.tier_quota)
    limits[:] = (
        *(engine.token_budget, running, engine.long_prefill_tokens or engine.token_budget),
        *(engine.block_size, count - 1, int((engine.watermark or 0) * count)),
        *(engine.async_scheduling, engine.prefix_caching, is_by_priority, resumes_first),
    )
    states = np.zeros(rows, STATE)
    states["free_blocks"], states["misfit"] = count - 1, NO_REQUEST
    return VllmServer(
        limits,
        states,
        # If a new request starts only when none is preempted, there are never more than can run.
        np.zeros((rows, (min(requests, running) if resumes_first else requests) + 1), ACTIVE),
        np.zeros((rows, listed), EXTENT),
        np.zeros((rows, listed and listed + (1 << (listed // 8).bit_length())), LINK),
        np.zeros((rows, engine.block_size), np.int32),
        np.zeros((rows, 2 * LOOKED_UP), LOOK_UP),
    )


@server.copy_server.register(VllmServer)
def _copy(sims: Sim, row: int, copies: Sim, to: int) -> None:
    source, copy = sims.server, copies.server
    copy.state[to] = source.state[row]
    if source.limits[row].caches:
        for index in range(source.state[row].extents_used + 1):
            copy.extents[to, index], copy.links[to, index] = (
                source.extents[row, index],
                source.links[row, index],
            )
        for bucket in range(source.extents.shape[1], source.links.shape[1]):
            copy.links[to, bucket] = source.links[row, bucket]
