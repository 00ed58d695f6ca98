"""The command that draws what happened to each request."""

from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym.cli import options, output
from qba_gym.cli.options import Overwrite, Policies, with_scenario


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
    from qba_gym.evaluation import plots, simulation
    from qba_gym.evaluation.timeline import check_span
    from qba_gym.scenario import resolve
    from qba_gym.supply.source import Source
    from qba_gym.workloads.requests import check_seed

    out = plots.check_plot_path(out, overwrite)
    seconds = None if span is None else check_span(options.parse_value(span.replace(":", ",")))
    seed, typed = check_seed(seed), TypedPolicies(policies, keywords)
    typed.settle([source := Source(resolve(**typed.keywords))], [seed])
    named, source = simulation.name_policies(typed.by_label), typed.unseen(source)
    first, *others = (simulation.run_once(runs[0], source, seed) for runs in named.values())
    names = [
        name if len(runs) == 1 else f"{name} (first of {len(runs)} runs)" for name, runs in named.items()
    ]
    draw = first.plot_replicas if by_replica else first.plot_timeline
    plots.save_figure(draw(*others, span=seconds, names=names), out)
    output.say_saved(out)
