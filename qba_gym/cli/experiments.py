"""Commands that run many episodes: sweeps, the benchmark and the paper."""

import itertools
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import InputError
from qba_gym._display import number, print_table
from qba_gym._files import PLOTS, TABLES, check_new
from qba_gym.baselines.names import BARS, PAPER_RULES, frozen_bar, label_of
from qba_gym.baselines.rules import FCFS
from qba_gym.cli import options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Policies, Seeds, with_scenario
from qba_gym.cli.policy_names import TypedPolicies, is_bar, on_each_task
from qba_gym.engine.requests import REPORTING_SEEDS
from qba_gym.experiments import scoring, speed, sweeps
from qba_gym.experiments.grid import check_grid, sources_at
from qba_gym.experiments.plots import check_metrics, metrics_on, plot_comparison
from qba_gym.experiments.scoring import HEADINGS, windows_of
from qba_gym.reproduction import AXES, reproduce
from qba_gym.scenario import resolve
from qba_gym.stored.scenarios import RELEASES
from qba_gym.traffic.source import Source

Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler, as in tcp://host:8786.")
]


@with_scenario
def sweep(
    policies: Policies = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUES", help="An axis, as in workload.rate=26:40:2 or policy.k=2,5,8. Repeatable."
        ),
    ] = None,
    seeds: Seeds = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Save every episode (.csv or .parquet). Run again to resume after a stop."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            help="Save a line for each policy along the scenario's one axis, or else through its own "
            "settings (.png, .pdf or .svg)."
        ),
    ] = None,
    plot_metrics: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES", help=f"A metric for each panel, or a frontier's two.  {options.PLOTTED_HELP}"
        ),
    ] = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    out, plot = out and check_new(out, overwrite, TABLES), plot and check_new(plot, overwrite, PLOTS)
    checked_seeds = options.parse_seeds(seeds)
    count = len(checked_seeds or REPORTING_SEEDS) * len(set(policies or PAPER_RULES))
    axes = check_grid(options.parse_grid(grid), count)
    varied = [key for key, values in axes.items() if len(values) > 1]
    along = [key for key in varied if not key.startswith("policy.")]
    if (plot or plot_metrics) and not (plot and varied and len(along) <= 1):
        raise InputError(
            "a plot needs a file, and one setting of the scenario with several values, as in --plot plot.png "
            "--grid workload.concurrency=4,8,16, or only a policy's, as in --grid policy.k=1,5,20"
        )
    panels = [name.strip() for name in plot_metrics.split(",")] if plot_metrics else []
    if not along and len(panels) not in (0, 2):
        raise InputError("a frontier needs two metrics, as in --plot-metrics cost,max_wait")
    typed = TypedPolicies(policies, keywords, RELEASES[0] if out and sweeps.began_earlier(out) else None)
    keywords = keywords if "scenario" in axes else typed.keywords
    sources = sources_at(axes, keywords, typed.read)
    check_metrics(panels, [name for source in sources for name in metrics_on(source)])
    typed.settle(sources, checked_seeds)
    table = sweeps.sweep(
        typed.by_label,
        axes,
        checked_seeds,
        out=out,
        overwrite=overwrite,
        jobs=jobs,
        cluster=cluster,
        **keywords,
    )
    output.print_comparison(table, None, [source.scenario for source in sources], as_json)
    if out:
        output.say_saved(out)
    with warnings.catch_warnings(action="ignore"):  # repeated windows have been reported
        drawn: list[Any] = [along[0], panels or None] if along else panels
        output.save_plot(lambda: plot_comparison(table, *drawn), plot)


def paper(
    out: Annotated[Path, typer.Option(help="The folder for the tables and figures.")] = Path("runs/paper"),
    trace: Annotated[
        str,
        typer.Option(
            help="The trace for Table II, or 'none'. The paper samples Azure's 2024 conversation file."
        ),
    ] = "azure2023-conv",
    agent: Annotated[
        list[str] | None, typer.Option(help="Add an agent or baseline to the figures. Repeatable.")
    ] = None,
    seeds: Seeds = None,
    requests: Annotated[int, typer.Option(help="Requests an episode.")] = 5000,
    jobs: Jobs = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    checked_seeds = options.parse_seeds(seeds) or REPORTING_SEEDS
    typed = TypedPolicies(agent, {"scenario": "paper"})
    typed.settle([Source(resolve("paper", workload={"requests": requests}))], checked_seeds, list(AXES))
    source = None if trace.lower() == "none" else trace
    if source:
        print(f"traffic of Table II: {source}", file=sys.stderr)
    for path in reproduce(out, typed.by_label, checked_seeds, requests, source, jobs, cluster, overwrite):
        output.say_saved(path)


def bench(
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="How long to measure each figure.")] = 2.0,
    as_json: Json = False,
) -> None:
    output.say_scenario([resolve()])
    figures = speed.bench(seconds)
    contests = {
        "serving_steps": ("QBAServing-v0, steps", "cartpole_steps"),
        "admission_steps": ("QBAAdmission-v0, steps", "cartpole_steps"),
        "tune_k_steps": ("QBATuneK-v0, steps", "cartpole_steps"),
        "serving_vector_steps": ("QBAServing-v0 × 64, steps", "cartpole_vector_steps"),
        "serving_1024_steps": ("QBAServing-v0 × 1,024, steps", "cartpole_1024_steps"),
        "simulate_batches": ("simulate, batches", "cartpole_steps"),
    }
    ratios = {name: figures[name] / figures[cartpole] for name, (_, cartpole) in contests.items()}
    if as_json:
        return output.print_json(figures | {f"{name}_ratio": ratio for name, ratio in ratios.items()})
    rows = [
        [label, f"{figures[name]:,.0f}", f"{figures[cartpole]:,.0f}", f"{ratios[name]:.3g}×"]
        for name, (label, cartpole) in contests.items()
    ]
    note = (
        f"Warm start: {figures['warm_start_seconds']:.2f} s. Memory: "
        f"{figures['bytes_per_request']:.0f} bytes a request."
    )
    print_table(["", "per second", "CartPole steps", "ratio"], rows, note)


def score(
    policies: Annotated[
        list[str] | None,
        typer.Argument(
            help="Baselines, shipped agents or folders, as in evaluate. In a folder's path, {task} stands "
            "for each task's name.",
            show_default=False,
        ),
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(help="A task, or a scenario of your own. Repeatable.  [default: the benchmark's nine]"),
    ] = None,
    seeds: Seeds = None,
    out: Annotated[Path | None, typer.Option(help="Save the table (.md, .csv or .tex).")] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    out = out and check_new(out, overwrite, scoring.SUFFIXES)
    sources = scoring.sources_of(task or BARS)
    for own in (name for name in sources if name not in BARS):
        output.say_scenario([sources[own].scenario])
    checked_seeds, named = options.parse_seeds(seeds), dict[str, Any]()
    for text in itertools.filterfalse(is_bar, policies or ()):  # every table has the bar
        label, by_task = on_each_task(text, list(sources))
        named[text if label in named else label] = by_task
    table = scoring.score_on(named, sources, checked_seeds)
    if as_json:
        output.print_json(table)
    else:
        note = "Times are in seconds, counts are per episode, and brackets hold the paired 95% interval."
        header = [name.replace(" ", "\n", 1) for name in scoring.HEADER]
        print_table(header, scoring.cells(table), f"{note} {scoring.note_of(table)}", labels=2)
    if out:
        scoring.write(table, out)
        output.say_saved(out)


def task(
    name: Annotated[str, typer.Argument(help="A task, or a scenario of your own on a trace.")],
    as_json: Json = False,
) -> None:
    source = Source(resolve(name))
    output.say_scenario([source.scenario])
    rule = frozen_bar(source.scenario) or FCFS()
    table = windows_of(source, rule)
    if as_json:
        output.print_json(table)
        return
    rows = [
        [row["part"], f"{row['first']:,}", *(number(row[column]) for column in table.columns[2:])]
        for row in table.to_dict("records")
    ]
    pace = (
        "The load is the rate over the saturation" if "load" in table else "The rate is in sessions a second"
    )
    note = f"{pace}. The cost is that of {label_of(rule)}."
    print_table([HEADINGS[column] for column in table.columns], rows, note, labels=2)
