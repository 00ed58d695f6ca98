"""Commands that ask how much load a server carries, and how best to deploy it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import assignments
from qba_gym._display import change, marked, number, print_statements, print_table, progress_bar
from qba_gym._files import PLOTS, check_new
from qba_gym.cli import options, output
from qba_gym.cli.options import Jobs, Json, Overwrite, Plot, Policies, Seeds, with_scenario
from qba_gym.cli.policy_names import TypedPolicies
from qba_gym.cli.sizing import KvDtype
from qba_gym.experiments.playing import is_oracle
from qba_gym.scenario import resolve
from qba_gym.sizing import planning, recommending
from qba_gym.sizing.capacity import searchable_source, searches
from qba_gym.sizing.sessions import SessionAdvice

Slo = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=SECONDS", help="Limits on ttft, tpot, latency or wait, as in ttft=2,tpot=0.05."
    ),
]
Target = Annotated[float, typer.Option(help="The share of requests that must meet every limit.")]
_OF_A_FLEET = ("replicas", "current_replicas", "router", "commands", "fcfs_replicas", "fcfs_commands")
_TAILS = {"p99_ttft": "P99 TTFT", "max_ttft": "max TTFT", "timed_out": "timed out"}
_HEADER = (
    *("GPUs in\na replica", "policy", "replicas", "price\nan hour", "price a\nM tokens"),
    *("meet\nSLO", "worst\nTTFT"),
)
_NOTE = (
    "Each row is the smallest fleet that was found, and any policy but fcfs needs the plug-in. Brackets hold "
    "the replicas under other timings that the estimate allows. A million (M) tokens counts prompts and "
    "responses, and times are in seconds."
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
            **_with_limits(keywords, slo),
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


@with_scenario
def capacity(
    policies: Policies = None,
    slo: Slo = None,
    target: Target = 0.9,
    seeds: Seeds = None,
    against: Annotated[
        str | None, typer.Option(help="The policy to compare with.  [default: the first]")
    ] = None,
    as_json: Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    typed, checked_seeds = TypedPolicies(policies, _with_limits(keywords, slo)), options.parse_seeds(seeds)
    source = searchable_source(resolve(**typed.keywords))
    source, named = typed.settle([source], checked_seeds, varied=["workload.rate"]), typed.by_label
    labelled = {
        marked(name, is_oracle(policy, source)) + f" (run {run})" * (len(runs) > 1): policy
        for name, runs in named.items()
        for run, policy in enumerate(runs)
    }
    listed = list(labelled.values())
    position = listed.index(named[typed.reference(against)][0]) if against else 0
    every, results = searches(listed, target, checked_seeds, typed.keywords), {}
    with progress_bar("searching", len(every)) as bar:
        for label, search in zip(labelled, every, strict=True):
            results[label] = search.result(every[position])
            bar.advance()
    if as_json:
        output.print_json([{"policy": name, **_as_data(found)} for name, found in results.items()])
    else:
        print_statements((name, str(found)) for name, found in results.items())
        print()
        _print_capacities(results, f"The gain is paired, against {list(labelled)[position]}.")


@with_scenario
def recommend(
    policies: Annotated[
        list[str] | None,
        typer.Argument(
            help="Those to try beside FCFS: baselines, shipped agents, an agent's folder, or module:function "
            "for a Priority.  [default: the main rules that suit the scenario]",
            show_default=False,
        ),
    ] = None,
    slo: Slo = None,
    target: Target = 0.9,
    as_json: Json = False,
    *,
    keywords: dict[str, Any],
) -> None:
    """On sessions, it finds how many in flight a server carries, with and without the plug-in."""
    with output.noting_warnings() as warned:
        advice = recommending.recommend(policies or None, target, **_with_limits(keywords, slo))
    if isinstance(advice, SessionAdvice):
        return _print_for_sessions(advice, warned, as_json)
    if as_json:
        listed = [
            {
                **vars(option),
                "over_fcfs": option.over_fcfs._asdict(),
                "capacity": _as_data(option.capacity),
                "is_best": option is advice.best,
            }
            for option in advice.options
        ]
        output.print_json(
            {
                "flags": advice.flags,
                "benchmark": advice.benchmark,
                **{name: getattr(advice, name) for name in _OF_A_FLEET},
                "advice": str(advice),
                "options": listed,
                "warnings": warned,
            }
        )
        return
    rows = {
        f"{option.policy.partition(':')[0][-20:]}, {option.token_budget}"
        + f"/{option.long_prefill_tokens}" * bool(option.long_prefill_tokens): option.capacity
        for option in advice.options
    }
    note = (
        "Each row is a policy, a token budget and any long-prefill threshold, on traffic that the search did "
        "not see. Gains are paired, against FCFS at its best limits and against the current settings."
    )
    _print_capacities(rows, note, [option.over_fcfs for option in advice.options])
    print(f"\n{advice}")


def _print_for_sessions(advice: SessionAdvice, warned: list[str], as_json: bool) -> None:
    if as_json:
        listed = [vars(option) | {"is_best": option is advice.best} for option in advice.options]
        figures = {"flags": advice.flags, "options": listed, "table": advice.table}
        return output.print_json(figures | {"advice": str(advice), "warnings": warned})
    table = advice.table
    shown = [
        name for name in output.HEADINGS if name in table and (name != "lost_turns" or table[name].any())
    ]
    rows = [
        [str(row["sessions"]), row["policy"], number(row["slowdown"]), *(number(row[n], n) for n in shown)]
        for row in table.to_dict("records")
    ]
    header = ["in\nflight", "policy", "slow-\ndown", *map(output.HEADINGS.__getitem__, shown)]
    note = (
        "These are sessions that the search did not see. The slowdown is how many times as long a session "
        "takes as alone, and times are in seconds."
    )
    print_table(header, rows, note, labels=2)
    print(f"\n{advice}")


def _with_limits(keywords: dict[str, Any], slo: list[str] | None) -> dict[str, Any]:
    limits = {"slo": options.parse_settings(slo)} if slo else {}
    return keywords | {"objective": options.merged(keywords.get("objective", {}), limits)}


def _as_data(found: Any) -> dict[str, Any]:
    return {
        **dataclasses.asdict(found),
        "every_rate_attains": found.rate == math.inf,
        "statement": str(found),
    }


def _print_capacities(results: Mapping[str, Any], note: str, over_fcfs: Sequence[Any] = ()) -> None:
    def rate(found: Any) -> str:
        if not 0 < (found.rate or 0) < math.inf:
            return "any" if found.rate else "none"
        bounds = "" if math.isnan(found.low) else f" [{number(found.low)}, {number(found.high)}]"
        return number(found.rate) + bounds

    columns = {"": list(results), "requests/s": [*map(rate, results.values())]}
    if over_fcfs:
        columns["gain over best FCFS"] = [change(*gain) for gain in over_fcfs]
    gains = [change(each.gain, each.gain_low, each.gain_high) for each in results.values()]
    columns["gain over current" if over_fcfs else "gain"] = gains
    print_table(list(columns), zip(*columns.values(), strict=True))
    print()
    rows = [
        [name, found.binding or "", *(number(getattr(found, tail), tail) for tail in _TAILS)]
        for name, found in results.items()
    ]
    note += " Brackets hold 95% intervals, and times are in seconds, at each row's own rate."
    print_table(["", "binding limit", *_TAILS.values()], rows, note)
