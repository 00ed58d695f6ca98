"""Commands that compare, draw, tune and train policies."""

import contextlib
import shlex
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import InputError
from qba_gym._display import number, print_table, progress_bar
from qba_gym._files import PLOTS, TABLES, as_path, check_new, read_json, write_each
from qba_gym.agents.store import DESCRIPTION
from qba_gym.agents.training import require_train_extra
from qba_gym.baselines.names import parse_baseline, settings_of
from qba_gym.cli import options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Plot, Policies, Seeds, SubjectTo, with_scenario
from qba_gym.cli.policy_names import TypedPolicies, free_settings
from qba_gym.engine.requests import VALIDATION_SEEDS, check_seed
from qba_gym.experiments import evaluation, tuning
from qba_gym.experiments.limits import limits_in_words
from qba_gym.experiments.plots import check_metrics, metrics_on, plot_comparison
from qba_gym.experiments.timeline import check_span
from qba_gym.scenario import resolve
from qba_gym.traffic.holdout import for_tuning, unseen_by
from qba_gym.traffic.source import Source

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
        typer.Option(metavar="X,Y", help=f"The plot's two metrics.  {options.PLOTTED_HELP}"),
    ] = None,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    csv = csv and check_new(csv, overwrite, TABLES)
    plot = plot and check_new(plot, overwrite, PLOTS)
    given_seeds, typed = options.parse_seeds(seeds), TypedPolicies(policies, keywords)
    source = Source(resolve(**typed.keywords))
    axes = [] if plot_metrics is None else [name.strip() for name in plot_metrics.split(",")]
    if axes and (len(axes) != 2 or not plot):
        raise InputError("give two metrics and a file, as in --plot-metrics cost,max_wait --plot plot.png")
    check_metrics(axes, metrics_on(source))
    source = typed.settle([source], given_seeds)
    checked_seeds, against = evaluation.seeds_for(source, given_seeds), typed.reference(against)
    with progress_bar("evaluating", len(evaluation.everyone_in(typed.by_label)) * len(checked_seeds)) as bar:
        table = evaluation.tabulate(typed.by_label, checked_seeds, source, bar.advance)
    output.print_comparison(table, against, [source.scenario], as_json)

    def draw() -> Any:
        with warnings.catch_warnings(action="ignore"):
            return plot_comparison(table, *axes, against=against)

    write_each([lambda: output.save_table(table, csv), lambda: output.save_plot(draw, plot)])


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
    subject_to: SubjectTo = None,
    seeds: Seeds = None,
    jobs: Jobs = None,
    as_json: Json = False,
    csv: Annotated[Path | None, typer.Option(help="Save every setting's means (.csv or .parquet).")] = None,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """It searches on the validation seeds, and the result is the bar for any agent."""
    csv = csv and check_new(csv, overwrite, TABLES)
    with warnings.catch_warnings(action="ignore"):  # tuning gives them
        whole = Source(resolve(**keywords))
    start, scenarios = parse_baseline(baseline), [(part := for_tuning(whole)).scenario]
    axes = options.parse_grid(grid) or free_settings(baseline, scenarios[0].predictor)
    output.say_scenario(scenarios, ["predictor.long_share"] * ("long_share" in axes))
    given_seeds, limits = options.parse_seeds(seeds), options.parse_limits(subject_to) or {}
    tuned = tuning.tune_on(part, start, axes, metric, given_seeds, jobs, subject_to=limits)
    best = {key: value for key, value in settings_of(tuned.best).items() if value is not None}
    rest = unseen_by([tuned.best], whole)
    held_out = {} if rest is whole else {"held_out_split": rest.scenario.workload.split}
    if as_json:
        goal = {"metric": metric, **({"subject_to": limits} if limits else {})}
        output.print_json({"best": best, **held_out, **goal, "score": tuned.score, "table": tuned.table})
    else:
        shown = list(dict.fromkeys([metric, *limits, "cost", *output.shown_metrics(tuned.table, scenarios)]))
        rows = [
            [
                *(f"{row[key]:g}" for key in axes),
                *(["yes" if row["meets_limits"] else "no"] if limits else []),
                *(number(row[name], name) for name in shown),
            ]
            for _, row in tuned.table.head(_BEST_SHOWN).iterrows()
        ]
        listed = ",".join(f"{key}={value:g}" for key, value in best.items())
        episodes = len(part.one_per_episode(tried := given_seeds or VALIDATION_SEEDS))
        where = f"seeds {seeds or '1000-1099'}"
        if episodes < len(tried):
            where = "one episode" if episodes == 1 else f"{episodes} episodes, from {where}"
        among = f"{len(tuned.table)} settings"
        if limits:
            among = f"the {tuned.table['meets_limits'].sum()} of {among} with {limits_in_words(limits)}"
        note = f"Best {metric} of {among}, on {where}: "
        note += f"{baseline.partition(':')[0]}:{listed}".rstrip(":")
        for first, end in held_out.values():
            note += f". Judge it on the rest of the trace, with --workload split={first:.10g},{end:.10g}"
        header = [
            *axes,
            *["meets\nlimits"] * bool(limits),
            *(output.HEADINGS.get(name, name) for name in shown),
        ]
        print_table(header, rows, note, len(axes))
    output.save_table(tuned.table, csv)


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
    subject_to: SubjectTo = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out from its last checkpoint.")
    ] = False,
    as_json: Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    if resume and out is None:
        raise InputError("--resume needs the run's folder; add --out FOLDER")
    out = as_path(out or Path("runs") / time.strftime("%Y%m%d-%H%M%S"))
    require_train_extra()
    from qba_gym.agents.training.trainer import train_run  # which needs that extra

    limits = options.parse_limits(subject_to)
    changes = {"seed": seed, "steps": steps, "minutes": minutes, "metric": metric, "subject_to": limits}
    try:
        with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
            train_run(
                recipe, out, resume, changes, keywords, lambda scenario: output.say_scenario([scenario])
            )
    except KeyboardInterrupt:
        if out.exists():
            print(
                f"stopped; continue with: qba-gym train --out {shlex.quote(str(out))} --resume",
                file=sys.stderr,
            )
        raise
    if as_json:
        output.print_json({"folder": str(out), **read_json(out / DESCRIPTION)})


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
    """The policies run on the same workload and stand side by side, which shows who starves under each."""
    out = check_new(out, overwrite, PLOTS)
    seconds = None if span is None else check_span(options.parse_value(span.replace(":", ",")))
    seed, typed = check_seed(seed), TypedPolicies(policies, keywords)
    source, named = typed.settle([Source(resolve(**typed.keywords))], [seed]), typed.by_label
    first, *others = (evaluation.run_once(runs[0], source, seed) for runs in named.values())
    names = [
        name if len(runs) == 1 else f"{name} (first of {len(runs)} runs)" for name, runs in named.items()
    ]
    draw = first.plot_replicas if by_replica else first.plot_timeline
    output.save_plot(lambda: draw(*others, span=seconds, names=names), out)
