"""What a training run ends by printing: how its agent does on the test seeds, and the line to serve it."""

import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from qba_gym._display import change, number, print_table
from qba_gym.agents import store
from qba_gym.agents.serving import limit_flags, model_word, order_flags
from qba_gym.agents.training.recipe import Recipe
from qba_gym.baselines import QBA
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import label_of
from qba_gym.engine.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.envs.agent import Agent, Policy, routes
from qba_gym.envs.kinds import Serving, kind_of
from qba_gym.experiments.comparison import compare, display_names, is_shown_at_worst, shown_values
from qba_gym.experiments.evaluation import tabulate
from qba_gym.experiments.limits import closest, limits_in_words, meets
from qba_gym.experiments.tuning import default_grid, tune_on
from qba_gym.scenario import Engine
from qba_gym.traffic.source import Source

_AGENT = "agent"
_HEADINGS = {"max_wait": "longest\nwait", "max_ttft": "worst\nTTFT"}
_MOST_SEARCHED = 1000  # episodes, so that a long list of k_values is tried on fewer seeds


def print_report(
    folder: Path, recipe: Recipe, source: Source, reference: Baseline, limits: Mapping[str, float]
) -> None:
    """It plays as many seeds as one validation does, so it takes a small share of the training's time."""
    description, agent = store.description_of(folder), store.load(folder)
    print(f"The agent in {folder} has validation cost {description['validation_cost']:.4g}.")
    if description["steps"] == 0:
        print("No checkpoint did better than the first, so this is the policy that training began with.")
    print(f"See its training: tensorboard --logdir {shlex.quote(str(folder))}\n")
    with warnings.catch_warnings(action="ignore"):  # training has given them
        _print_comparison(agent, recipe, source, reference, limits)
    if not routes(agent):
        is_for_one_server = not (recipe.mix or recipe.variants)
        print(f"\nServe it:\n{_serve_line(folder, source.scenario.engine, is_for_one_server)}")


def _print_comparison(
    agent: Agent, recipe: Recipe, source: Source, reference: Baseline, limits: Mapping[str, float]
) -> None:
    rules, notes = {label_of(reference): reference}, []
    if found := _best_fixed_k(agent, recipe, source, limits):
        best, how_chosen = found
        rules = {name: rule for name, rule in rules.items() if rule != best} | {_with_k(best): best}
        notes.append(f"Of the fixed values of k, {best.k} {how_chosen} on the validation seeds.")
    policies: dict[str, list[Policy]] = {name: [rule] for name, rule in rules.items()}
    seeds = source.one_per_episode(REPORTING_SEEDS)[: recipe.validation_episodes]
    episodes = tabulate(policies | {_AGENT: [agent]}, seeds, source)

    shown = [name for name in dict.fromkeys([recipe.metric, "cost", *limits, "max_wait"]) if name in episodes]
    summary = compare(episodes)
    summary = summary.assign(label=display_names(summary), shown=shown_values(summary))
    rows = []
    for name, own in summary.groupby("policy", sort=False):
        values = own.set_index("metric")["shown"]
        against = _agents_change(episodes, str(name), shown[0]) if name in rules else ""
        rows.append([own["label"].iloc[0], *(number(values[each], each) for each in shown), against])
    header = ["policy", *(_HEADINGS.get(each, each) for each in shown)]
    print_table(
        [*header, f"the agent's {shown[0]}\nagainst it"], rows, " ".join([_about(source, seeds), *notes])
    )


def _with_k(rule: QBA) -> str:
    """Even the default one, which a label leaves out."""
    return f"QBA(k={rule.k})" if rule.gamma == QBA().gamma else repr(rule)


def _best_fixed_k(
    agent: Agent, recipe: Recipe, source: Source, limits: Mapping[str, float]
) -> tuple[QBA, str] | None:
    """With the words for how it was chosen. None unless the agent sets QBA's k."""
    kind = kind_of(agent.env_id, agent.env_options())
    if not (
        isinstance(kind, Serving) and "k" in kind.controls.names and "QBA" in kind.controls.values["rule"]
    ):
        return None
    # The agent's own values may leave out the best fixed one, which would flatter it.
    usual = default_grid(QBA(), source.scenario.predictor)["k"]
    ks, gamma = sorted({*kind.controls.values["k"], *usual}), kind.controls.initial.gamma
    count = min(recipe.validation_episodes, max(_MOST_SEARCHED // len(ks), 1))
    seeds = source.one_per_episode(VALIDATION_SEEDS[:count])
    tuned = tune_on(source, QBA(gamma=gamma), {"k": ks}, recipe.metric, seeds, jobs=1, progress=False)
    rows: list[Any] = tuned.table.to_dict("records")
    row = rows[closest(limits, rows)]
    how = f"had the best {recipe.metric}" + f" with {limits_in_words(limits)}" * bool(limits)
    if not meets(limits, row):
        how = f"came closest to {limits_in_words(limits)}, which none reached"
    return QBA(k=int(row["k"]), gamma=gamma), how


def _agents_change(episodes: pd.DataFrame, against: str, metric: str) -> str:
    summary = compare(episodes, against).set_index(["policy", "metric"])
    own, other = summary.loc[_AGENT].loc[metric], summary.loc[against].loc[metric]
    if is_shown_at_worst(metric):  # the worst of all episodes has no interval
        return f"{own['worst'] / other['worst'] - 1:+.1%}" if other["worst"] else ""
    return change(*own[["change", "change_low", "change_high"]])


def _about(source: Source, seeds: list[int]) -> str:
    where = f"{len(seeds)} test workload{'s' * (len(seeds) > 1)}, from seed {seeds[0]}"
    if (samples := len(source.one_per_sample(seeds))) < len(seeds):
        where += f", which share {samples} window{'s' * (samples > 1)} of the trace"
    if source.windows and not source.scenario.workload.parts:
        where += ", on the trace that the agent learned from, since this run held none of it out"
    brackets = " Brackets hold paired 95% intervals." * (len(seeds) > 1)
    return f"Means over {where}. The longest wait is the worst of all episodes, in seconds.{brackets}"


def _serve_line(folder: Path, engine: Engine, is_for_one_server: bool) -> str:
    """The plug-in reads the agent's classes and other terms from its folder."""
    options = {"policy": str(folder.absolute())} | (
        {"tier_quota": engine.tier_quota} if engine.tier_quota else {}
    )
    limits = limit_flags(engine) if is_for_one_server and engine.server == "vllm" else []
    return shlex.join(
        ["vllm", "serve", model_word(engine) if limits else "MODEL", *limits, *order_flags(engine, options)]
    )
