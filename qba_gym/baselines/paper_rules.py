"""The paper's four schedulers."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from qba_gym._checks import check_gamma, check_k
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.binding import BoundBaseline, look_inside
from qba_gym.baselines.picking import BoundAging, BoundRanking
from qba_gym.scheduling.state import AGING_RULES, DEFAULT_GAMMA, DEFAULT_K, PAPER_RULE_CODES, Setting


@dataclass(frozen=True)
class PaperRule(Baseline):
    _rule = ""

    def bind(self, env: Any) -> BoundBaseline:
        """An object with SB3's `predict` that plays this baseline in `env`, a single or vector env."""
        if look_inside(env)[0].kind.picks:
            setting = self._setting()
            return (BoundAging if setting.rule in AGING_RULES else BoundRanking)(env, self._rule, setting)
        return BoundBaseline(env, {"rule": self._rule, **dataclasses.asdict(self)})

    def _setting(self) -> Setting:
        return Setting(PAPER_RULE_CODES[self._rule], **dataclasses.asdict(self))


@dataclass(frozen=True)
class FCFS(PaperRule):
    """First come, first served."""

    _rule = "FCFS"


@dataclass(frozen=True)
class PSF(PaperRule):
    """Predicted-short requests first."""

    _rule = "PSF"


@dataclass(frozen=True)
class AA(PaperRule):
    """Aggressive aging: every long request that has waited past the `gamma` quantile goes first."""

    gamma: float = DEFAULT_GAMMA
    _rule = "AA"

    def __post_init__(self) -> None:
        check_gamma(self.gamma)


@dataclass(frozen=True)
class QBA(PaperRule):
    """Quota-based aging: short first, with one aged long request promoted for every `k` short ones."""

    k: int = DEFAULT_K
    gamma: float = DEFAULT_GAMMA
    _rule = "QBA"

    def __post_init__(self) -> None:
        check_k(self.k)
        check_gamma(self.gamma)
