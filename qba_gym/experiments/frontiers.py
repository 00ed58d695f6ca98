"""Which policies of a table are one rule at several settings, which a plot joins into a labelled line."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.path import Path as Line
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from qba_gym._checks import InputError
from qba_gym.baselines.base import KINDS, Baseline
from qba_gym.baselines.names import parse_baseline, settings_of


class Point(NamedTuple):
    line: str  # its name in a legend
    setting: str | None = None  # the one that changes along the line, unless the point stands alone
    value: Any = None


class _Variant(NamedTuple):
    policy: str
    settings: dict[str, Any]
    defaults: dict[str, Any]


def frontiers_of(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Point]]:
    """The table with each swept setting as a policy of its own, and the point of each policy."""
    swept = [name for name in table if str(name).startswith("policy.")]
    by_rule: dict[str, list[_Variant]] = defaultdict(list)
    parts = []
    for policy, rows in table.groupby("policy", sort=False):
        rule = _rule_named(str(policy))
        defaults = settings_of(type(rule)()) if rule else {}
        varied = [name for name in swept if rows[name].nunique(dropna=False) > 1]
        for _, own in rows.groupby(varied, sort=False, dropna=False) if varied else [((), rows)]:
            given = {key: own[key].iloc[0] for key in (swept if rule else varied) if own[key].notna().any()}
            name = _with_settings(policy, {key: own[key].iloc[0] for key in varied})
            settings = settings_of(rule) | {key.removeprefix("policy."): each for key, each in given.items()}
            by_rule[type(rule).__name__ if rule else str(policy)].append(_Variant(name, settings, defaults))
            parts.append(own.assign(policy=name))
    points = {name: point for rule, each in by_rule.items() for name, point in _joined(rule, each).items()}
    return pd.concat(parts).drop(columns=swept), points


def _rule_named(name: str) -> Baseline | None:
    """From `QBA(k=1, gamma=0.8)`, `QBA` or `qba:k=1`. A plain `qba` is a user's name for any setting."""
    texts = {kind.__name__: text for text, kind in KINDS.items()}
    if (found := re.fullmatch(r"(\w+)(?:\((.*)\))?", name)) and found[1] in texts:
        name = f"{texts[found[1]]}:{found[2] or ''}"
    with contextlib.suppress(InputError):
        return parse_baseline(name) if ":" in name else None
    return None


def _joined(rule: str, variants: list[_Variant]) -> dict[str, Point]:
    """Lines run along the setting with the most values, and there is one for each choice of the others."""
    shared = [key for key in variants[0].settings if all(v.settings.get(key) is not None for v in variants)]
    along = max(shared, key=lambda key: len({each.settings[key] for each in variants}), default="")
    lines: dict[str, list[_Variant]] = defaultdict(list)
    for each in variants:
        changed = {key: value for key, value in each.settings.items() if value != each.defaults.get(key)}
        changed.pop(along, None)
        lines[_with_settings(rule, changed)].append(each)
    return {
        each.policy: Point(line, along, each.settings[along])
        if along and len(own) > 1
        else Point(each.policy)
        for line, own in lines.items()
        for each in own
    }


def _with_settings(name: Any, settings: Mapping[str, Any]) -> Any:
    listed = ", ".join(setting_text(key, value) for key, value in settings.items())
    return f"{name} ({listed})" if listed else name


def setting_text(name: str, value: object) -> str:
    return f"{name.removeprefix('policy.')}={short(value)}"


def short(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


_SIDES = ((1, 1), (-1, -1), (1, -1), (-1, 1), (1, 0), (-1, 0), (0, 1), (0, -1))
_GAP, _SAME_PLACE = 5, 6  # in points


def label_settings(axis: Axes, lines: Sequence[tuple[str, list[Point], np.ndarray]]) -> None:
    """Each label takes the side of its point where it covers least. Neighbours in one place share a label."""
    pixels, taken = axis.transData.transform, list[Bbox]()
    spots = np.concatenate([pixels(places) for _, _, places in lines])
    paths = [Line(pixels(places)) for _, _, places in lines]

    def covered(text: Annotation, side: tuple[int, int]) -> float:
        box = _put(text, side)
        is_outside = axis.bbox.count_contains(box.corners()) < 4
        crossings = sum(path.intersects_bbox(box, filled=False) for path in paths)
        return (
            4 * (box.count_overlaps(taken) + is_outside) + 2 * box.padded(4).count_contains(spots) + crossings
        )

    for colour, points, places in lines:
        if points[0].setting is None:
            continue
        for first, last in _runs(pixels(places) * 72 / axis.figure.dpi):
            words = setting_text(points[first].setting or "", points[first].value)
            words += f" to {short(points[last].value)}" * (last > first)
            text = axis.annotate(
                words, places[first], (0, 0), textcoords="offset points", size=8, parse_math=False
            )
            text.set(
                color=colour,
                zorder=4,
                in_layout=False,
                path_effects=[withStroke(linewidth=2.5, foreground="w")],
            )
            taken.append(_put(text, min(_SIDES, key=functools.partial(covered, text))).padded(1))


def _runs(places: np.ndarray) -> list[list[int]]:
    """The first and last index of each run of points that are drawn on top of one another."""
    runs: list[list[int]] = []
    for index in np.flatnonzero(np.isfinite(places).all(axis=1)).tolist():
        if runs and np.hypot(*(places[index] - places[runs[-1][0]])) < _SAME_PLACE:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return runs


def _put(text: Annotation, side: tuple[int, int]) -> Bbox:
    across, up = side
    text.set(ha=("right", "center", "left")[across + 1], va=("top", "center", "bottom")[up + 1])
    text.set_position((_GAP * across, _GAP * up))
    return text.get_window_extent()
