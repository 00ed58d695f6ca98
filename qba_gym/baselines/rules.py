"""The paper's four schedulers, and those that rank the whole queue. Ties go to the older request."""

from dataclasses import dataclass

from qba_gym._checks import check_gamma, check_k, real_number
from qba_gym.baselines.base import Baseline, ByClass
from qba_gym.scheduling import state as rules
from qba_gym.scheduling.state import DEFAULT_GAMMA, DEFAULT_K


@dataclass(frozen=True)
class FCFS(Baseline):
    """First come, first served."""

    _rule = rules.FCFS


@dataclass(frozen=True, repr=False)
class PSF(ByClass):
    """Predicted-short requests first."""

    _rule = rules.PSF


@dataclass(frozen=True, repr=False)
class AA(ByClass):
    """Aggressive aging: every long request that has waited past the `gamma` quantile goes first."""

    gamma: float = DEFAULT_GAMMA
    _rule = rules.AA

    def __post_init__(self) -> None:
        super().__post_init__()
        check_gamma(self.gamma)


@dataclass(frozen=True, repr=False)
class QBA(ByClass):
    """Quota-based aging: short first, with one aged long request promoted for every `k` short ones."""

    k: int = DEFAULT_K
    gamma: float = DEFAULT_GAMMA
    _rule = rules.QBA

    def __post_init__(self) -> None:
        super().__post_init__()
        check_k(self.k)
        check_gamma(self.gamma)


@dataclass(frozen=True, repr=False)
class HRRN(ByClass):
    """The highest wait / prompt_tokens ** `exponent` first, times `long_weight` if predicted long."""

    exponent: float = 1.0
    long_weight: float = 1.0
    _rule = rules.HRRN

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("exponent", self.exponent, 0, 10)
        real_number("long_weight", self.long_weight, 1e-6, 1e6)


@dataclass(frozen=True, repr=False)
class LeastWork(ByClass):
    """The highest (`head_start` + wait) / (work ** `work_exponent` × prompt ** `exponent`) first.

    That is times `long_weight` if predicted long. Work is p × (prompt + p / 2), where p is the predicted
    response, or 1 without a numeric predictor. The prompt that is raised to `exponent` leaves out
    `cache_weight` of the tokens that were in the prefix cache when the request arrived. If the highest does
    not fit the KV cache, those that do count `fit_weight` times as high. One that would take a share s of
    the free cache counts exp(`fill_weight` × s) times as high, which keeps small requests for small gaps.
    """

    work_exponent: float = 0.5
    exponent: float = 0.25
    long_weight: float = 1.6
    head_start: float = 0.5
    cache_weight: float = 0.0
    fit_weight: float = 1.0
    fill_weight: float = 0.0
    _rule = rules.LEAST_WORK
    _shown_if_used = ("fill_weight",)

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("work_exponent", self.work_exponent, 0, 10)
        real_number("exponent", self.exponent, 0, 10)
        real_number("long_weight", self.long_weight, 1e-6, 1e6)
        real_number("head_start", self.head_start, 0, 1e6)
        real_number("cache_weight", self.cache_weight, 0, 1)
        real_number("fit_weight", self.fit_weight, 1, 1e6)
        real_number("fill_weight", self.fill_weight, 0, 100)


@dataclass(frozen=True, repr=False)
class Deadline(Baseline):
    """The shortest prompt that can still meet the SLO's `ttft` first, and the others last, oldest first.

    A request can meet it while its wait and the time for its prompt in full batches are within `share` of the
    limit. Once it has under 30% of the limit to spare, its prompt counts as `urgency` times shorter. A
    prompt leaves out `cache_weight` of the tokens that were in the prefix cache when the request arrived.
    Late requests can starve, so use this with `engine.max_wait` or `workload.timeout`.
    """

    share: float = 1.0
    urgency: float = 1.0
    cache_weight: float = 0.0
    _rule = rules.DEADLINE
    _shown_if_used = ("cache_weight",)

    def __post_init__(self) -> None:
        real_number("share", self.share, 1e-6, 1e6)
        real_number("urgency", self.urgency, 1e-6, 1e6)
        real_number("cache_weight", self.cache_weight, 0, 1)


@dataclass(frozen=True)
class ShortestPrompt(Baseline):
    """The shortest prompt first."""

    _rule = rules.SHORTEST_PROMPT


@dataclass(frozen=True)
class ShortestPredicted(Baseline):
    """The shortest predicted response first. Needs a predictor that gives `predicted_tokens`."""

    _rule = rules.SHORTEST_PREDICTED


@dataclass(frozen=True)
class OracleSJF(Baseline):
    """The shortest true response first. No real scheduler knows that, so tables mark it as an oracle."""

    oracle = True
    _rule = rules.SHORTEST_PREDICTED
