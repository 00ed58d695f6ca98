"""Our compiled router without an engine, told of events by hand. A prompt is a list of 16-token blocks."""

import numba
import numpy as np

from qba_gym._compile import by_reference, row_of
from qba_gym._compile.linking import KERNEL_OPTIONS
from qba_gym.baselines.routers import routing_of
from qba_gym.engine.requests import named_runs
from qba_gym.scheduling import ledger, routing_rules

BLOCK = 16
OPEN, CONSIDER, CHOOSE, DISPATCH, FIRST_TOKEN, LEAVE = range(6)


@numba.njit(**KERNEL_OPTIONS)
def _tell(routers, event, replica, names, tokens):
    router = by_reference(row_of(routers, 0))
    prompt = ledger.Prompt(BLOCK * len(names), BLOCK * len(names), names, np.nan, names[:0])
    if event == CHOOSE:
        return routing_rules.choose(router, prompt)
    if event == DISPATCH:
        return ledger.dispatch(router, replica, prompt)
    if event == OPEN:
        ledger.open_router(router, 0)
    elif event == CONSIDER:
        ledger.consider(router, prompt)
    elif event == FIRST_TOKEN:
        ledger.first_token(router, replica, tokens)
    else:
        ledger.leave(router, replica, prompt, 0)
    return 0


class Replay:
    def __init__(self, router, replicas, kv_capacity=10**6):
        terms = ledger.Terms(kv_capacity, 0.01, 1e-4, 1e-7, np.inf, BLOCK)
        self.routers = ledger.with_room(ledger.allocate(1, routing_of(router), terms, replicas, 256), 50_000)
        self.loads, self.sent = self.routers.loads[0], {}
        self._tell(OPEN)

    def _tell(self, event, blocks=(), replica=0, tokens=0):
        return _tell(self.routers, event, replica, named_runs(np.array([0, len(blocks)]), blocks), tokens)

    def choice(self, blocks, cached=None, seed=0):
        """`cached` is what each replica's events say that it holds of the prompt."""
        self._tell(CONSIDER, blocks)
        if cached is not None and self.routers.state["hears_caches"][0]:
            self.loads["cached"] = cached
        self.routers.state["seed"] = seed
        return self._tell(CHOOSE, blocks)

    def best(self, blocks, cached=None):
        """Every choice that its random ties allow."""
        return {self.choice(blocks, cached, seed) for seed in range(64)}

    def send(self, request, blocks, replica):
        self.sent[request] = blocks, replica, self._tell(DISPATCH, blocks, replica)

    def end(self, request):
        self._tell(LEAVE, *self.sent.pop(request)[:2])

    def play(self, events):
        """Yields each real choice with ours. A prompt carries on an earlier one, or none, by new blocks."""
        prompts = []
        for kind, request, *rest in events:
            if kind == "send":
                earlier, kept, new, cached, real = rest
                prompts.append(prompt_after(prompts, earlier, kept, new))
                yield real, self.best(prompts[request], cached)
                self.send(request, prompts[request], real)
            elif kind == "first":
                self._tell(FIRST_TOKEN, *self.sent[request])
            else:
                self.end(request)


def prompt_after(prompts, earlier, kept, new):
    return [*(prompts[earlier][:kept] if kept else ()), *range(100 * len(prompts), 100 * len(prompts) + new)]
