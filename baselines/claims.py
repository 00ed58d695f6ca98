"""Measure what the paper claims and what it leaves out, and write baselines/claims.md.

Usage: python baselines/claims.py [AZURE_CONV_CSV AZURE_CODE_CSV], after `qba-gym paper --out
baselines/paper`.
"""

import sys
from pathlib import Path

import pandas as pd
from scipy import stats

import qba_gym
from qba_gym.baselines import AA, FCFS, PSF, QBA

HERE = Path(__file__).parent
RULES = {"FCFS": FCFS(), "PSF": PSF(), "AA": AA(), "QBA": QBA()}
LABELS = {
    "mean_wait": "mean wait",
    "p99_wait": "P99",
    "short_p99_wait": "true-short P99",
    "long_p99_wait": "true-long P99",
    "p99_ttft": "TTFT P99",
}
PRINTED = [
    ("PSF", "long_to_short", 0, {"mean_wait": 0.83, "short_p99_wait": 1.24, "long_p99_wait": 11.10}),
    ("QBA", "long_to_short", 0, {"mean_wait": 1.42, "short_p99_wait": 3.44, "long_p99_wait": 7.64}),
    ("PSF", "short_to_long", 0.05, {"short_p99_wait": 7.03}),
    ("QBA", "short_to_long", 0.1, {"mean_wait": 1.13, "short_p99_wait": 7.59, "long_p99_wait": 9.45}),
    ("PSF", "long_to_short", 0.4, {"mean_wait": 0.91, "long_p99_wait": 17.29}),
    ("QBA", "long_to_short", 0.4, {"mean_wait": 1.92, "short_p99_wait": 5.23, "long_p99_wait": 5.27}),
]
TABLE_II = {
    "FCFS": (0.179, 0.771, 0.771, 0.766, 0.804),
    "PSF": (0.123, 1.376, 0.285, 2.097, 1.428),
    "AA": (0.178, 0.949, 0.970, 0.491, 0.975),
    "QBA": (0.146, 0.951, 0.565, 1.446, 0.998),
}
CURVES = pd.read_csv(HERE / "paper/curves.csv")


def curve(axis, metric):
    rows = CURVES[(CURVES["axis"] == axis) & (CURVES["metric"] == metric)].dropna()
    return rows.pivot(index="value", columns="policy", values="mean")


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def rates_where(holds):
    return (
        "every λ"
        if holds.all()
        else f"λ = {', '.join(f'{rate:g}' for rate in holds.index[holds])}"
        if holds.any()
        else "no λ"
    )


def printed_figures():
    for rule, error, level, figures in PRINTED:
        for metric, printed in figures.items():
            ours = curve(f"predictor.{error}", metric).loc[level, rule]
            yield (
                rule,
                f"{error.replace('_', '-')} {level:g}" if level else "none",
                LABELS[metric],
                f"{printed:.2f}",
                f"{ours:.4f}",
            )


def claims():
    mean, p99 = curve("workload.rate", "mean_wait"), curve("workload.rate", "p99_wait")
    k_mean, k_p99 = (curve("policy.k", metric)["QBA"] for metric in ("mean_wait", "p99_wait"))
    gamma = curve("policy.gamma", "p99_wait")
    formula = pd.read_csv(HERE / "paper/surrogate.csv").pivot(
        index="rate", columns="policy", values="mean_wait"
    )
    missed = curve("predictor.long_to_short", "long_p99_wait")
    blurred = curve("predictor.short_to_long", "mean_wait").loc[0.4]
    between = (formula["PSF"] < formula[["AA", "QBA"]].min(axis=1)) & (
        formula[["AA", "QBA"]].max(axis=1) < formula["FCFS"]
    )
    return [
        ("The surrogate puts AA and QBA between PSF and FCFS", f"at {rates_where(between)}"),
        (
            "In the surrogate, QBA is mostly a little below AA",
            f"at {rates_where(formula['QBA'] < formula['AA'])}",
        ),
        ("PSF has the lowest mean wait", f"at {rates_where(mean.idxmin(axis=1) == 'PSF')}"),
        ("AA's mean eventually exceeds that of FCFS", f"at {rates_where(mean['AA'] > mean['FCFS'])}"),
        (
            "QBA's mean stays below FCFS and AA",
            f"at {rates_where(mean['QBA'] < mean[['FCFS', 'AA']].min(axis=1))}",
        ),
        ("PSF has the worst P99", f"at {rates_where(p99.idxmax(axis=1) == 'PSF')}"),
        (
            "From moderate load, P99 is FCFS < AA < QBA",
            f"at {rates_where((p99['FCFS'] < p99['AA']) & (p99['AA'] < p99['QBA']))}",
        ),
        (
            "The mean is flat for small k, then falls",
            ", ".join(f"{k_mean[k]:.2f} s at k = {k}" for k in (2, 4, 6, 14)),
        ),
        ("QBA's P99 is lowest near k = 4", f"lowest at k = {k_p99.idxmin():g}"),
        (
            "QBA's P99 is flat for γ up to 0.95, and worse at 1",
            f"{gamma['QBA'][:0.95].min():.2f}–{gamma['QBA'][:0.95].max():.2f} s, then "
            f"{gamma['QBA'][1.0]:.2f} s",
        ),
        (
            "AA's P99 improves towards γ = 0.95, and collapses at 1",
            ", ".join(f"{gamma['AA'][level]:.2f} s at {level:g}" for level in (0.5, 0.95, 1.0)),
        ),
        (
            "PSF and QBA converge as short-to-long errors grow",
            f"mean waits of {blurred['PSF']:.2f} and {blurred['QBA']:.2f} s at 0.4",
        ),
        (
            "Long-to-short errors of 0.4 raise PSF's long P99 by 56%",
            f"{missed['PSF'][0.4] / missed['PSF'][0] - 1:.0%}",
        ),
        ("QBA's long P99 is then 70% below PSF's", f"{1 - missed['QBA'][0.4] / missed['PSF'][0.4]:.0%}"),
    ]


def table_ii():
    ours = pd.read_csv(HERE / "paper/table2.csv").set_index("policy")
    for rule, printed in TABLE_II.items():
        yield (
            rule,
            *(
                f"{theirs:.3f} / {ours.loc[rule, metric]:.3f}"
                for theirs, metric in zip(printed, LABELS, strict=True)
            ),
        )


def left_unsaid(traces):
    episodes = qba_gym.evaluate({**RULES, "slow AA": AA(0.99)}, scenario="paper").set_index("policy")
    means = episodes.groupby("policy").mean()
    full, peak = (means.loc[list(RULES), metric] for metric in ("kv_overflow_rate", "kv_peak"))
    requests = pd.concat(qba_gym.simulate(FCFS(), seed, scenario="paper").requests for seed in range(42, 142))
    long, short = (requests["prompt_tokens"][requests["true_long"] == side] for side in (True, False))
    auc = stats.mannwhitneyu(long, short).statistic / len(long) / len(short)
    ranks = [
        qba_gym.load_trace(trace).corr("spearman").loc["prompt_tokens", "response_tokens"] for trace in traces
    ]
    model, waits = qba_gym.surrogate.fit(), episodes.loc["FCFS", "mean_wait"]
    slow, formula = means.loc["slow AA"], model.mean_wait(FCFS(), 30)
    return [
        ("Batches that end at or over KV capacity", f"{full.min():.1%} to {full.max():.1%}, by rule"),
        ("A run's KV peak, of 8,192", f"{peak.min():,.0f} to {peak.max():,.0f} on average, by rule"),
        (
            "AA with γ = 0.99",
            ", ".join(
                f"{LABELS[metric]} {slow[metric]:.2f} s"
                for metric in ("mean_wait", "short_p99_wait", "long_p99_wait")
            ),
        ),
        ("Prompt length as a sign of the true class, generated workload", f"AUC {auc:.2f}"),
        (
            "Prompt against response length, Azure 2023 conversation and code",
            "rank correlation {:.2f} and {:.2f}".format(*ranks),
        ),
        (
            "The surrogate at its own calibration point",
            f"{formula:.3f} s against {model.simulated_wait:.3f} s simulated",
        ),
        (
            "FCFS's mean wait from seed to seed",
            f"{waits.mean():.2f} s, standard deviation {waits.std():.2f} s",
        ),
    ]


def main(traces):
    sections = {
        "Printed figures (seconds, λ = 32)": table(
            ["rule", "prediction error", "wait", "paper", "ours"], printed_figures()
        ),
        "Claims": table(["the paper says", "we measure"], claims()),
        "Table II: the paper's 2024 trace / our 2023 trace (seconds)": table(
            ["rule", *LABELS.values()], table_ii()
        ),
        "What the paper does not say": table(["point", "we measure"], left_unsaid(traces)),
    }
    header = (
        "# The paper's numbers beside ours\n\nWritten by `python baselines/claims.py`; [the "
        "manual](../docs/paper.md) discusses them.\n"
    )
    (HERE / "claims.md").write_text(
        header + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    )


if __name__ == "__main__":
    main(sys.argv[1:] or ["azure2023-conv", "azure2023-code"])
