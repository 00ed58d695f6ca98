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
        typer.Option(help="A task, or a scenario of your own. Repeatable.  [default: the benchmark's six]"),
    ] = None,
    seeds: Seeds = None,
    out: Annotated[Path | None, typer.Option(help="Save the table (.md, .csv or .tex).")] = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Score policies on the benchmark's tasks, against the best tuned rule of each."""
    from qba_gym.baselines.bars import BARS
    from qba_gym.cli.policy_names import is_bar, on_each_task
    from qba_gym.cli.scenario_note import say_scenario
    from qba_gym.evaluation.tables import check_table_path
    from qba_gym.scenario import resolve
    from qba_gym.tasks import score_table, scoring

    tasks = [*map(str, scoring.tasks_in(task or BARS))]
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


def task(
    name: Annotated[str, typer.Argument(help="A task, or a scenario of your own on a trace.")],
    as_json: Json = False,
) -> None:
    """Show a task's windows: how fast each arrives, how hard that loads the server, and what the bar pays."""
    from qba_gym.baselines.bars import frozen_bar
    from qba_gym.baselines.names import label_of
    from qba_gym.baselines.paper_rules import FCFS
    from qba_gym.cli.scenario_note import say_scenario
    from qba_gym.scenario import resolve
    from qba_gym.supply.source import Source
    from qba_gym.tasks.windows import HEADINGS, windows_of

    source = Source(resolve(name))
    say_scenario([source.scenario])
    rule = frozen_bar(source.scenario) or FCFS()
    table = windows_of(source, rule)
    if as_json:
        output.print_json(table)
        return
    rows = [
        [row["part"], f"{row['first']:,}", *(output.number(row[column]) for column in list(HEADINGS)[2:])]
        for row in table.to_dict("records")
    ]
    note = f"The load is the rate over the saturation. The cost is that of {label_of(rule)}."
    output.print_table(list(HEADINGS.values()), rows, note, labels=2)
