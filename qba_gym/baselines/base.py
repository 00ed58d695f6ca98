"""What all baselines share. A baseline is plain data: its class names a rule, and its fields set it."""

import functools
from typing import Any, ClassVar

from qba_gym._checks import InputError
from qba_gym._layers import layers_of
from qba_gym.scheduling.state import Setting


class Baseline:
    """A scheduler or a router that `simulate` and `evaluate` run directly on the engine."""

    oracle = False
    _rule: ClassVar[int]

    def bind(self, env: Any) -> Any:
        """An object with SB3's `predict` that plays this baseline in `env`, a single or vector env."""
        layers = list(layers_of(env)) or [env]
        return bound_in(layers[-1], self, layers)


@functools.singledispatch
def bound_in(innermost: Any, baseline: Baseline, layers: list[Any]) -> Any:
    """Our envs register how, since only they know what their actions mean."""
    raise InputError(
        f"bind needs a qba-gym env in this process, not {innermost!r:.80}; make one with gym.make"
    )


def setting_of(baseline: Baseline) -> Setting:
    """The baseline as a queue takes it."""
    return Setting(
        baseline._rule, **{key: value for key, value in vars(baseline).items() if key in Setting._fields}
    )
