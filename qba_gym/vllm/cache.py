"""Reading vLLM's KV cache, and watching the blocks that it asks for as it forms a batch."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

_BOUNDLESS = 2**30  # blocks, for a model that keeps no KV


class Hit(NamedTuple):
    """How much of a prompt is cached, and what shows cheaply that this has not changed."""

    tokens: int
    last_block: Any = None
    last_hash: Any = None
    next_hash: Any = None


class Cache:
    """What is free, in use and cached. It is plain if it has one KV group of full attention, or none."""

    def __init__(self, scheduler: Any) -> None:
        manager = scheduler.kv_cache_manager
        self.pool, self._coordinator = manager.block_pool, manager.coordinator
        kinds = [type(each).__name__ for each in self._coordinator.single_type_managers]
        self._exists, self.is_plain = bool(kinds), kinds in ([], ["FullAttentionManager"])
        self.block_size, self.shares_prefixes = scheduler.block_size, bool(manager.enable_caching and kinds)
        self.usable_blocks = self.pool.num_gpu_blocks - 1 if kinds else _BOUNDLESS
        self.watermark_blocks = getattr(manager, "watermark_blocks", 0)  # older versions have none
        self.hash_block_size = getattr(self.pool, "hash_block_size", self.block_size)
        self._is_simple = self.is_plain and self.hash_block_size == self.block_size

    def free_blocks(self) -> int:
        return self.pool.get_num_free_blocks() if self._exists else _BOUNDLESS

    def used_tokens(self) -> int:
        return (self.usable_blocks - self.free_blocks()) * self.block_size

    def cached_tokens(self, request: Any) -> int:
        limit = getattr(request, "prefix_cache_hit_limit", None)
        most = request.num_tokens - 1 if limit is None else min(limit, request.num_tokens - 1)
        if not self._is_simple:
            return self._coordinator.find_longest_cache_hit(request.block_hashes, most)[1]
        # A prefix is erased from its end, so the first block that is missing can be found by bisection.
        hashes, find = request.block_hashes, self.pool.get_cached_block
        count = min(most // self.block_size, len(hashes))
        return self.block_size * bisect.bisect_left(
            hashes, True, hi=count, key=lambda each: not find(each, [0])
        )

    def hit_of(self, request: Any) -> Hit:
        tokens, hashes = self.cached_tokens(request), request.block_hashes
        if not self._is_simple:
            return Hit(tokens)
        count = tokens // self.block_size
        last = self.pool.get_cached_block(hashes[count - 1], [0])[0] if count else None
        may_grow = count < min((request.num_tokens - 1) // self.block_size, len(hashes))
        return Hit(tokens, last, last and last.block_hash, hashes[count] if may_grow else None)

    def still_holds(self, hit: Hit) -> bool:
        _, last_block, last_hash, next_hash = hit
        if not self._is_simple or (last_block and last_block.block_hash != last_hash):
            return False
        return not (next_hash and self.pool.get_cached_block(next_hash, [0]))


class Allocations:
    """Reports each request for blocks. It watches only when asked to, since that slows each a little."""

    def __init__(
        self,
        manager: Any,
        decoding: set[Any],
        on_prefill: Callable[[Any, int, int], None],
        on_refusal: Callable[[Any], None],
    ) -> None:
        self._manager, self._allocate, self._decoding = manager, manager.allocate_slots, decoding
        self._on_prefill, self._on_refusal = on_prefill, on_refusal
        self.decodes: list[Any] = []

    def watch(self, is_on: bool) -> None:
        self._manager.allocate_slots = self._watched if is_on else self._allocate

    def _watched(self, request: Any, num_new_tokens: int, *others: Any, **keywords: Any) -> Any:
        blocks = self._allocate(request, num_new_tokens, *others, **keywords)
        if request in self._decoding:
            if blocks is not None:
                self.decodes.append(request)
        elif blocks is None:
            self._on_refusal(request)
        else:
            hits = others[0] if others else keywords.get("num_new_computed_tokens", 0)
            self._on_prefill(request, num_new_tokens, hits + keywords.get("num_external_computed_tokens", 0))
        return blocks
