"""Commands that run many episodes: sweeps, the paper and the benchmark."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym.cli import metric_tables, options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Policies, Seeds, with_scenario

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
    jobs: Jobs = None,
    cluster: Cluster = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Run policies over a grid of scenario or policy settings."""
    from qba_gym.baselines.names import PAPER_RULES
    from qba_gym.cli.policy_names import TypedPolicies
    from qba_gym.evaluation import comparison
    from qba_gym.evaluation.tables import check_table_path
    from qba_gym.stored.scenarios import RELEASES
    from qba_gym.sweeps import grid as grids
    from qba_gym.sweeps.plan import check_grid, sources_at
    from qba_gym.sweeps.resuming import began_earlier
    from qba_gym.workloads.requests import REPORTING_SEEDS

    out = out and check_table_path(out, overwrite)
    checked_seeds = options.parse_seeds(seeds)
    count = len(checked_seeds or REPORTING_SEEDS) * len(set(policies or PAPER_RULES))
    axes = check_grid(options.parse_grid(grid), count)
    typed = TypedPolicies(policies, keywords, RELEASES[0] if out and began_earlier(out) else None)
    keywords = keywords if "scenario" in axes else typed.keywords
    sources = sources_at(axes, keywords, typed.read)
    typed.settle(sources, checked_seeds)
    typed.unseen(sources[0])
    table = grids.sweep(
        typed.by_label,
        axes,
        checked_seeds,
        out=out,
        overwrite=overwrite,
        jobs=jobs,
        cluster=cluster,
        **keywords,
    )
    with warnings.catch_warnings(action="ignore"):  # repeated windows have just been reported
        summary = comparison.compare(table)
    scenarios = [source.scenario for source in sources]
    output.print_json(summary) if as_json else metric_tables.print_comparison(summary, None, scenarios)
    if out:
        output.say_saved(out)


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
    """Reproduce the paper: the surrogate, Figures 2–5 and Table II."""
    from qba_gym.cli.policy_names import TypedPolicies
    from qba_gym.reproduction.experiments import AXES
    from qba_gym.reproduction.report import reproduce
    from qba_gym.scenario import resolve
    from qba_gym.supply.source import Source
    from qba_gym.workloads.requests import REPORTING_SEEDS

    checked_seeds, typed = (
        options.parse_seeds(seeds) or REPORTING_SEEDS,
        TypedPolicies(agent, {"scenario": "paper"}),
    )
    typed.settle(
        [Source(resolve("paper", workload={"requests": requests}))], checked_seeds, varied=list(AXES)
    )
    source = None if trace.lower() == "none" else trace
    if source:
        print(f"traffic of Table II: {source}", file=sys.stderr)
    for path in reproduce(out, typed.by_label, checked_seeds, requests, source, jobs, cluster, overwrite):
        output.say_saved(path)


def bench(
    seconds: Annotated[float, typer.Option(min=0.01, max=600, help="How long to measure each figure.")] = 2.0,
    as_json: Json = False,
) -> None:
    """Measure speed on one core, against CartPole-v1 in the same run."""
    from qba_gym.cli.scenario_note import say_scenario
    from qba_gym.evaluation import bench as benchmark
    from qba_gym.scenario import resolve

    say_scenario([resolve()])
    figures = benchmark.bench(seconds)
    contests = {
        "serving_steps": ("QBAServing-v0, steps", "cartpole_steps"),
        "admission_steps": ("QBAAdmission-v0, steps", "cartpole_steps"),
        "tune_k_steps": ("QBATuneK-v0, steps", "cartpole_steps"),
        "serving_vector_steps": ("QBAServing-v0 × 64, steps", "cartpole_vector_steps"),
        "serving_1024_steps": ("QBAServing-v0 × 1,024, steps", "cartpole_1024_steps"),
        "simulate_batches": ("simulate, batches", "cartpole_steps"),
    }
    ratios = {name: figures[name] / figures[rival] for name, (_, rival) in contests.items()}
    if as_json:
        return output.print_json(figures | {f"{name}_ratio": ratio for name, ratio in ratios.items()})
    rows = [
        [label, f"{figures[name]:,.0f}", f"{figures[rival]:,.0f}", f"{ratios[name]:.3g}×"]
        for name, (label, rival) in contests.items()
    ]
    note = (
        f"Warm start: {figures['warm_start_seconds']:.2f} s. Memory: "
        f"{figures['bytes_per_request']:.0f} bytes a request."
    )
    output.print_table(["", "per second", "CartPole steps", "ratio"], rows, note)
