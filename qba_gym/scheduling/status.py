"""What a server reports about itself. Observations read only this and the queue."""

from typing import NamedTuple

from qba_gym._compile import inlined


class Status(NamedTuple):
    """Amounts are in tokens. Those of the batch are for the one being formed, or else the last one."""

    kv_used: int
    kv_capacity: int
    kv_safe: float  # a new request is admitted only if the batch stays within this
    kv_planned: int  # in use, or promised to the batch
    token_budget: int
    decode_tokens: int
    prefill_tokens: int
    decoding: int  # the requests behind `decode_tokens`, and on vLLM see `seemingly_decoding`
    running: int  # those, and the ones whose prompts end in the batch or, on vLLM, are under way
    running_limit: int
    preempted: int  # requests that wait to be resumed
    prefill_left: int  # of prompts that are partly processed
    first_tokens: int  # the most that a request emits with the end of its prompt
    reserves_prompts: bool  # whether a whole prompt must fit, and not only its first chunk


@inlined
def budget_left(status: Status) -> int:
    return status.token_budget - status.decode_tokens - status.prefill_tokens


@inlined
def kv_needed(prefill: int, first_tokens: int, budget: int, reserves_prompts: bool) -> int:
    """The KV that must be free to admit a request with this much left to prefill."""
    return prefill + first_tokens if reserves_prompts or prefill <= budget else budget


@inlined
def would_fit(status: Status, prompt: int, first_tokens: int) -> bool:
    needed = kv_needed(prompt, first_tokens, budget_left(status), status.reserves_prompts)
    return status.kv_planned + needed <= status.kv_safe


@inlined
def seemingly_decoding(scheduled: int, ending: int, budget: int) -> int:
    """Under async scheduling a batch leaves out the requests whose last token is on its way. They count too.

    They never use up the `budget` that is left, since being asked for a pick with none would reveal them.
    """
    return scheduled + min(ending, max(budget - 1, 0))


@inlined
def as_if_none_ends(status: Status) -> Status:
    """The open batch as if no response ended in it. The true figures would reveal that one does."""
    return Status(
        status.kv_used,
        status.kv_capacity,
        status.kv_safe,
        status.kv_used + status.prefill_tokens + status.running * status.first_tokens,
        status.token_budget,
        min(status.decoding * status.first_tokens, status.token_budget),
        status.prefill_tokens,
        status.decoding,
        status.running,
        status.running_limit,
        status.preempted,
        status.prefill_left,
        status.first_tokens,
        status.reserves_prompts,
    )
