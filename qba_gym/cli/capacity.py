"""Commands that ask how much load a server carries, and how to make it carry more."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from qba_gym.cli import options, output
from qba_gym.cli.options import Json, Policies, Seeds, with_scenario
from qba_gym.evaluation.wording import change

Slo = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=SECONDS", help="Limits on ttft, tpot and latency, as in ttft=2,tpot=0.05."),
]
Target = Annotated[float, typer.Option(help="The share of requests that must meet every limit.")]
_TAILS = {"p99_ttft": "P99 TTFT", "max_ttft": "max TTFT", "timed_out": "timed out"}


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
    """Find the highest rate at which a policy attains an SLO."""
    from qba_gym._progress import progress_bar
    from qba_gym.cli.policy_names import TypedPolicies
    from qba_gym.evaluation import simulation, tables
    from qba_gym.evaluation.capacity import searches, unpaced_source, with_slo
    from qba_gym.evaluation.playing import is_oracle
    from qba_gym.scenario import resolve

    typed, checked_seeds = TypedPolicies(policies, _with_limits(keywords, slo)), options.parse_seeds(seeds)
    source = unpaced_source(with_slo(resolve(**typed.keywords)))
    typed.settle([source], checked_seeds, varied=["workload.rate"])
    source = typed.unseen(source)
    named = simulation.name_policies(typed.by_label)
    labelled = {
        tables.marked(name, is_oracle(policy, source)) + f" (run {run})" * (len(runs) > 1): policy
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
        output.print_statements((name, str(found)) for name, found in results.items())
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
    """Find the best order, batch limits and number of replicas, and their flags."""
    from qba_gym.recommendation import search

    with output.noting_warnings() as warned:
        advice = search.recommend(policies or None, target, **_with_limits(keywords, slo))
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
                **{
                    name: getattr(advice, name)
                    for name in ("replicas", "current_replicas", "router", "commands")
                },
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
        bounds = (
            "" if math.isnan(found.low) else f" [{output.number(found.low)}, {output.number(found.high)}]"
        )
        return output.number(found.rate) + bounds

    columns = {"": list(results), "requests/s": [*map(rate, results.values())]}
    if over_fcfs:
        columns["gain over best FCFS"] = [change(*gain) for gain in over_fcfs]
    gains = [change(each.gain, each.gain_low, each.gain_high) for each in results.values()]
    columns["gain over current" if over_fcfs else "gain"] = gains
    output.print_table(list(columns), zip(*columns.values(), strict=True))
    print()
    rows = [
        [name, found.binding or "", *(output.number(getattr(found, tail), tail) for tail in _TAILS)]
        for name, found in results.items()
    ]
    note += " Brackets hold 95% intervals, and times are in seconds, at each row's own rate."
    output.print_table(["", "binding limit", *_TAILS.values()], rows, note)
