"""Saying which scenario a command runs.

It is read off the scenario's fields, so a new setting needs nothing here.
"""

import sys
from collections.abc import Iterable, Sequence

from qba_gym.baselines.bars import BARS
from qba_gym.evaluation.differences import flat_settings, text_of, values_of
from qba_gym.scenario import Engine, Scenario, preset_names, resolve
from qba_gym.scenario.fit import COEFFICIENTS

_PAPER = resolve()


def say_scenario(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> None:
    """A command that sweeps gives every scenario, or names the settings that it varies in `varied`."""
    print(describe(scenarios, varied), file=sys.stderr)


def describe(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> str:
    values = values_of(scenarios)
    shown = {key: text_of(found[0]) if len(found) == 1 else "varied" for key, found in values.items()}
    shown |= dict.fromkeys(varied, "varied")

    def changes(section: str, of: Scenario = _PAPER, always: Sequence[str] = ()) -> list[str]:
        base = {key: text_of(value) for key, value in flat_settings(of).items()}
        return [
            f"{key.partition('.')[2]}={text}"
            for key, text in shown.items()
            if key.startswith(f"{section}.") and (text != base.get(key, "none") or key in always)
        ]

    servers = {name: changes("engine", base) for name, base in _servers_like(scenarios[0].engine).items()}
    server = min(servers, key=lambda name: len(servers[name]))
    always = ("workload.rate", "workload.requests")
    if values["workload.trace"] == [None]:
        traffic = ["generated", *(each for each in changes("workload", always=always) if each != "rate=none")]
        labels = "the true classes"
    else:
        given = changes("workload", always=always)
        traffic = sorted(
            (change for change in given if change not in ("rate=none", "requests=none")),
            key=lambda change: not change.startswith("trace="),
        )
        labels = "the trace's predictions, or else the true classes"
    parts = {
        "server": [server, *servers[server]],
        "traffic": traffic,
        "predictor": changes("predictor") or [labels],
        "objective": changes("objective"),
        "fleet": changes("fleet"),
    }
    return "\n".join(f"{name}: {', '.join(words)}" for name, words in parts.items() if words)


def _servers_like(engine: Engine) -> dict[str, Scenario]:
    """A preset lends its name only if its timing is the same, and a task only if its whole engine is."""

    def is_like(name: str) -> bool:
        own = resolve(name).engine
        same_timing = all(getattr(own, key) == getattr(engine, key) for key in COEFFICIENTS)
        return own == engine if name in BARS else same_timing

    presets = {name: resolve(name) for name in preset_names() if is_like(name)}
    return {"the paper's": _PAPER, "vLLM's": resolve(engine={"server": "vllm"}), **presets}
