"""Write agents/results.md: the agents that trained on paper-hard, against the rules.

Usage: python agents/results.py RUNS, where RUNS holds a folder <recipe>/seed-<n> for each run.
"""

import sys
import warnings

import pandas as pd
from common import HERE, cost_change, markdown, runs, summaries

import qba_gym
from qba_gym._display import figure
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA
from qba_gym.baselines.names import label_of

SCENARIO = "paper-hard"
RULES = {"FCFS": FCFS(), "PSF": PSF(), "AA": AA(), "QBA": QBA(), "HRRN": HRRN()}
# Each agent, and the tuned rule that makes the same kind of choice.
AGENTS = {
    "ppo-k": "tuned QBA",
    "ppo-k-gamma": "tuned QBA",
    "ppo-full": "tuned QBA",
    "ppo-admit": "tuned HRRN",
    "ppo-admit-fair": "tuned HRRN",
}
COLUMNS = {
    "cost": "cost",
    "mean_wait": "mean wait",
    "short_p99_wait": "mean short P99",
    "long_p99_wait": "mean long P99",
    "max_wait": "longest wait",
    "preemptions": "preemptions",
}
PAGE = """\
# The agents of paper-hard

`python agents/results.py RUNS` writes this page, and
[the manual](../docs/paper.md#agents-on-the-papers-scenario) discusses it. Figures are means over seeds
42–141, but the longest wait is the worst of all episodes. Times are in seconds, and brackets hold paired
95% intervals. The P99s are of the waits of the true classes.

## Rules and shipped agents

Each agent's row is one training run, the best of its recipe's on seeds 1000–1099. The rules were tuned on
those seeds too:

{tuned}
{shipped}
## Training runs

Where a recipe has several runs, the interval covers the spread between them. With one run it covers only
the workloads.

{trained}
## On real traffic

The same agents on `chat-v2`, whose server, traffic and classes by size none of them trained on.

{elsewhere}"""


def comparison(table):
    against = {rule: summaries(table, rule) for rule in ("QBA", "HRRN")}
    return markdown(
        [
            {
                "policy": name,
                **{title: figure(summary["shown"][metric]) for metric, title in COLUMNS.items()},
                **{f"cost against {rule}": cost_change(each[name]) for rule, each in against.items()},
            }
            for name, summary in against["QBA"].items()
        ]
    )


def training_runs(trained, rules):
    table = qba_gym.evaluate(trained, scenario=SCENARIO)
    costs = {
        name: own.groupby(own.get("run", own["policy"]).fillna(0))["cost"].mean()
        for name, own in table.groupby("policy")
    }
    against = {rule: summaries(pd.concat([rules, table]), rule) for rule in set(AGENTS.values())}
    rows = [
        {
            "recipe": name,
            "against": rule,
            "runs": str(len(trained[name])),
            "cost of each": ", ".join(map(figure, costs[name])),
            "change in cost": cost_change(against[rule][name]),
        }
        for name, rule in AGENTS.items()
    ]
    return markdown(rows, labels=2)


def main(folder):
    warnings.filterwarnings("ignore", ".*repeat the same")
    trained = {name: runs(folder, name) for name in AGENTS}
    shipped = {name: qba_gym.agents.load(name) for name in AGENTS}
    tuned = {f"tuned {rule.__name__}": qba_gym.tune(rule, scenario=SCENARIO).best for rule in (QBA, AA, HRRN)}
    tuned["bar"] = qba_gym.bar(SCENARIO)
    rules = qba_gym.evaluate(RULES | tuned, scenario=SCENARIO)
    page = PAGE.format(
        tuned="".join(f"- {name}: `{label_of(rule)}`\n" for name, rule in tuned.items()),
        shipped=comparison(pd.concat([rules, qba_gym.evaluate(shipped, scenario=SCENARIO)])),
        trained=training_runs(trained, rules),
        elsewhere=comparison(qba_gym.evaluate(RULES | shipped, scenario="chat-v2")),
    )
    (HERE / "results.md").write_text(page)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
