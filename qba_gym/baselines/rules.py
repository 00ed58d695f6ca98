"""The paper's four schedulers, and those that rank the whole queue. Ties go to the older request."""

from dataclasses import dataclass

from qba_gym.baselines.base import Baseline, ByClass, knob
from qba_gym.scheduling import rules
from qba_gym.scheduling.rules import DEFAULT_GAMMA, DEFAULT_K

K_VALUES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14)
# Under classes by cache, a long request costs as much as dozens of short ones, and overwrites their contexts.
K_BY_CACHE = (1, 2, 3, 5, 10, 20, 50, 100, 1000)
GAMMA_VALUES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)
_EXPONENTS = (*(eighths / 8 for eighths in range(16)), 2, 2.5, 3)
_WEIGHTS = (0.25, 0.4, 0.6, 0.8, 1, 1.25, 1.6, 2, 3)
_SHARES = tuple(twentieths / 20 for twentieths in range(10, 23))


@dataclass(frozen=True)
class FCFS(Baseline, name="fcfs", rule=rules.FCFS):
    """First come, first served."""


@dataclass(frozen=True, repr=False)
class PSF(ByClass, name="psf", rule=rules.PSF):
    """Predicted-short requests first."""


@dataclass(frozen=True, repr=False)
class AA(ByClass, name="aa", rule=rules.AA):
    """Aggressive aging: every long request that has waited past the `gamma` quantile goes first."""

    gamma: float = knob(DEFAULT_GAMMA, 0, 1, grid=GAMMA_VALUES, fine=(0, 0.3, *GAMMA_VALUES))


@dataclass(frozen=True, repr=False)
class QBA(ByClass, name="qba", rule=rules.QBA):
    """Quota-based aging: short first, with one aged long request promoted for every `k` short ones."""

    k: int = knob(DEFAULT_K, 1, 10**9, grid=K_VALUES, fine=(*range(1, 15), 20, 30, 100, 1000))
    gamma: float = knob(DEFAULT_GAMMA, 0, 1, grid=GAMMA_VALUES, fine=(0, 0.3, *GAMMA_VALUES))


@dataclass(frozen=True, repr=False)
class HRRN(ByClass, name="hrrn", rule=rules.HRRN):
    """The highest wait / prompt_tokens ** `exponent` first, times `long_weight` if predicted long."""

    exponent: float = knob(1.0, 0, 10, grid=(0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0), fine=_EXPONENTS)
    long_weight: float = knob(1.0, 1e-6, 1e6, grid=(0.1, 0.25, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0), fine=_WEIGHTS)


@dataclass(frozen=True, repr=False)
class LeastWork(ByClass, name="least-work", rule=rules.LEAST_WORK):
    """The highest (`head_start` + wait) / (work ** `work_exponent` × prompt ** `exponent`) first.

    That is times `long_weight` if predicted long. Work is p × (prompt + p / 2), where p is the predicted
    response, or 1 without a numeric predictor. The prompt that is raised to `exponent` leaves out
    `cache_weight` of the tokens that were in the prefix cache when the request arrived. If the highest does
    not fit the KV cache, those that do count `fit_weight` times as high. One that would take a share s of
    the free cache counts exp(`fill_weight` × s) times as high, which keeps small requests for small gaps.
    """

    work_exponent: float = knob(0.5, 0, 10, grid=(0.0, 0.25, 0.5, 0.75), fine=_EXPONENTS[:9])
    exponent: float = knob(0.25, 0, 10, grid=(0.0, 0.25, 0.75), fine=_EXPONENTS)
    long_weight: float = knob(1.6, 1e-6, 1e6, grid=(0.6, 1.0, 1.6), fine=_WEIGHTS)
    head_start: float = knob(0.5, 0, 1e6, grid=(0.0, 0.5, 4.0), fine=(0, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16))
    cache_weight: float = knob(0.0, 0, 1, fine=(0, 0.5, 0.9, 1))
    fit_weight: float = knob(1.0, 1, 1e6, fine=(1, 1.5, 2, 3, 4, 6, 10, 30))
    fill_weight: float = knob(0.0, 0, 100, fine=(0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4))
    _shown_if_used = ("fill_weight",)


@dataclass(frozen=True, repr=False)
class Deadline(Baseline, name="deadline", rule=rules.DEADLINE):
    """The shortest prompt that can still meet the SLO's `ttft` first, and the others last, oldest first.

    A request can meet it while its wait and the time for its prompt in full batches are within `share` of the
    limit. Once it has under 30% of the limit to spare, its prompt counts as `urgency` times shorter. A
    prompt leaves out `cache_weight` of the tokens that were in the prefix cache when the request arrived.
    Late requests can starve, so use this with `engine.max_wait` or `workload.timeout`.
    """

    share: float = knob(1.0, 1e-6, 1e6, grid=(0.25, 0.5, 0.7, 0.85, 1.0, 1.25), fine=_SHARES)
    urgency: float = knob(1.0, 1e-6, 1e6, grid=(1.0, 2.0, 4.0), fine=(1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10))
    cache_weight: float = knob(0.0, 0, 1, fine=(0, 0.5, 0.9, 1))
    _shown_if_used = ("cache_weight",)


@dataclass(frozen=True)
class ShortestPrompt(Baseline, name="shortest-prompt", rule=rules.SHORTEST_PROMPT):
    """The shortest prompt first."""


@dataclass(frozen=True)
class ShortestPredicted(Baseline, name="shortest-predicted", rule=rules.SHORTEST_PREDICTED):
    """The shortest predicted response first. Needs a predictor that gives `predicted_tokens`."""


@dataclass(frozen=True)
class OracleSJF(Baseline, name="oracle-sjf", rule=rules.SHORTEST_PREDICTED):
    """The shortest true response first. No real scheduler knows that, so tables mark it as an oracle."""

    oracle = True


@dataclass(frozen=True, repr=False)
class SessionCap(Baseline, name="session-cap", rule=rules.FCFS):
    """FCFS behind a gateway that holds a new session back while `max_sessions` are under way."""

    max_sessions: int = knob(8, 1, 10**6, grid=(2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 48, 64))


@dataclass(frozen=True, repr=False)
class Pinning(Baseline, name="pinning", rule=rules.PSF):
    """Each context stays in the cache for `pin_seconds` after its turn, much as in Continuum.

    Cached requests go first. The others start in order, once they need no pinned block or nothing runs.
    """

    pin_seconds: float = knob(100.0, 1e-3, 1e6, grid=(3.0, 10.0, 30.0, 100.0, 300.0, 1000.0))
