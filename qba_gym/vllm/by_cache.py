"""Classes by cache in a live server, as `engine/vllm_server/choosing.py` has them in a simulated one."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from qba_gym.scheduling.online import OnlineQueue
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

    def look_up(self) -> None:
        while True:
            handles, hits, still_holds = self._queue.list_oldest(), self._hits, self._cache.still_holds
            if not (stale := [each for each in handles if each not in hits or not still_holds(hits[each])]):
                return
            hits.update((handle, self._cache.hit_of(self._waiting[handle])) for handle in stale)
            if not self._queue.note_cached([(handle, hits[handle].tokens) for handle in stale]):
                return

    def spare_recent(self, leader: int, now: float) -> int | None:
        if self._recent is None:
            return leader
        spare_blocks = self._cache.free_blocks() - self._recent.count(now)
        return self._queue.spare_recent(leader, spare_blocks * self._cache.block_size)


class _RecentBlocks:
    """The free blocks that cache something and were freed in the last `seconds`. It watches vLLM's pool."""

    def __init__(self, pool: Any, seconds: float, now: Callable[[], float]) -> None:
        self._seconds, self._now = seconds, now
        self._freed_at: dict[int, float] = {}  # by block id
        self._freeings: deque[tuple[float, list[int]]] = deque()
        free_list = pool.free_block_queue  # to which only blocks that cache something are appended
        self._append, self._touch, self._take = free_list.append_n, pool.touch, pool.get_new_blocks
        free_list.append_n, pool.touch, pool.get_new_blocks = self._freed, self._found, self._taken

    def count(self, now: float) -> int:
        while self._freeings and self._freeings[0][0] < now - self._seconds:
            time, ids = self._freeings.popleft()
            for id in ids:
                if self._freed_at.get(id) == time:
                    del self._freed_at[id]
        return len(self._freed_at)

    def _freed(self, blocks: list[Any]) -> None:
        self._append(blocks)
        if blocks:
            now, ids = self._now(), [block.block_id for block in blocks]
            self.count(now)  # which bounds the memory
            self._freeings.append((now, ids))
            self._freed_at.update(dict.fromkeys(ids, now))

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
