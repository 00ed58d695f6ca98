"""Saying which scenario a command runs.

It is read off the scenario's fields, so a new setting needs nothing here.
"""

import sys
from collections.abc import Iterable, Sequence

from qba_gym.evaluation.differences import changes_from, server_of
from qba_gym.scenario import MAX_REQUESTS, Scenario, Workload, resolve

# Against these, a workload's pace and length always show.
_GENERATED = Scenario(workload=Workload(load=1e-4, requests=MAX_REQUESTS))
_TRACE = Scenario(workload=Workload(trace="", max_tokens=None))


def say_scenario(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> None:
    """A command that sweeps gives every scenario, or names the settings that it varies in `varied`."""
    print(describe(scenarios, varied), file=sys.stderr)


def describe(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> str:
    varied, is_generated = list(varied), all(each.workload.trace is None for each in scenarios)
    traffic = changes_from(_GENERATED if is_generated else _TRACE, scenarios, "workload", varied)
    traffic = sorted((each for each in traffic if each != "load=none"), key=lambda each: "trace=" not in each)
    labels = "the true classes" if is_generated else "the trace's predictions, or else the true classes"
    predictor, objective, fleet = (
        changes_from(resolve(), scenarios, section, varied) for section in ("predictor", "objective", "fleet")
    )
    parts = {
        "server": [server_of(scenarios, varied)],
        "traffic": ["generated"] * is_generated + traffic,
        "predictor": predictor or [labels],
        "objective": objective,
        "fleet": fleet,
    }
    return "\n".join(f"{name}: {', '.join(words)}" for name, words in parts.items() if words)
