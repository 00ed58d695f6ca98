"""The paper's four schedulers."""

from dataclasses import dataclass

from qba_gym._checks import check_gamma, check_k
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
