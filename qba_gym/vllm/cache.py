"""Reads vLLM's KV cache, without a trace in its statistics."""

import bisect
from typing import Any

_BOUNDLESS = 2**30  # blocks, for a model that keeps no KV


class Cache:
    def __init__(self, scheduler: Any) -> None:
        manager = scheduler.kv_cache_manager
        self._pool, self._coordinator = manager.block_pool, manager.coordinator
        kinds = [type(each).__name__ for each in self._coordinator.single_type_managers]
        self._exists, self.is_plain = bool(kinds), kinds in ([], ["FullAttentionManager"])
        self.block_size, self.shares_prefixes = scheduler.block_size, bool(manager.enable_caching and kinds)
        self.usable_blocks = self._pool.num_gpu_blocks - 1 if kinds else _BOUNDLESS
        self.watermark_blocks = getattr(manager, "watermark_blocks", 0)  # older versions have none
        self.hash_block_size = getattr(self._pool, "hash_block_size", self.block_size)

    def free_blocks(self) -> int:
        return self._pool.get_num_free_blocks() if self._exists else _BOUNDLESS

    def used_tokens(self) -> int:
        return (self.usable_blocks - self.free_blocks()) * self.block_size

    def cached_tokens(self, request: Any) -> int:
        limit = getattr(request, "prefix_cache_hit_limit", None)
        most = request.num_tokens - 1 if limit is None else min(limit, request.num_tokens - 1)
        if not (self.is_plain and self.hash_block_size == self.block_size):
            return self._coordinator.find_longest_cache_hit(request.block_hashes, most)[1]
        # A prefix is erased from its end, so the first block that is missing can be found by bisection.
        hashes, find = request.block_hashes, self._pool.get_cached_block
        count = min(most // self.block_size, len(hashes))
        return self.block_size * bisect.bisect_left(
            hashes, True, hi=count, key=lambda each: not find(each, [0])
        )
