"""The forecast observation, the rollouts that teach, and the recipe that learns from them."""

import json

import gymnasium as gym
import numpy as np
import pytest
from scenarios import ONE_AT_A_TIME, play, random_vllm_scenario, trace_of, with_priorities

import qba_gym
from qba_gym.agents.training.imitation import PickTeacher
from qba_gym.agents.training.learner import Learner
from qba_gym.agents.training.recipe import Rollouts
from qba_gym.agents.training.variants import Resampled
from qba_gym.baselines import HRRN, Deadline, LeastWork, ShortestPredicted
from qba_gym.engine.requests import TRAINING_SEEDS
from qba_gym.envs.shell import open_episodes
from qba_gym.scenario import resolve
from qba_gym.traffic.source import Source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADMISSION = "QBAAdmission-v0"
FORECAST = {"observation": "forecast", "candidates": "wide"}
LINEAR = {"measure": "ttft", "short_tail_weight": 0, "long_tail_weight": 0}


def test_the_forecast_is_the_expected_kv_of_the_responses_that_end():
    """A request of 100 tokens, predicted to answer with 20, has 9 of them when two more arrive."""
    trace = trace_of((0, 100, 50), (0.85, 100, 5), (0.85, 400, 5))["trace"].assign(predicted_tokens=20.0)
    engine = ONE_AT_A_TIME | {"max_running": 2, "kv_capacity": 16 * 21}
    trace.loc[2, "prompt_tokens"] = 250
    env = gym.make(ADMISSION, **FORECAST, scenario="paper", workload={"trace": trace}, engine=engine)
    env.reset()
    seen = dict(zip(env.observation_names, env.step(0)[0], strict=True))

    typical, power = (100 * 100 * 250) ** (1 / 3), np.log(3) / 0.37
    for tokens in (8, 20, 120):
        ends = 1 - (1 + (9 / 20) ** power) / (1 + ((9 + tokens) / 20) ** power)
        assert seen[f"freed_within_{tokens}"] == pytest.approx(np.log(109 * ends / typical + 0.05), abs=1e-5)
    room = 320 - 112 - 1
    assert seen["slot0_room_after"] == pytest.approx(np.arcsinh(3 * (room - 100) / typical) / 2)
    assert (seen["slot0_fills"], seen["slot1_fills"]) == pytest.approx((300 / room, 0))
    assert seen["slot1_room_after"] < 0 < seen["slot1_room_soon"]


def test_the_forecast_does_not_know_a_response_before_it_ends():
    def observations(trace, scenario, until):
        env = gym.make(
            ADMISSION, **FORECAST, **scenario | {"workload": scenario["workload"] | {"trace": trace}}
        )
        seen = [env.reset(options={"workload_seed": 1})[0]]
        while env.view.time < until and len(env.view.waiting):
            seen.append(env.step(0)[0])
        return seen[:-1]

    compared = 0
    for seed in range(25):
        scenario = random_vllm_scenario(seed) | {"predictor": {"learned": True}}
        scenario["engine"] |= {
            "async_scheduling": False,
            "kv_capacity": scenario["engine"]["kv_capacity"] + 64,
        }
        scenario["workload"]["timeout"], trace = None, scenario["workload"]["trace"]
        env = gym.make(ADMISSION, **FORECAST, **scenario)
        finish = play(env, lambda _: 0, 1)[2]["finish"].to_numpy()
        until = np.median(finish)
        longer = trace.assign(response_tokens=trace["response_tokens"] + 5 * (finish > until))
        before, after = (observations(each, scenario, until) for each in (trace, longer))
        np.testing.assert_array_equal(before, after)
        compared += len(before)
    assert compared > 200


def test_a_choices_costs_do_not_depend_on_the_episode_that_was_costed_before():
    episodes = open_episodes(ADMISSION, 2, FORECAST | {"workload": {"requests": 600, "rate": 60}})
    teacher, observations = PickTeacher(episodes, HRRN(), Rollouts()), episodes.empty_observations()
    for row in range(2):
        episodes.seed(row, row)
        teacher.begin(row, episodes.reset(row, observations[row]))
    for _ in range(100):
        episodes.step(np.zeros(2, int))
    costs = [teacher.costs(row, np.array([0]), seed=7).item() for row in (0, 0, 1, 1, 0)]
    assert costs[0] == costs[1] == costs[4] != costs[2] == costs[3]


def taught(env, rule, futures=1):
    teacher = PickTeacher(env._episodes, rule, Rollouts(futures=futures))
    teacher.begin(0, env._episodes.source.draw(42))
    return teacher


@pytest.mark.release
def test_a_rollout_costs_each_pick_with_the_rule_after_it():
    """With one slot, the second and third wait for whoever goes first."""
    workload = trace_of((0, 30, 10), (0, 20, 10), (0, 10, 10))
    env = gym.make(
        ADMISSION,
        **FORECAST,
        scenario="paper",
        workload=workload,
        engine=ONE_AT_A_TIME,
        objective={"measure": "ttft"},
    )
    env.reset(options={"workload_seed": 42})
    ttfts = np.array([0.1, 1.1, 2.1])
    assert taught(env, HRRN()).costs(0, np.arange(3), 0) == pytest.approx([(ttfts + ttfts**2 / 2).sum()] * 3)


@pytest.mark.release
def test_a_rollout_counts_the_waits_that_pass_their_limit():
    """Whoever goes first, they start at 0, 1 and 2 s."""
    workload = trace_of((0, 30, 10), (0, 20, 10), (0, 10, 10))
    objective = {"measure": "slo", "slo": {"wait": 1.05}}
    env = gym.make(
        ADMISSION, **FORECAST, scenario="paper", workload=workload, engine=ONE_AT_A_TIME, objective=objective
    )
    env.reset(options={"workload_seed": 42})
    assert taught(env, HRRN()).costs(0, np.arange(3), 0).tolist() == [1, 1, 1]


@pytest.mark.release
def test_rollouts_average_over_the_responses_of_like_requests():
    """Prompts of about 100 tokens have responses of 10 or 30, and those of about 1,000 always have 2."""
    rows = [(0, 100, 10), (0, 1000, 2)] + [(900, 90 + at % 20, 10 + at % 2 * 20) for at in range(40)]
    rows += [(900, 990 + at, 2) for at in range(30)]
    trace = trace_of(*rows)["trace"].assign(true_long=False)
    env = gym.make(
        ADMISSION,
        **FORECAST,
        scenario="paper",
        workload={"trace": trace},
        engine=ONE_AT_A_TIME,
        objective=LINEAR,
    )
    env.reset(options={"workload_seed": 42})
    teacher = taught(env, LeastWork(), futures=400)
    teacher._arrays = teacher._arrays._replace(arrivals=-6)  # so that no more arrive
    assert teacher.costs(0, np.arange(2), 0) == pytest.approx([0.2 + 2, 0.2 + 0.2], abs=0.25)


@pytest.mark.release
def test_rollouts_leave_the_episode_alone_and_always_end():
    for seed in range(20):
        scenario = (
            with_priorities(random_vllm_scenario(seed), seed) if seed % 2 else random_vllm_scenario(seed)
        )
        scenario["workload"]["concurrency"] = 6 if seed % 5 == 0 else None
        scenario["objective"] = {
            "measure": ["wait", "ttft", "latency", "slo"][seed % 4],
            "slo": {"ttft": 0.3},
        }
        env = gym.make(ADMISSION, **FORECAST, step_on="choice", **scenario)
        teacher = taught(env, LeastWork(fit_weight=2, fill_weight=1), futures=2)

        def act(_, env=env, teacher=teacher, seed=seed):
            assert (teacher.costs(0, np.flatnonzero(env.action_masks())[:3], seed) >= 0).all()
            return 0

        assert play(env, act)[1] == play(env, lambda _: 0)[1]


def test_resampled_windows_keep_to_the_training_part_and_to_the_load():
    rng = np.random.default_rng(0)
    trace = trace_of(*((at, 10 * rng.integers(1, 50) + (at >= 600), 20) for at in range(1000)))["trace"]
    workload = {"trace": trace, "parts": (0.6, 0.2, 0.2), "requests": 200, "load": 0.9}
    plain = Source(resolve(workload=workload, engine={"server": "vllm"}))
    source, seeds = Resampled(plain), TRAINING_SEEDS[:20]
    draws = [source.draw(seed) for seed in seeds]
    assert not any((each.prompt_tokens % 10).any() for each in draws)
    means = [[each.draw(seed).prompt_tokens.mean() for seed in seeds] for each in (source, plain)]
    assert np.std(means[0]) > 3 * np.std(means[1])
    assert [200 / each.arrival[-1] for each in draws] == pytest.approx(
        [0.9 * source.saturation(seed) for seed in seeds]
    )
    np.testing.assert_array_equal(source.draw(1000).prompt_tokens, plain.draw(1000).prompt_tokens)


RECIPE = """
env_id = "QBAAdmission-v0"
steps = {steps}
reference = "hrrn:exponent=0"
validations = 2
validation_episodes = 6
workload = {{ requests = 300, rate = 42 }}
{more}
[env]
observation = "forecast"
candidates = "wide"
[{learner}]
envs = 8
actor_layers = [8]
"""


@pytest.mark.release
def test_imitation_beats_its_rule_resumes_and_hands_over_to_ppo(tmp_path, monkeypatch):
    """Its rule is FCFS in all but name."""
    recipe, out = tmp_path / "recipe.toml", tmp_path / "run"
    recipe.write_text(
        RECIPE.format(steps=2000, learner="rollouts", more="start_from_reference = true")
        + "futures = 1\nlearning_rate = 0.01"
    )
    keep_up = Learner.keep_up

    def interrupted(self, losses):
        keep_up(self, losses)
        if self.progress.steps:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "keep_up", interrupted) or qba_gym.agents.train(recipe, out=out)
    agent = qba_gym.agents.train(out=out, resume=True)
    scenario = {"workload": {"requests": 300, "rate": 42}, "seeds": range(20)}
    costs = qba_gym.evaluate({"agent": agent, "rule": HRRN(0)}, **scenario).groupby("policy")["cost"].mean()
    assert costs["agent"] < 0.8 * costs["rule"]
    assert json.loads((out / "run.json").read_text())["format_version"] == 4
    assert list((out / "tensorboard/agent").iterdir())

    recipe.write_text(
        RECIPE.format(steps=1, learner="ppo", more='start_from = "run"')
        + "rollout_steps = 8\nbatch_size = 64"
    )
    qba_gym.agents.train(recipe, out=tmp_path / "ppo")
    before, after = (
        json.loads((each / "agent.json").read_text())["validation_cost"] for each in (out, tmp_path / "ppo")
    )
    assert after <= before


@pytest.mark.release
def test_imitation_learns_to_route(tmp_path):
    """It has fewer replicas than the candidates that are costed by default."""
    recipe, scenario = (
        tmp_path / "recipe.toml",
        {"workload": {"requests": 300, "rate": 95}, "fleet": {"replicas": 3}},
    )
    recipe.write_text(
        'env_id = "QBARouting-v0"\nsteps = 2000\nvalidations = 2\nvalidation_episodes = 4\nrollouts.envs = 8'
    )
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", **scenario)
    table = qba_gym.evaluate({"agent": agent, "rule": qba_gym.routers.RoundRobin()}, range(8), **scenario)
    costs = table.groupby("policy")["cost"].mean()
    assert costs["agent"] < 0.8 * costs["rule"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[rollouts]", "needs QBAAdmission-v0 or QBARouting-v0"),
        ('env_id = "QBAAdmission-v0"\n[rollouts]\n[ppo]\nepochs = 9', "two ways to learn"),
        ('env.observation = "forecast"', "needs QBAAdmission-v0"),
        (
            'env_id = "QBAAdmission-v0"\nworkload.requests = 9\nrollouts.envs = 1',
            "never had a choice",
        ),
    ],
)
@pytest.mark.release
def test_a_recipe_that_cannot_learn_is_refused(tmp_path, monkeypatch, text, words):
    monkeypatch.setattr("qba_gym.agents.training.imitation._IDLE_STEPS", 50)
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(ValueError, match=words):
        qba_gym.agents.train(tmp_path / "recipe.toml", out=tmp_path / "run")


@pytest.mark.parametrize(
    "rule", [LeastWork(fit_weight=3, fill_weight=1), Deadline(urgency=2), ShortestPredicted()], ids=repr
)
def test_a_bound_rule_plays_its_own_run_while_every_request_is_a_candidate(rule):
    for seed in range(15):
        scenario = random_vllm_scenario(seed, most_requests=8) | {"predictor": {"log_error": 0.5}}
        scenario["objective"] = {"slo": {"ttft": 0.3}}
        env = gym.make(ADMISSION, observation="scale_free", candidates="wide", **scenario)
        policy = rule.bind(env)
        assert (
            play(env, lambda seen, policy=policy: policy.predict(seen)[0])[1]
            == qba_gym.simulate(rule, **scenario).metrics
        )
