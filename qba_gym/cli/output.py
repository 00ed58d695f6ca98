"""Tables for people, and JSON for programs."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

COLUMNS = {
    "mean_wait": "mean\nwait",
    "p99_wait": "P99\nwait",
    "short_p99_wait": "short\nP99",
    "long_p99_wait": "long\nP99",
    "max_wait": "max\nwait",
    "p99_latency": "P99\nlatency",
    "kv_overflow_rate": "KV\nfull",
    "prefix_hit_rate": "prefix\nhits",
    "timeouts": "timed\nout",
    "rejections": "rejected",
    "slo_attainment": "meet\nSLO",
    "goodput": "goodput\n(req/s)",
}
_SHARES = ("prefix_hit_rate", "kv_overflow_rate", "slo_attainment")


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


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> None:
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True, show_header=any(header)
    )
    for position, name in enumerate(header):
        table.add_column(Text(name), justify="right" if position and any(header) else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    # A narrow terminal may wrap the lines, but no figure is ever cut short.
    Console(width=max(Console().width, Console(width=10_000).measure(table).maximum)).print(table)
    if note:
        print(f"\n{note}")


def say_saved(path: Path) -> None:
    print(f"saved {path}", file=sys.stderr)


def number(value: float, metric: str = "") -> str:
    if math.isnan(value):
        return "–"
    if metric in _SHARES:
        return f"{value:.1%}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}" if value else "0"


def print_comparison(summary: Any, against: str | None) -> None:
    """A `compare` table, with a row for each policy and setting."""
    from qba_gym.evaluation.tables import display_names

    summary = summary.assign(policy=display_names(summary), is_reference=summary["policy"] == against)
    labels = [name for name in summary.columns if name in ("policy", "scenario") or "." in name]
    shown = [name for name in COLUMNS if name in set(summary["metric"])]
    rows = []
    for key, group in summary.groupby(labels, sort=False, dropna=False):
        by_metric = group.set_index("metric")
        cost = by_metric.loc["cost"]
        cells = [
            "" if part != part else f"{part:g}" if isinstance(part, float) else str(part) for part in key
        ]
        cells += [number(cost["mean"]), *([_change(cost)] if against else [])]
        rows.append([*cells, *(number(by_metric.loc[name, "mean"], name) for name in shown)])
    header = [
        *labels,
        "cost",
        *([f"cost against\n{against}"] if against else []),
        *(COLUMNS[name] for name in shown),
    ]
    fewest, samples = summary.loc[summary["metric"] == "cost", "samples"].agg(["min", "max"])
    counted = str(samples) if fewest == samples else f"{fewest} to {samples}"
    note = (
        f"Means over {counted} workload{'s' * (int(samples) > 1)}; times in seconds; short and long "
        "are the true classes."
    )
    print_table(
        header, rows, note + ("\nBrackets hold the paired 95% interval." if against and samples > 1 else "")
    )


def _change(cost: Any) -> str:
    if cost["is_reference"] or math.isnan(cost["change"]):
        return ""
    reference = cost["mean"] - cost["difference"]
    bounds = f" [{cost['difference_low'] / reference:+.1%}, {cost['difference_high'] / reference:+.1%}]"
    return f"{cost['change']:+.1%}" + ("" if math.isnan(cost["difference_low"]) else bounds)
