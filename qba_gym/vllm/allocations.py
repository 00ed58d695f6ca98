"""vLLM keeps the batch that it is forming to itself, but asks for the blocks of each chunk in it."""

from collections.abc import Callable
from typing import Any


class Allocations:
    """Reports those requests while it `watches`, which slows every one of them a little."""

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
