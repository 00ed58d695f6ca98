"""Means, intervals and paired differences."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from qba_gym._checks import InputError, real_number, unknown
from qba_gym._display import marked
from qba_gym.engine.metrics import ALL_METRICS, HIGHER_IS_BETTER, untiered
from qba_gym.scenario import SECTIONS

_IDENTITY = ("policy", "run", "oracle", "seed", "window")


class Summary(pd.DataFrame):
    """A DataFrame that shows every row and column, as does any table that is selected from it."""

    @property
    def _constructor(self) -> type["Summary"]:
        return Summary

    def __repr__(self) -> str:
        return self.to_string()

    def _repr_html_(self) -> str | None:
        return self.to_html(border=0) if pd.get_option("display.notebook_repr_html") else None


def compare(table: pd.DataFrame, against: str | None = None, *, confidence: float = 0.95) -> pd.DataFrame:
    """Summarise a table from `evaluate` or `sweep`: a row for each policy and metric (and swept setting).

    `mean` has the t interval `low` to `high` over `samples` independent workloads. With `against`,
    `difference` is the mean paired difference from that policy, with `difference_low` and `difference_high`,
    and `change`, `change_low` and `change_high` are their ratios to that policy's mean. A policy with several
    training `runs` gets intervals that also cover the spread between them. `worst` is the highest value in
    any episode of any run, or the lowest where more is better, as for `goodput`. The result prints whole,
    whatever pandas' display options.
    """
    real_number("confidence", confidence, 0.5, 0.9999)
    check_table(table, "compare")
    if against is not None and against not in set(table["policy"]):
        raise InputError(unknown("policy to compare against", against, map(str, table["policy"].unique())))
    settings, conditions, metrics = _settings_in(table), conditions_in(table), metrics_in(table)
    table = table.assign(run=table["run"].fillna(0) if "run" in table else 0)
    if table.duplicated(["policy", "run", "seed", *settings]).any():
        raise InputError(
            "the table has a policy and seed twice; give the policies distinct names, or compare them apart"
        )
    _warn_of_repeats(table, settings)

    rows = []
    variants = ["policy", *(name for name in settings if name not in conditions)]
    for _, condition in table.groupby(conditions, sort=False, dropna=False) if conditions else [((), table)]:
        reference = None if against is None else condition[condition["policy"] == against]
        if reference is not None and reference.duplicated(["run", "seed"]).any():
            raise InputError(
                f"{against!r} was swept over its own settings; compare against a policy that was not"
            )
        for _, group in condition.groupby(variants, sort=False, dropna=False):
            labels = {name: group[name].iloc[0] for name in ("policy", "oracle", *settings) if name in group}
            rows += [labels | row for row in _summarise(group, reference, metrics, confidence)]
    return Summary(rows)


def is_shown_at_worst(metric: str) -> bool:
    """A mean of each episode's longest wait would hide how long a request really waited."""
    return untiered(metric) in ("max_wait", "max_ttft")


def shown_values(summary: pd.DataFrame) -> pd.Series:
    """The figure that stands for each row of `compare` in a table or a plot."""
    return summary["mean"].mask(summary["metric"].map(is_shown_at_worst), summary["worst"])


def display_names(summary: pd.DataFrame) -> list[str]:
    """Policy names, with every oracle marked as one."""
    return [marked(row["policy"], row.get("oracle") is True) for row in summary.to_dict("records")]


def check_table(table: Any, caller: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not {"policy", "seed"} <= set(table.columns):
        raise InputError(
            f"{caller} needs a table from qba_gym.evaluate or qba_gym.sweep, with policy and seed columns"
        )


def metrics_in(table: pd.DataFrame) -> list[str]:
    """Our metrics, and then any numeric column that the user added."""
    ours = [name for name in table.columns if untiered(name) in ALL_METRICS]
    taken = (*_IDENTITY, *_settings_in(table), *ours)
    return ours + [name for name in table.select_dtypes("number") if name not in taken]


def conditions_in(table: pd.DataFrame) -> list[str]:
    """The swept settings that are the scenario's, not a policy's."""
    return [name for name in _settings_in(table) if not name.startswith("policy.")]


def _settings_in(table: pd.DataFrame) -> list[str]:
    """A sweep's columns, and any dotted one of the user's that is a label and not a measurement."""
    dotted = [name for name in table.columns if name == "scenario" or (isinstance(name, str) and "." in name)]
    swept = [name for name in dotted if name.partition(".")[0] in ("scenario", "policy", *SECTIONS)]
    episode = [name for name in ("policy", "run", "seed") if name in table] + swept
    needs_more = len(swept) < len(dotted) and table.duplicated(episode).any()

    def is_label(name: str) -> bool:
        if not pd.api.types.is_numeric_dtype(table[name]):
            return True
        seeds = table.groupby(name, dropna=False)["seed"].nunique()
        return needs_more and seeds.min() >= min(2, table["seed"].nunique())

    return [name for name in dotted if name in swept or is_label(name)]


def interval(
    samples: np.ndarray, confidence: float = 0.95, run_means: tuple[np.ndarray, ...] = ()
) -> tuple[float, float, float]:
    """The mean of the defined samples and its t interval, widened by the spread between training runs."""
    samples = samples[~np.isnan(samples)]
    if len(samples) < 2:
        return (float(samples[0]) if len(samples) else np.nan), np.nan, np.nan
    mean = float(samples.mean())
    sources = [source for source in (samples, *run_means) if len(source) > 1]
    variances = np.array([source.var(ddof=1) / len(source) for source in sources])
    if not variances.sum() > 0:
        return mean, mean, mean
    shares = variances / variances.sum()
    # Welch's degrees of freedom.
    freedom = 1 / sum(share**2 / (len(source) - 1) for share, source in zip(shares, sources, strict=True))
    margin = float(stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(variances.sum()))
    return mean, mean - margin, mean + margin


def _summarise(
    group: pd.DataFrame, reference: pd.DataFrame | None, metrics: list[str], confidence: float
) -> list[dict[str, Any]]:
    by_sample, by_run = _means(group, metrics)
    if reference is not None:
        if set(group["seed"]) != set(reference["seed"]):
            raise InputError(
                f"{group['policy'].iloc[0]!r} and {reference['policy'].iloc[0]!r} ran on "
                "different seeds, so they cannot be paired; evaluate them together"
            )
        base_by_sample, base_by_run = _means(reference, metrics)
    rows = []
    for metric in metrics:
        values, runs = by_sample[metric].to_numpy(float), by_run[metric].to_numpy(float)
        row = {
            "metric": metric,
            **dict(zip(("mean", "low", "high"), interval(values, confidence, (runs,)), strict=True)),
            "worst": _worst(group[metric].astype(float), metric),
        }
        if reference is not None:
            base = base_by_sample[metric].to_numpy(float)
            is_self = group["policy"].iloc[0] == reference["policy"].iloc[0]
            paired = interval(
                values - base, confidence, () if is_self else (runs, base_by_run[metric].to_numpy(float))
            )
            row |= dict(zip(("difference", "difference_low", "difference_high"), paired, strict=True))
            base_mean = interval(np.where(np.isnan(values), np.nan, base))[0]
            changes = np.divide(paired, abs(base_mean) or np.nan)
            floor = -1 if untiered(metric) in ALL_METRICS else -np.inf  # none of ours can fall below zero
            row |= dict(zip(("change", "change_low", "change_high"), changes.clip(floor), strict=True))
        rows.append(row | {"samples": int((~np.isnan(values)).sum()), "runs": len(runs)})
    return rows


def _worst(episodes: pd.Series, metric: str) -> float:
    return episodes.min() if untiered(metric) in HIGHER_IS_BETTER else episodes.max()


def _means(group: pd.DataFrame, metrics: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    return group.groupby(_sample_of(group))[metrics].mean(), group.groupby("run")[metrics].mean()


def _sample_of(table: pd.DataFrame) -> pd.Series:
    """Seeds that share a trace window are one sample."""
    return table["window"].fillna(table["seed"]) if "window" in table else table["seed"]


def _warn_of_repeats(table: pd.DataFrame, settings: list[str]) -> None:
    if table.assign(sample=_sample_of(table)).duplicated(["policy", "run", "sample", *settings]).any():
        warnings.warn(
            "some seeds repeat the same trace window; each window counts as one sample", stacklevel=3
        )
