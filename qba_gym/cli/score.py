"""The command that runs the benchmark."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym.cli import options, output
from qba_gym.cli.options import Json, Overwrite, Seeds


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
        typer.Option(
            help="A task, or a scenario of your own. Repeatable.  "
            "[default: paper-hard, chat, code, long-context]"
        ),
    ] = None,
    seeds: Seeds = "42-141",
    out: Annotated[Path | None, typer.Option(help="Save the table (.md, .csv or .tex).")] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Score policies on the benchmark's tasks, against the best tuned rule of each."""
    from qba_gym.cli.policy_names import is_bar, on_each_task
    from qba_gym.cli.scenario_note import say_scenario
    from qba_gym.evaluation.tables import check_table_path
    from qba_gym.scenario import resolve
    from qba_gym.tasks import score_table, scoring
    from qba_gym.tasks.bars import BARS

    tasks = task or list(BARS)
    out = out and check_table_path(out, overwrite, score_table.SUFFIXES)
    for own in (name for name in tasks if name not in BARS):
        say_scenario([resolve(own)])
    checked_seeds, named = options.parse_seeds(seeds), dict[str, Any]()
    for text in itertools.filterfalse(is_bar, policies or ()):  # every table has the bar
        label, by_task = on_each_task(text, tasks)
        named[text if label in named else label] = by_task
    table = scoring.score(named, tasks, seeds=checked_seeds)
    if as_json:
        output.print_json(table)
    else:
        note = "Times are in seconds, counts are per episode, and brackets hold the paired 95% interval."
        header = [name.replace(" ", "\n", 1) for name in score_table.HEADER]
        output.print_table(
            header, score_table.cells(table), f"{note} {score_table.bars_note(table)}", labels=2
        )
    if out:
        score_table.write(table, out)
        output.say_saved(out)
