"""Classes by cache in a live server, as `engine/vllm_server/choosing.py` has them in a simulated one."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.rules import LONG
from qba_gym.scheduling.state import NOBODY
from qba_gym.vllm.cache import Cache, Hit


class ByCache:
    """`waiting` has vLLM's requests by handle, and `seconds` is the longest that a block can be protected."""

    def __init__(
        self,
        queue: OnlineQueue,
        cache: Cache,
        waiting: Mapping[int, Any],
        seconds: float,
        now: Callable[[], float],
    ) -> None:
        self._queue, self._cache, self._waiting = queue, cache, waiting
        self._hits: dict[int, Hit] = {}  # as the queue last heard
        self._recent = _RecentBlocks(cache.pool, seconds, now) if seconds else None

    def forget(self, handle: int) -> None:
        self._hits.pop(handle, None)

    def look_up(self) -> list[int]:
        """Returns the handles whose class may have changed."""
        hits, still_holds, moved = self._hits, self._cache.still_holds, list[int]()
        while True:
            handles = self._queue.list_oldest()
            if not (stale := [each for each in handles if each not in hits or not still_holds(hits[each])]):
                return moved
            hits.update((handle, self._cache.hit_of(self._waiting[handle])) for handle in stale)
            if not self._queue.note_cached([(handle, hits[handle].tokens) for handle in stale]):
                return moved
            moved += stale

    def look_up_harm(self, now: float) -> None:
        """What the observation "cache" shows of a promotion."""
        queue, cache = self._queue, self._cache
        if (head := int(queue.state["oldest"][LONG])) == NOBODY:
            return
        cached = queue.entries["cached_tokens"][head] = cache.cached_tokens(self._waiting[head])
        if recent := self._recent:
            blocks = 1, math.ceil((queue.entries["prompt"][head] - cached) / cache.block_size)
            queue.state["ages_overwritten"] = [
                recent.age_of_last(each - cache.free_blocks(), now) for each in blocks
            ]

    def spare_recent(self, leader: int, now: float) -> int | None:
        if self._recent is None:
            return leader
        spare_blocks = self._cache.free_blocks() - self._recent.count(now)
        return self._queue.spare_recent(leader, spare_blocks * self._cache.block_size)


class _RecentBlocks:
    """The free blocks that cache something and were freed in the last `seconds`. It watches vLLM's pool."""

    def __init__(self, pool: Any, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self._freed_at: dict[int, float] = {}  # by block id, earliest first
        self._earliest = -math.inf  # no time in there is before this
        free_list = pool.free_block_queue  # to whose tail go the blocks that cache something
        self._append, self._touch, self._take = free_list.append_n, pool.touch, pool.get_new_blocks
        free_list.append_n, pool.touch, pool.get_new_blocks = self._freed, self._found, self._taken
        self._reset, pool.reset_prefix_cache = pool.reset_prefix_cache, self._emptied

    def count(self, now: float) -> int:
        freed_at, since = self._freed_at, now - self._seconds
        if self._earliest < since:
            for id in list(itertools.takewhile(lambda id: freed_at[id] < since, freed_at)):
                del freed_at[id]
            self._earliest = next(iter(freed_at.values()), now)
        return len(freed_at)

    def age_of_last(self, beyond_free: int, now: float) -> float:
        """Of the blocks that are taken, if those are so many more than all the free ones."""
        if (over := beyond_free + self.count(now)) <= 0:
            return self._seconds
        return now - next(itertools.islice(self._freed_at.values(), over - 1, None), now)

    def _freed(self, blocks: list[Any]) -> None:
        self._append(blocks)
        freed_at, now = self._freed_at, self._now()
        for block in blocks:
            if block.block_hash is not None:
                freed_at[block.block_id] = now

    def _emptied(self) -> bool:
        if has_reset := bool(self._reset()):
            self._freed_at.clear()
        return has_reset

    def _found(self, blocks: Any) -> None:
        self._touch(blocks)
        self._reused(blocks)

    def _taken(self, num_blocks: int) -> Any:
        self._reused(blocks := self._take(num_blocks))
        return blocks

    def _reused(self, blocks: Any) -> None:
        forget = self._freed_at.pop
        for block in blocks:
            forget(block.block_id, None)
