"""Write agents/results.md: every agent against the tuned baselines.

Usage: python agents/results.py [AZURE_CONV_CSV]
"""

import itertools
import sys
import warnings
from pathlib import Path

import pandas as pd

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, ShortestPredicted, ShortestPrompt
from qba_gym.evaluation import wording

HERE = Path(__file__).parent
COLUMNS = {
    "mean_wait": "mean wait",
    "p99_wait": "P99 wait",
    "short_p99_wait": "short P99",
    "long_p99_wait": "long P99",
    "max_wait": "max wait",
    "p99_latency": "P99 latency",
    "kv_overflow_rate": "KV overflow",
}
AGENTS = ["ppo-k", "ppo-k-gamma", "ppo-full", "ppo-robust", "ppo-admit", "ppo-admit-fair"]
ERRORS = [(0, 0), (0.4, 0), (0, 0.4), (0.2, 0.2)]
K_VALUES = [1, 2, 3, 4, 5, 6, 8, 10, 12, 14]
NOTES = {
    "The paper's scenario": "Baselines are tuned on seeds 1000–1099.",
    "Across training seeds": "Means over three runs of each recipe; intervals cover runs and workloads.",
    "Under a hard KV limit": 'The same agents with `kv_overflow="preempt"`; baselines are tuned again.',
    "ppo-robust across loads, errors, bursts and drift": "Errors are short-to-long, then long-to-short.",
    "Held-out Azure windows": (
        "The 2023 conversation trace at λ = 32 with lengths × 0.44, in windows of 1,000. Baselines are tuned "
        "on its first 30%, and all are scored on the 13 windows of the rest. No agent has seen it."
    ),
}


def markdown(rows):
    lines = [
        " | ".join(map(str, row))
        for row in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows))
    ]
    return "\n".join(f"| {line} |" for line in lines)


def summarise(table, policy, against):
    """One policy's metrics, and its paired difference in cost."""
    summary = qba_gym.compare(table[table["policy"].isin([policy, against])], against)
    return summary[summary["policy"] == policy].set_index("metric")


def change(summary):
    cost = summary.loc["cost"]
    if cost["difference"] == 0:
        return ""
    return wording.change(*cost[["change", "change_low", "change_high"]])


def figures(summary):
    def cell(metric):
        value = summary.loc[metric, "mean"]
        return (
            f"{value:.1%}"
            if metric == "kv_overflow_rate"
            else f"{value:.0f}"
            if value >= 100
            else f"{value:#.3g}"
        )

    return {label: cell(metric) for metric, label in {"cost": "cost", **COLUMNS}.items()}


def tuned_baselines(**scenario):
    """By name, and the name of the best of the paper's four rules. Only validation seeds are used."""
    searches = {
        "tuned QBA": qba_gym.tune(QBA, **scenario),
        "tuned AA": qba_gym.tune(AA, **scenario),
        "tuned HRRN": qba_gym.tune(HRRN, **scenario),
    }
    named = {f"{name}: {describe(found.best)}": found.best for name, found in searches.items()}
    plain = qba_gym.evaluate({"FCFS": FCFS(), "PSF": PSF()}, range(1000, 1100), **scenario)
    scores = dict(zip(named, (searches["tuned QBA"].score, searches["tuned AA"].score), strict=False))
    scores |= plain.groupby("policy")["cost"].mean().to_dict()
    return named, min(scores, key=scores.get)


def describe(baseline):
    return ", ".join(f"{key}={value:g}" for key, value in vars(baseline).items())


def comparison(tuning, reporting, extra=None):
    """Every policy against the best tuned paper rule and against tuned HRRN."""
    tuned, best_rule = tuned_baselines(**tuning)
    policies = {
        "FCFS": FCFS(),
        "PSF": PSF(),
        "AA": AA(),
        "QBA": QBA(),
        "HRRN": HRRN(),
        **tuned,
        **(extra or {}),
    }
    policies |= {name: qba_gym.agents.load(name) for name in AGENTS}
    table = qba_gym.sweep(policies, **reporting)
    rows = []
    for name in policies:
        bars = {
            f"cost against {bar.split(':')[0]}": change(summarise(table, name, bar))
            for bar in (best_rule, [*tuned][-1])
        }
        rows.append({"policy": name, **figures(summarise(table, name, name)), **bars})
    return rows, table, tuned


def across_training_seeds(table, tuned):
    qba, aa, hrrn = tuned
    best_k = qba_gym.tune(QBA, {"k": K_VALUES}).best
    best_k_name = f"best fixed k: {best_k.k}"
    bars = dict(zip(AGENTS, [best_k_name, qba, aa, aa, hrrn, "QBA"], strict=True))
    runs = {
        f"{name} runs": [qba_gym.agents.load(run) for run in sorted((HERE / "trained" / name).iterdir())]
        for name in AGENTS
    }
    table = pd.concat([table, qba_gym.sweep({best_k_name: best_k, **runs})])
    rows = []
    for name, bar in bars.items():
        pooled = summarise(table, f"{name} runs", bar)
        costs = table[table["policy"] == f"{name} runs"].groupby("run")["cost"].mean()
        rows.append(
            {
                "recipe": name,
                "its bar": bar,
                "shipped agent against it": change(summarise(table, name, bar)),
                "all runs against it": change(pooled),
                "cost of each run": ", ".join(f"{cost:.2f}" for cost in costs),
                **figures(pooled),
            }
        )
    return rows


def robustness():
    shapes = {"steady": {}, "bursty": {"arrival_cv2": 2.9}, "drifting": {"drift": 0.3}}
    points = [("steady", rate, errors) for rate in (26, 32, 40) for errors in ERRORS]
    points += itertools.product(["bursty", "drifting"], (26, 32, 36), [ERRORS[0], ERRORS[3]])
    rows, against_qba, against_tuned = [], [], []
    for shape, rate, errors in points:
        predictor = dict(zip(("short_to_long", "long_to_short"), errors, strict=True))
        scenario = {"workload": {"rate": rate, **shapes[shape]}, "predictor": predictor}
        rules = [FCFS(), PSF(), qba_gym.tune(AA, **scenario).best, qba_gym.tune(QBA, **scenario).best]
        costs = (
            qba_gym.evaluate(rules, range(1000, 1100), **scenario)
            .groupby("policy", sort=False)["cost"]
            .mean()
        )
        best = rules[costs.argmin()]
        table = qba_gym.sweep(
            {"agent": qba_gym.agents.load("ppo-robust"), "QBA": QBA(), "tuned": best}, **scenario
        )
        default, tuned = (summarise(table, "agent", bar) for bar in ("QBA", "tuned"))
        against_qba.append(default.loc["cost"])
        against_tuned.append(tuned.loc["cost"])
        rows.append(
            {
                "arrivals": f"{shape}, λ = {rate}",
                "errors": "{:g}, {:g}".format(*errors),
                **figures(default),
                "cost against QBA": change(default),
                "tuned rule": f"{type(best).__name__} {describe(best)}",
                "cost against it": change(tuned),
            }
        )
    default, tuned = pd.DataFrame(against_qba), pd.DataFrame(against_tuned)
    verdict = (
        f"Of {len(points)} scenarios, it is significantly worse than default QBA in "
        f"{(default['difference_low'] > 0).sum()} and than the tuned rule in "
        f"{(tuned['difference_low'] > 0).sum()}. Its cost averages "
        f"{default['change'].mean():+.1%} against default QBA and {tuned['change'].mean():+.1%} "
        "against the tuned rule."
    )
    return f"{markdown(rows)}\n\n{verdict}"


def main(trace="azure2023-conv"):
    warnings.filterwarnings("ignore", ".*(repeat the same|clipped|raised to)")
    azure = {"trace": trace, "requests": 1000, "rate": 32, "token_scale": 0.44}
    hard_limit = {"engine": {"kv_overflow": "preempt"}}
    others = {"shortest prompt": ShortestPrompt(), "shortest response (oracle)": OracleSJF()}

    rows, table, tuned = comparison({}, {}, others)
    noisy = qba_gym.evaluate(
        {"shortest predicted, log_error=0.5": ShortestPredicted()}, predictor={"log_error": 0.5}
    )
    [name], table = set(noisy["policy"]), pd.concat([table, noisy])
    bars = {
        column: change(summarise(table, name, bar))
        for column, bar in zip([*rows[0]][-2:], [*tuned][1:], strict=True)
    }
    rows.insert(-len(AGENTS), {"policy": name, **figures(summarise(table, name, name)), **bars})
    held_out = [{"workload": azure | {"split": split}} for split in ((0, 0.3), (0.3, 1))]
    sections = {
        "The paper's scenario": markdown(rows),
        "Across training seeds": markdown(across_training_seeds(table.drop(columns="oracle"), tuned)),
        "Under a hard KV limit": markdown(comparison(hard_limit, hard_limit)[0]),
        "ppo-robust across loads, errors, bursts and drift": robustness(),
        "Held-out Azure windows": markdown(comparison(*held_out)[0]),
    }
    header = (
        "# Results\n\nWritten by `python agents/results.py`; "
        "[the manual](../docs/paper.md#agents-on-the-papers-scenario) discusses them. "
        "Means over seeds 42–141, in seconds, with the default objective. "
        "Brackets hold paired 95% intervals. Short and long are the true classes, and KV overflow is "
        "the share of batches that end at or over capacity.\n"
    )
    (HERE / "results.md").write_text(
        header + "".join(f"\n## {title}\n\n{NOTES[title]}\n\n{text}\n" for title, text in sections.items())
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
