"""Scoring policies against each task's bar."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from qba_gym._checks import InputError, unknown
from qba_gym._display import change, figure, progress_bar
from qba_gym._files import PathLike, check_new, write_file, write_table
from qba_gym.baselines import FCFS
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import BAR, BARS, EDITIONS, label_of
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS, count_starts
from qba_gym.envs.agent import routes, specialty_of
from qba_gym.experiments.comparison import compare, display_names, shown_values
from qba_gym.experiments.differences import warn_if_other
from qba_gym.experiments.evaluation import Named, check_seeds, name_policies, tabulate
from qba_gym.experiments.playing import OwnMetrics, check_runnable, measure, named_metrics
from qba_gym.experiments.tuning import bar_of
from qba_gym.scenario import Engine, limits_of, resolve
from qba_gym.traffic.holdout import for_training
from qba_gym.traffic.source import Source

SUFFIXES = (".md", ".csv", ".tex")
AGGREGATE = "all"
BESIDE_COST = {
    "p99_ttft": "mean P99 TTFT",
    "max_wait": "longest wait",
    "preemptions": "preemptions",
    "timeouts": "time-outs",
}
HEADER = ("task", "policy", "cost", "against the bar", *BESIDE_COST.values())


_UNTUNED, _FCFS = "FCFS on vLLM's defaults", "FCFS"
_KNOBS = ("token_budget", "watermark")

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "−": "$-$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
}


def score(
    policies: Any = None,
    tasks: Iterable[PathLike] = tuple(BARS),
    *,
    metric: Any = None,
    seeds: Iterable[int] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Score policies against each task's bar, the best tuned fixed rule. Returns a row per task and policy.

    `policies` are as in `evaluate`, and a name may also hold a dict from tasks to their own policies. FCFS
    and the bar are always there. `change` is the cost against the bar's, with the paired 95% interval `low`
    to `high`, and the task "all" has its geometric mean. A scenario of your own is a task too, whose bar is
    then tuned first. `metric`, a function of the requests' table
    as in `evaluate`, takes the cost's place, and each bar is then tuned for it.
    `out` is a file to write, ending in .md, .csv or .tex.
    """
    path = None if out is None else check_new(out, overwrite, SUFFIXES)
    table = score_on(policies, sources_of(tasks), check_seeds(seeds), named_metrics(metric), progress)
    if path:
        write(table, path)
    return table


def sources_of(tasks: Iterable[PathLike]) -> dict[str, Source]:
    listed = [tasks] if isinstance(tasks, str | os.PathLike) else list(tasks)
    if not listed or not all(isinstance(task, str | os.PathLike) for task in listed):
        raise InputError(f"tasks must list presets or scenario files, such as {', '.join(BARS)}")
    listed = [task for name in listed for task in EDITIONS.get(os.fspath(name), [name])]
    return {os.fspath(task): for_training(Source(resolve(task))) for task in listed}


def score_on(
    policies: Any,
    sources: Mapping[str, Source],
    seeds: Sequence[int] | None,
    own: OwnMetrics = (),
    progress: bool = True,
) -> pd.DataFrame:
    seeds = seeds or list(REPORTING_SEEDS)
    if len(own) > 1:
        raise InputError("metric must be one function of the requests' table; score each apart")
    if not set(seeds) <= set(REPORTING_SEEDS):
        warnings.warn("seeds outside 42–141 score training or validation data; report on those", stacklevel=3)
    _check_task_names(policies, [*dict.fromkeys([*sources, *BARS])])
    entered = {task: _entries(policies, task, source, seeds) for task, source in sources.items()}
    episodes = len(seeds) * sum(3 + sum(map(len, named.values())) for named in entered.values())
    with progress_bar("scoring", episodes, progress) as bar:
        parts = [
            _task_rows(task, sources[task], named, seeds, own, bar.advance) for task, named in entered.items()
        ]
    table = pd.concat(parts, ignore_index=True)
    if len(sources) > 1:
        table = pd.concat([table, _aggregate(table, len(sources))], ignore_index=True)
    if set(seeds) != set(REPORTING_SEEDS):
        table.attrs["caveat"] = "These are not the benchmark's figures, which take all of seeds 42 to 141."
    if own:
        table.attrs["caveat"] = (
            f"The cost here is the metric {own[0][0]}, so these are not the benchmark's figures."
        )
    cut = {task: source.scenario.workload.parts for task, source in sources.items() if task not in BARS}
    table.attrs["parts"] = {task: parts for task, parts in cut.items() if parts}
    return table


def _check_task_names(policies: Any, known: Sequence[str]) -> None:
    for own in policies.values() if isinstance(policies, Mapping) else ():
        for task in own if isinstance(own, Mapping) else ():
            if task not in known:
                raise InputError(unknown("task", task, known))


def _entries(policies: Any, task: str, source: Source, seeds: Sequence[int]) -> Named:
    """The policies that can run on this task."""
    if isinstance(policies, Mapping):
        policies = {
            name: given[task] if isinstance(given, Mapping) else given
            for name, given in policies.items()
            if not isinstance(given, Mapping) or task in given
        }
    named = name_policies(policies) if policies else {}
    source.check(seeds)
    for name, runs in list(named.items()):
        if name in (_UNTUNED, BAR) or (name == _FCFS and runs != [FCFS()]):
            raise InputError(f"every table has a row called {name!r}; give your policy another name")
        try:
            if any(map(routes, runs)) and source.scenario.fleet.replicas == 1:
                raise InputError("it is a router, and this task has one server")
            check_runnable(runs, source, seeds)
        except InputError as error:
            warnings.warn(f"{name} is left out of {task}: {error}", stacklevel=4)
            del named[name]
        else:
            for trained in filter(None, map(specialty_of, runs[:1])):
                warn_if_other(f"{name}, on {task},", trained, [source.scenario])
    return named


def _task_rows(
    task: str,
    source: Source,
    named: Named,
    seeds: Sequence[int],
    own: OwnMetrics,
    on_episode: Callable[[], None],
) -> pd.DataFrame:
    bar, run = bar_of(source, own), functools.partial(tabulate, seeds=seeds, on_episode=on_episode, own=own)
    try:
        episodes = run({_FCFS: [FCFS()], BAR: [bar], **named}, source=source)
    except InputError as error:
        raise InputError(f"on {task}: {error}") from error
    if source.scenario.engine.server == "vllm":
        episodes = pd.concat([run({_UNTUNED: [FCFS()]}, source=_untuned(source)), episodes])
    with warnings.catch_warnings(action="ignore"):  # several seeds to a window are what a task intends
        summary = compare(episodes, BAR)
    shown = summary.assign(shown=shown_values(summary)).pivot(
        index="policy", columns="metric", values="shown"
    )
    costs = summary[summary["metric"] == (own[0][0] if own else "cost")].set_index("policy")
    rows = pd.DataFrame(
        {
            "task": task,
            "policy": display_names(costs.reset_index()),
            "rule": [label_of(bar) if name == BAR else "" for name in costs.index],
            "cost": costs["mean"],
            "change": costs["change"],
            "low": costs["change_low"],
            "high": costs["change_high"],
        }
    )
    beside = shown.reindex(columns=list(BESIDE_COST)).fillna({"timeouts": 0})
    return rows.join(beside).join(costs[["samples", "runs"]])


def _untuned(source: Source) -> Source:
    defaults = Engine(server="vllm")
    knobs = {key: getattr(defaults, key) for key in _KNOBS}
    knobs["max_running"] = min(limits_of(source.scenario.engine).running, defaults.token_budget)
    return source.on_engine(**knobs)


def _aggregate(table: pd.DataFrame, tasks: int) -> pd.DataFrame:
    """For the policies that ran on every task. The tasks' errors are taken as independent."""
    rows = []
    for policy, own in table.groupby("policy", sort=False):
        if len(own) == tasks:
            ratios = own["change"].to_numpy() + 1
            with np.errstate(divide="ignore", invalid="ignore"):
                centre = np.log(ratios).mean()
                margin = np.linalg.norm((own["high"] - own["change"]) / ratios) / tasks
            bounds = np.expm1([centre, centre - margin, centre + margin])
            rows.append((AGGREGATE, policy, "", *bounds))
    return pd.DataFrame(rows, columns=["task", "policy", "rule", "change", "low", "high"])


def write(table: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() == ".csv":
        write_table(table, path)
    else:
        write_file(path, markdown(table) if path.suffix.lower() == ".md" else _latex(table))


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The text under HEADER."""
    return [
        [
            *(" ".join(row[name].split()) for name in ("task", "policy")),
            figure(row["cost"]),
            "" if row["policy"] == BAR else change(row["change"], row["low"], row["high"]).replace("-", "−"),
            *(figure(row[name]) for name in BESIDE_COST),
        ]
        for row in table.to_dict("records")
        if (row["task"], row["policy"]) != (AGGREGATE, BAR)
    ]


def note_of(table: pd.DataFrame) -> str:
    bars = table[table["rule"] != ""]
    notes = [
        "The longest wait is the worst of all episodes.",
        *(f"The bar of {task} is {rule}." for task, rule in zip(bars["task"], bars["rule"], strict=True)),
        *(
            f"The trace of {task} is cut into {parts[0]:.0%} for training, {parts[1]:.0%} for validation and "
            f"{parts[2]:.0%} for testing."
            for task, parts in table.attrs.get("parts", {}).items()
        ),
        table.attrs.get("caveat", ""),
    ]
    return " ".join(notes).strip()


def markdown(table: pd.DataFrame) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*<>|&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", cell)

    def line(row: Sequence[str]) -> str:
        return f"| {' | '.join(map(text, row))} |\n"

    rule = "|---|---|" + "--:|" * (len(HEADER) - 2) + "\n"
    return line(HEADER) + rule + "".join(map(line, cells(table))) + f"\n{text(note_of(table))}\n"


def _latex(table: pd.DataFrame) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\"

    lines = [
        f"% {' '.join(note_of(table).split())}",
        *(rf"\begin{{tabular}}{{ll{'r' * (len(HEADER) - 2)}}}", r"\hline", line(HEADER), r"\hline"),
        *map(line, cells(table)),
        *(r"\hline", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"


HEADINGS = {
    **{"part": "part", "first": "first row\nor seed", "mean_prompt": "mean\nprompt", "rate": "rate"},
    **{"saturation": "saturation", "load": "load", "cost": "cost", "share": "share\nof cost"},
}


def windows_of(source: Source, rule: Baseline) -> pd.DataFrame:
    """Means over the seeds that share a window. Generated traffic has a row for each seed.

    The rate of sessions counts sessions, and they have neither a saturation nor a load.
    """
    rows, has_sessions = [], source.scenario.workload.sessions
    for part, seeds in (("validation", VALIDATION_SEEDS), ("test", REPORTING_SEEDS)):
        check_runnable([rule], source, seeds)
        for seed, metrics in zip(seeds, measure(rule, source, seeds), strict=True):
            requests, first = source.draw(seed), source.windows.first_row(seed) if source.windows else seed
            rate = count_starts(requests) / (requests.arrival[-1] or np.nan)
            prompt = requests.prompt_tokens.mean()
            saturation = np.nan if has_sessions else source.saturation(seed)
            rows.append((part, first, prompt, rate, saturation, np.nan, metrics["cost"]))
    table = pd.DataFrame(rows, columns=list(HEADINGS)[:-1]).groupby(["part", "first"], as_index=False).mean()
    table["load"] = table["rate"] / table["saturation"]
    table["share"] = table["cost"] / table.groupby("part")["cost"].transform("sum")
    table = table.drop(columns=["saturation", "load"] if has_sessions else [])
    return table.sort_values(["part", "first"], ascending=[False, True], ignore_index=True)
