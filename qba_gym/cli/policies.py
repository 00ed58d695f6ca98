"""Commands that compare, draw, tune and train policies."""

import shlex
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import InputError
from qba_gym.cli import options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Plot, Policies, Seeds, with_scenario

_BEST_SHOWN = 10


@with_scenario
def evaluate(
    policies: Policies = None,
    seeds: Seeds = None,
    against: Annotated[
        str | None, typer.Option(help="The policy to compare with.  [default: QBA, or the first]")
    ] = None,
    as_json: Json = False,
    csv: Annotated[
        Path | None, typer.Option(help="Save every metric of every episode (.csv or .parquet).")
    ] = None,
    plot: Plot = None,
    plot_metrics: Annotated[
        str | None,
        typer.Option(metavar="X,Y", help="The plot's two metrics.  [default: mean_wait,long_p99_wait]"),
    ] = None,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Compare policies on the same workloads."""
    from qba_gym._display import progress_bar
    from qba_gym._files import write_each
    from qba_gym.cli.policy_names import TypedPolicies
    from qba_gym.engine.metrics import TIER_METRICS, metrics_of, tier_metric
    from qba_gym.experiments import evaluation, plots, tables
    from qba_gym.experiments.comparison import compare
    from qba_gym.experiments.evaluation import seeds_for
    from qba_gym.experiments.plots import check_metrics, plot_comparison
    from qba_gym.scenario import resolve
    from qba_gym.traffic.source import Source

    csv = csv and tables.check_table_path(csv, overwrite)
    plot = plot and plots.check_plot_path(plot, overwrite)
    given_seeds, typed = options.parse_seeds(seeds), TypedPolicies(policies, keywords)
    source = Source(resolve(**typed.keywords))
    axes = [] if plot_metrics is None else [name.strip() for name in plot_metrics.split(",")]
    if axes and (len(axes) != 2 or not plot):
        raise InputError("give two metrics and a file, as in --plot-metrics cost,max_wait --plot plot.png")
    known = metrics_of(source.scenario)
    by_tier = (
        tier_metric(each, name) for each in source.priorities for name in TIER_METRICS if name in known
    )
    check_metrics(axes, [*known, *by_tier])
    typed.settle([source], given_seeds)
    source = typed.unseen(source)
    checked_seeds = seeds_for(source, given_seeds)
    named, against = evaluation.name_policies(typed.by_label), typed.reference(against)
    with progress_bar("evaluating", sum(map(len, named.values())) * len(checked_seeds)) as bar:
        table = evaluation.tabulate(named, checked_seeds, source, bar.advance)
    with warnings.catch_warnings(action="ignore"):  # repeated windows have just been reported
        summary = compare(table, against)
    output.print_json(summary) if as_json else output.print_comparison(summary, against, [source.scenario])

    def save_table() -> None:
        if csv:
            tables.write_table(table, csv)
            output.say_saved(csv)

    def save_plot() -> None:
        if plot:
            with warnings.catch_warnings(action="ignore"):
                figure = plot_comparison(table, *axes, against=against)
            plots.save_figure(figure, plot)
            output.say_saved(plot)

    write_each([save_table, save_plot])


@with_scenario
def tune(
    baseline: Annotated[
        str,
        typer.Argument(
            help="A rule or router, such as hrrn or kv-cost, with any settings to hold, as in qba:gamma=0.9."
        ),
    ] = "qba",
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUES", help="Values to try, as in k=1:20 or gamma=0.8,0.9. Repeatable."),
    ] = None,
    metric: Annotated[
        str, typer.Option(help="The metric to optimise, such as p99_ttft or goodput.")
    ] = "cost",
    seeds: Seeds = None,
    jobs: Jobs = None,
    as_json: Json = False,
    csv: Annotated[Path | None, typer.Option(help="Save every setting's means (.csv or .parquet).")] = None,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Find the best fixed k, or other baseline settings.

    It searches on the validation seeds, and the result is the bar for any agent.
    """
    from qba_gym.baselines.names import parse_baseline, settings_of
    from qba_gym.cli.policy_names import free_settings, say_scenario
    from qba_gym.experiments import tables, tuning
    from qba_gym.scenario import resolve
    from qba_gym.traffic.holdout import for_tuning, unseen_by
    from qba_gym.traffic.source import Source

    csv = csv and tables.check_table_path(csv, overwrite)
    with warnings.catch_warnings(action="ignore"):  # tuning gives them
        whole = Source(resolve(**keywords))
    start, scenarios = parse_baseline(baseline), [(part := for_tuning(whole)).scenario]
    axes = options.parse_grid(grid) or free_settings(baseline, scenarios[0].predictor)
    say_scenario(scenarios, ["predictor.long_share"] * ("long_share" in axes))
    tuned = tuning.tune_on(part, start, axes, metric, options.parse_seeds(seeds), jobs)
    best = {key: value for key, value in settings_of(tuned.best).items() if value is not None}
    rest = unseen_by([tuned.best], whole)
    held_out = {} if rest is whole else {"held_out_split": rest.scenario.workload.split}
    if as_json:
        output.print_json(
            {"best": best, **held_out, "metric": metric, "score": tuned.score, "table": tuned.table}
        )
    else:
        shown = list(dict.fromkeys([metric, "cost", *output.shown_metrics(tuned.table, scenarios)]))
        rows = [
            [*(f"{row[key]:g}" for key in axes), *(output.number(row[name], name) for name in shown)]
            for _, row in tuned.table.head(_BEST_SHOWN).iterrows()
        ]
        spelled = (
            f"{baseline.partition(':')[0]}:{','.join(f'{key}={value:g}' for key, value in best.items())}"
        )
        note = f"Best {metric} of {len(tuned.table)} settings, on seeds {seeds or '1000-1099'}: "
        note += spelled.rstrip(":")
        for first, end in held_out.values():
            note += f". Judge it on the rest of the trace, with --workload split={first:.10g},{end:.10g}"
        header = [*axes, *(output.HEADINGS.get(name, name) for name in shown)]
        output.print_table(header, rows, note, len(axes))
    if csv:
        tables.write_table(tuned.table, csv)
        output.say_saved(csv)


@with_scenario
def train(
    recipe: Annotated[
        Path | None,
        typer.Argument(
            help="A TOML recipe, or tune-k, rollouts, router, specialist or slo-specialist.  "
            "[default: tune-k, which learns QBA's k]"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the run.  [default: runs/<date and time>]")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The training seed.  [default: the recipe's]")] = None,
    steps: Annotated[
        int | None, typer.Option(help="Train for this many env steps.  [default: the recipe's]")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="Train for this long instead.")] = None,
    metric: Annotated[
        str | None, typer.Option(help="Keep the checkpoint that is best by this metric.  [default: cost]")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out from its last checkpoint.")
    ] = False,
    as_json: Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Train an agent, and keep its best checkpoint."""
    from qba_gym._files import as_path, read_json
    from qba_gym.agents.store import DESCRIPTION
    from qba_gym.agents.training import require_train_extra
    from qba_gym.cli.policy_names import say_scenario

    if resume and out is None:
        raise InputError("--resume needs the run's folder; add --out FOLDER")
    out = as_path(out or Path("runs") / time.strftime("%Y%m%d-%H%M%S"))
    require_train_extra()
    from qba_gym.agents.training.trainer import train_run

    changes = {"seed": seed, "steps": steps, "minutes": minutes, "metric": metric}
    try:
        train_run(recipe, out, resume, changes, keywords, lambda scenario: say_scenario([scenario]))
    except KeyboardInterrupt:
        if out.exists():
            print(
                f"stopped; continue with: qba-gym train --out {shlex.quote(str(out))} --resume",
                file=sys.stderr,
            )
        raise
    description = read_json(out / DESCRIPTION)
    if as_json:
        output.print_json({"folder": str(out), **description})
    else:
        print(f"The agent in {out} has validation cost {description['validation_cost']:.4g}.")
        if description["steps"] == 0:
            print("No checkpoint did better than the first, so this is the policy that training began with.")
        picks = description["env_id"] in ("QBAAdmission-v0", "QBARouting-v0")
        command = ["qba-gym", "evaluate", *(["bar"] if picks else ["qba", "qba:tuned"]), str(out)]
        print(f"Compare it: {shlex.join(command)} --seeds 1000-1099")
        print(f"See its training: tensorboard --logdir {shlex.quote(str(out))}")


@with_scenario
def timeline(
    policies: Policies = None,
    seed: Annotated[int, typer.Option(help="The workload's seed.")] = 42,
    span: Annotated[
        str | None,
        typer.Option(metavar="START,END", help="The seconds to show.  [default: around the longest wait]"),
    ] = None,
    out: Annotated[Path, typer.Option(help="The picture to save (.png, .pdf or .svg).")] = Path(
        "timeline.png"
    ),
    by_replica: Annotated[
        bool, typer.Option("--by-replica", help="Draw each replica's load instead.")
    ] = False,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """Draw each request's wait, prefill and decode.

    The policies run on the same workload and stand side by side, which shows who starves under each.
    """
    from qba_gym.cli.policy_names import TypedPolicies
    from qba_gym.engine.requests import check_seed
    from qba_gym.experiments import evaluation, plots
    from qba_gym.experiments.timeline import check_span
    from qba_gym.scenario import resolve
    from qba_gym.traffic.source import Source

    out = plots.check_plot_path(out, overwrite)
    seconds = None if span is None else check_span(options.parse_value(span.replace(":", ",")))
    seed, typed = check_seed(seed), TypedPolicies(policies, keywords)
    typed.settle([source := Source(resolve(**typed.keywords))], [seed])
    named, source = evaluation.name_policies(typed.by_label), typed.unseen(source)
    first, *others = (evaluation.run_once(runs[0], source, seed) for runs in named.values())
    names = [
        name if len(runs) == 1 else f"{name} (first of {len(runs)} runs)" for name, runs in named.items()
    ]
    draw = first.plot_replicas if by_replica else first.plot_timeline
    plots.save_figure(draw(*others, span=seconds, names=names), out)
    output.say_saved(out)
