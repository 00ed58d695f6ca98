"""The online router: everything that it is told, as it happens.

    consider → (choose →) dispatch → first_token → leave

Between the first two, a router that hears its replicas' caches is given each one's `cached` tokens.
"""

import numpy as np

from qba_gym._compile import inlined
from qba_gym.routing import runs
from qba_gym.routing.state import Prompt, Router

_MEMORY = 256  # requests
_FIRST_GUESS = 128.0  # of a response's tokens


@inlined
def open_router(router: Router, seed: int) -> None:
    """For one whose loads are all 0."""
    router.state.seed, router.state.response = seed, _FIRST_GUESS
    runs.clear(router)


@inlined
def consider(router: Router, prompt: Prompt) -> None:
    state = router.state
    state.log_prompt += (np.log(prompt.tokens) - state.log_prompt) / min(state.dispatched + 1, _MEMORY)
    for replica in range(len(router.loads) if len(router.buckets) else 0):
        if state.counts_held:
            router.loads[replica].already_held = runs.matched_tokens(router, replica, prompt)
        else:
            router.loads[replica].cached = runs.matched_tokens(router, replica, prompt)


@inlined
def dispatch(router: Router, replica: int, prompt: Prompt) -> int:
    """Returns the tokens that it takes to be uncached there, which `first_token` is to be given."""
    load = router.loads[replica]
    router.state.dispatched += 1
    load.in_flight += 1
    load.sent_since += 1
    load.prefill += prompt.tokens - load.cached
    gained = runs.hold(router, replica, prompt) if len(router.buckets) else 0
    if router.state.counts_held:
        load.held += gained + prompt.tokens - prompt.named_tokens
    elif len(router.buckets):
        runs.release(router, replica, prompt)
    return prompt.tokens - load.cached


@inlined
def first_token(router: Router, replica: int, uncached: int) -> None:
    """Also for a request that leaves without one."""
    router.loads[replica].prefill -= uncached


@inlined
def leave(router: Router, replica: int, prompt: Prompt, response_tokens: int) -> None:
    """A request that was given up has 0 tokens of response."""
    state, load = router.state, router.loads[replica]
    load.in_flight -= 1
    if state.counts_held:
        lost = runs.release(router, replica, prompt) if len(router.buckets) else 0
        load.held -= lost + prompt.tokens - prompt.named_tokens
    if response_tokens:
        state.answered += 1
        state.response += (response_tokens - state.response) / min(state.answered + 1, _MEMORY)


@inlined
def report(router: Router, replica: int, waiting: int, running: int, kv_tokens: int) -> None:
    load = router.loads[replica]
    load.waiting, load.running, load.sent_since = waiting, running, 0
    load.kv_share = kv_tokens / router.state.terms.kv_capacity
