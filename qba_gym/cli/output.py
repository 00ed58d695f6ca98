"""Tables for people, and JSON for programs."""

import contextlib
import json
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qba_gym._display import change, number, print_table
from qba_gym._files import write_table
from qba_gym.engine.metrics import split_tier_metric
from qba_gym.experiments.comparison import compare, display_names, shown_values
from qba_gym.experiments.differences import describe
from qba_gym.experiments.plots import save_figure
from qba_gym.scenario import Scenario


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return _plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Warnings are shown as usual, and also listed, for a program that reads only the JSON."""
    noted, show = list[str](), warnings.showwarning

    def note(message: Warning | str, *others: Any, **named: Any) -> None:
        if str(message) not in noted:
            noted.append(str(message))
        show(message, *others, **named)

    with warnings.catch_warnings():
        warnings.showwarning = note
        yield noted


def say_scenario(scenarios: Sequence[Scenario], varied: Iterable[str] = ()) -> None:
    """A command that sweeps gives every scenario, or names the settings that it varies in `varied`."""
    print(describe(scenarios, varied), file=sys.stderr)


def say_saved(path: Path) -> None:
    print(f"saved {path}", file=sys.stderr)


def save_table(table: Any, path: Path | None) -> None:
    if path:
        write_table(table, path)
        say_saved(path)


def save_plot(draw: Callable[[], Any], path: Path | None) -> None:
    if path:
        save_figure(draw(), path)
        say_saved(path)


HEADINGS = {
    "turns_per_hour": "turns\nan hour",
    "max_ttft": "worst\nTTFT",
    "lost_turns": "lost\nturns",
    "mean_wait": "mean\nwait",
    "p99_wait": "mean\nP99\nwait",
    "short_p99_wait": "mean\nshort\nP99",
    "long_p99_wait": "mean\nlong\nP99",
    "max_wait": "longest\nwait",
    "p99_latency": "mean\nP99\nlatency",
    "kv_overflow_rate": "KV over-\nflow",
    "preemptions": "pre-\nemptions",
    "prefix_hit_rate": "prefix\nhits",
    "imbalance": "im-\nbalance",
    "timeouts": "time-\nouts",
    "rejections": "rejected",
    "goodput": "goodput\n(req/s)",
    "mean_ttft": "mean TTFT",
    "mean_tpot": "mean time\nper token",
    "slo_attainment": "meet SLO",
}
_UNDER_AN_SLO = ("mean_ttft", "mean_tpot", "slo_attainment")
_NOT_FOR_SESSIONS = ("p99_wait", "short_p99_wait", "long_p99_wait", "max_wait")
_BY_OVERFLOW = {"count": "kv_overflow_rate", "preempt": "preemptions"}


def shown_metrics(available: Collection[str], scenarios: Sequence[Scenario]) -> list[str]:
    hidden = {*_BY_OVERFLOW.values()} - {_BY_OVERFLOW[each.engine.kv_overflow] for each in scenarios}
    hidden |= set() if "slo_attainment" in available else {*_UNDER_AN_SLO}
    hidden |= {*_NOT_FOR_SESSIONS} if all(each.workload.sessions for each in scenarios) else set()
    return [name for name in HEADINGS if name in available and name not in hidden]


def print_comparison(
    episodes: Any, against: str | None, scenarios: Sequence[Scenario], as_json: bool
) -> None:
    """What `compare` makes of them, with a row for each policy and setting."""
    with warnings.catch_warnings(action="ignore"):  # repeated windows have just been reported
        summary = compare(episodes, against)
    if as_json:
        return print_json(summary)
    summary = summary.assign(
        policy=display_names(summary), is_reference=summary["policy"] == against, shown=shown_values(summary)
    )
    labels = [name for name in summary.columns if name in ("policy", "scenario") or "." in name]
    is_blank = (summary["metric"] == "lost_turns") & ~(summary["worst"] > 0)
    shown, rows = shown_metrics(set(summary["metric"][~is_blank]), scenarios), []
    for key, group in summary.groupby(labels, sort=False, dropna=False):
        by_metric = group.set_index("metric")
        cost = by_metric.loc["cost"]
        cells = [*map(_label, key)]
        cells += [number(cost["mean"]), *([_change(cost)] if against else [])]
        rows.append([*cells, *(_cell(by_metric.loc[name], name) for name in shown)])
    header = [
        *labels,
        "cost",
        *([f"cost against\n{against}"] if against else []),
        *map(HEADINGS.__getitem__, shown),
    ]

    fewest, samples = summary.loc[summary["metric"] == "cost", "samples"].agg(["min", "max"])
    counted = str(samples) if fewest == samples else f"{fewest} to {samples}"
    note = f"Means over {counted} workload{'s' * (int(samples) > 1)}"
    if "max_wait" in shown:
        note += (
            ", but the longest wait is the worst of all episodes. Times are in seconds, and short and long "
            "are the true classes."
        )
    else:
        note += ". Times are in seconds."
    note += " The worst TTFT (time to first token) is that of all episodes." * ("max_ttft" in shown)
    note += " A lost turn waited for one that did not finish." * ("lost_turns" in shown)
    if samples > 1 and (against or "slo_attainment" in shown):
        note += f" Brackets hold 95% intervals{', which are paired for the cost' * bool(against)}."
    print_table(header, rows, note, len(labels))
    _print_tiers(summary, labels)


def _print_tiers(summary: Any, labels: list[str]) -> None:
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in summary.to_dict("records"):
        if found := split_tier_metric(row["metric"]):
            key = (*(_label(row[name]) for name in labels), str(found[0]))
            rows.setdefault(key, {})[found[1]] = number(row["shown"], found[1])
    if rows:
        shown = list(dict.fromkeys(name for cells in rows.values() for name in cells))
        header = [
            *labels,
            "priority",
            *({**HEADINGS, "p99_ttft": "mean\nP99 TTFT"}.get(name, name) for name in shown),
        ]
        table = [[*key, *(cells.get(name, "") for name in shown)] for key, cells in rows.items()]
        note = "Each tier's own means, and its longest wait in any episode. A lower priority goes first."
        print_table(header, table, note, len(labels) + 1)


def _label(value: Any) -> str:
    return "" if value != value else f"{value:g}" if isinstance(value, float) else str(value)


def _change(cost: Any) -> str:
    return "" if cost["is_reference"] else change(cost["change"], cost["change_low"], cost["change_high"])


def _cell(row: Any, metric: str) -> str:
    if metric not in _UNDER_AN_SLO or row["low"] != row["low"]:
        return number(row["shown"], metric)
    low, high = max(row["low"], 0), min(row["high"], 1) if metric == "slo_attainment" else row["high"]
    return f"{number(row['mean'], metric)} [{number(low, metric)}, {number(high, metric)}]"
