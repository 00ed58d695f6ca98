"""The command that finds the cheapest deployment of a model."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import assignments
from qba_gym._display import number, print_table
from qba_gym._files import PLOTS, check_new
from qba_gym.cli import options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Plot, with_scenario
from qba_gym.cli.sizing import KvDtype, Slo, Target, with_limits
from qba_gym.sizing import planning

_HEADER = (
    *("GPUs in\na replica", "policy", "replicas", "price\nan hour", "a million\ntokens"),
    *("meet\nSLO", "worst\nTTFT"),
)
_NOTE = (
    "Each row is the smallest fleet that was found, and any policy but fcfs needs the plug-in. Brackets hold "
    "the replicas under other timings that the estimate allows. Tokens are those of prompts and responses, "
    "and times are in seconds."
)


@with_scenario
def plan(
    model: Annotated[Path, typer.Option(help="The model's config.json, or its folder.")],
    prices: Annotated[
        list[str],
        typer.Option(
            "--prices",
            "--price",
            metavar="GPU=PRICE",
            help="What you pay for one GPU for an hour, as in h100=3,l40s=1.1. Repeatable.",
        ),
    ],
    policies: Annotated[
        list[str] | None,
        typer.Argument(help="The rules to try beside FCFS.  [default: the main ones]", show_default=False),
    ] = None,
    slo: Slo = None,
    target: Target = 0.9,
    kv_dtype: KvDtype = "auto",
    out: Annotated[Path | None, typer.Option(help="Save the first row's scenario (.toml).")] = None,
    plot: Plot = None,
    jobs: Jobs = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """It estimates each server itself, so it takes no --scenario."""
    out, plot = out and check_new(out, overwrite), plot and check_new(plot, overwrite, PLOTS)
    pairs = assignments(part for text in prices for part in text.split(","))
    by_gpu = {gpu: options.parse_value(text) for gpu, text in pairs.items()}
    with output.noting_warnings() as warned:
        found = planning.plan(
            model,
            by_gpu,
            policies=policies or None,
            target=target,
            kv_dtype=kv_dtype,
            jobs=jobs,
            **with_limits(keywords, slo),
        )
    if as_json:
        figures = {name: getattr(found, name) for name in ("table", "commands", "left_out")}
        output.print_json(figures | {"advice": str(found), "warnings": warned})
    elif found.commands:
        print_table(_HEADER, map(_cells, found.table.to_dict("records")), _NOTE, labels=2)
        print(f"\n{found}")
    else:
        print(found)
    if out:
        found.scenario.save(out, overwrite=overwrite)
        output.say_saved(out)
    output.save_plot(found.plot, plot)


def _cells(row: Any) -> list[str]:
    high = f"{row['replicas_high']:.0f}" if math.isfinite(row["replicas_high"]) else "none"
    return [
        f"{row['gpus']} × {row['gpu']}",
        row["policy"].partition(":")[0],
        f"{row['replicas']} [{row['replicas_low']:.0f}, {high}]",
        number(row["price"]),
        number(row["price_per_million_tokens"]),
        number(row["attainment"], "slo_attainment"),
        number(row["max_ttft"]),
    ]
