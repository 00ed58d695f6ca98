"""QBARouting-v0, the routers that bind to it, and the agents that it trains."""

import copy
import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scenarios import ONE_AT_A_TIME, play, random_fleet, trace_of
from stable_baselines3 import PPO
from stable_baselines3.common import env_checker

import qba_gym
from qba_gym.baselines import HRRN, QBA
from qba_gym.baselines.running import pair_of
from qba_gym.routers import CacheAware, LeastDelay, LMetric, RoundRobin, Score
from qba_gym.scenario import resolve
from qba_gym.scheduling.routing_rules import CONTEXT, FEATURES
from qba_gym.vllm.plan import plan_from

ROUTING = "QBARouting-v0"
SMALL = {"workload": {"requests": 60, "rate": 110}, "fleet": {"replicas": 3}}
SLOW = {
    "engine": ONE_AT_A_TIME,
    "objective": {"measure": "ttft", "short_tail_weight": 0, "long_tail_weight": 0},
}


def test_it_passes_both_checkers():
    env = gym.make(ROUTING, workload={"requests": 50})
    assert env.action_space.n == 4
    check_env(env)
    env_checker.check_env(env, skip_render_check=False)
    bound = gym.make(ROUTING, reference=LMetric(), fleet={"replicas": 2, "scheduler": HRRN()})
    assert json.loads(bound.spec.to_json())["kwargs"]["fleet"]["scheduler"] == "hrrn"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_bound_router_plays_its_own_run_and_the_return_is_its_cost():
    for seed in range(60):
        scenario = random_fleet(seed)
        scenario["workload"]["warmup"] = 0
        router = pair_of(None, resolve(**scenario))[0]
        env = gym.make(ROUTING, reference=None, **scenario)
        policy, run = router.bind(env), qba_gym.simulate(router, **scenario)

        def act(observation, env=env, policy=policy):
            assert observation in env.observation_space
            return policy.predict(observation)[0]

        total, metrics, finished = play(env, act)
        assert metrics == run.metrics
        assert finished["replica"].tolist() == run.requests["replica"].tolist()
        assert -total == pytest.approx(metrics["cost"] * len(finished))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fork_costs_what_the_rest_of_the_episode_does():
    for seed in range(100):
        scenario, rng = random_fleet(seed), np.random.default_rng(seed)
        scenario["engine"].pop("max_model_len", None)  # a rejection's cost depends on all the others
        env = gym.make(ROUTING, reference=None, **scenario)
        episodes, router = env._episodes, pair_of(None, env.scenario)[0]
        env.reset(options={"workload_seed": seed})
        for _ in range(rng.integers(episodes.source.episode_length)):
            env.step(rng.integers(env.action_space.n))
        own, fork = (episodes.fleets_under(router, 1) for _ in range(2))
        own.follow(episodes.simulator, 0)
        fork.fork(own, 0, 0, 1000)
        before = own.progress["cost"][0]
        own.run(0)
        fork.run(0)
        assert fork.progress["cost"][0] == pytest.approx(own.progress["cost"][0] - before, abs=1e-9), seed


def test_the_reward_is_what_a_choice_saves_against_the_reference():
    """Round robin would put the third request behind the first, for 2 s, where the other replica is free."""
    workload = trace_of((0, 10, 30), (0, 10, 5), (1, 10, 10))
    env = gym.make(ROUTING, reference="round-robin", workload=workload, fleet={"replicas": 2}, **SLOW)
    env.reset()
    usual = (2.1 + 0.1) / 2 / 2  # over both forks, and the two requests that have yet to leave
    assert [env.step(action)[1] for action in (0, 1, 1)] == pytest.approx(
        [0, 0, 2 * np.tanh(0.05 * 2 / usual)]
    )
    env.reset()
    assert env.step(0)[1] == 0 > env.step(0)[1]


def test_the_observation_is_the_same_on_a_faster_server_and_in_a_fleet_of_copies():
    def observe(speed, copies):
        rows = [(0, tokens, 50) for _ in range(copies) for tokens in (100, 400)]
        engine = ONE_AT_A_TIME | {"base_time": 0.1 / speed, "time_per_kv_token": 1e-4 / speed}
        workload = trace_of(*rows, (0.02 / speed, 200, 5))
        env = gym.make(ROUTING, workload=workload, engine=engine, fleet={"replicas": 2 * copies})
        env.reset()
        return dict(
            zip(env.observation_names, [env.step(at)[0] for at in range(2 * copies)][-1], strict=True)
        )

    small, large = observe(1, 1), observe(2, 3)
    assert small == pytest.approx({name: large[name] for name in small}, abs=0.02)
    assert small["replica1_prefill"] == pytest.approx(0.75 * np.log(3.1 / 1.6))
    assert small["replica0_prefill"] == pytest.approx(-small["replica1_prefill"])


def test_the_view_and_the_frames_show_the_fleet():
    workload = trace_of((0, 10, 30), (0, 20, 5), (1, 30, 10))
    env = gym.make(ROUTING, workload=workload, fleet={"replicas": 2}, render_mode="ansi", **SLOW)
    env.reset()
    assert [env.step(action)[4]["elapsed"] for action in (0, 1)] == [0, 1]
    view = env.view
    assert (view.time, view.request.id, view.request.prompt_tokens) == (1, 2, 30)
    assert (view.replicas.in_flight.tolist(), view.replicas.held_tokens.tolist()) == ([1, 0], [10, 0])
    assert view.finished[["id", "replica", "response_tokens"]].tolist() == [(1, 1, 5)]
    assert "request 2, of 30 tokens\nreplica 0   [#...." in env.render()
    assert env.step(1)[2:] == (
        True,
        False,
        {
            "replica": 1,
            "elapsed": pytest.approx(2),
            "cost": pytest.approx(0.1),
            "metrics": env._episodes.simulator.metrics(0),
        },
    )
    assert env.view.request is None
    large = gym.make(ROUTING, workload=workload, fleet={"replicas": 256}, render_mode="rgb_array", **SLOW)
    large.reset()
    assert large.render().shape == (576, 720, 3)


@pytest.mark.parametrize("reference", [None, "cache-aware"])
def test_both_vector_envs_step_as_single_envs_do(reference):
    native = gym.make_vec(ROUTING, 3, autoreset_mode="SameStep", reference=reference, **SMALL)
    sb3 = qba_gym.agents.make_vec_env(ROUTING, 3, seed=5, reference=reference, **SMALL)
    modes = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": "SameStep"}}
    singles = gym.make_vec(ROUTING, 3, reference=reference, **modes, **SMALL)
    observations, policy = native.reset(seed=5)[0], CacheAware().bind(native)
    np.testing.assert_array_equal(observations, singles.reset(seed=5)[0])
    np.testing.assert_array_equal(observations, sb3.reset())
    left = 0
    for step in range(130):
        actions = (policy.predict(observations)[0] + (step % 3 == 0)) % 3
        ours, theirs, stable = native.step(actions), singles.step(actions), sb3.step(actions)
        for part in range(3):
            np.testing.assert_array_equal(ours[part], theirs[part])
            np.testing.assert_array_equal(ours[part], stable[part])
        observations, events = ours[0], native.events
        assert events.started[["env", "id", "replica"]].tolist() == [
            (row, step % 60, actions[row]) for row in range(3)
        ]
        left += len(events.finished) * (step < 120)
    assert left == 2 * 3 * 60
    with pytest.raises(ValueError, match="replica from 0 to 2"):
        native.step([0, 3, 0])


def test_a_copy_in_mid_episode_carries_on_alike():
    env = gym.make(ROUTING, **SMALL)
    env.reset(seed=0)
    for step in range(20):
        env.step(step % 2)
    copies = [env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    results = [[each.step(step % 3)[1:] for step in range(40)] for each in copies]
    assert results[0] == results[1] == results[2]
    assert "metrics" in results[0][-1][-1]


def test_a_score_binds_and_a_bound_router_is_an_agent():
    score = Score(
        lambda replicas, request: (
            -(replicas.prefill_tokens + request.prompt_tokens) * (replicas.in_flight + 1)
        )
    )
    env = gym.make(ROUTING, **SMALL)
    runs = [score, qba_gym.Agent(score.bind(env)), qba_gym.Agent(LMetric().bind(env)), LMetric()]
    table = qba_gym.evaluate(dict(zip("abcd", runs, strict=True)), [1, 2], **SMALL)
    assert table.groupby("seed")["cost"].nunique().tolist() == [1, 1]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: gym.make("QBAServing-v0", **SMALL), "QBAServing-v0 schedules one server"),
        (lambda: gym.make(ROUTING, reference="qba"), "must be a router"),
        (lambda: gym.make(ROUTING, reference=Score(max)), "not a Score"),
        (lambda: gym.make("QBATuneK-v0", reference="lmetric"), "must be a scheduler"),
        (lambda: gym.make(ROUTING, observation="bounded"), "unknown observation"),
        (lambda: QBA().bind(gym.make(ROUTING)), "set fleet.scheduler"),
        (lambda: RoundRobin().bind(gym.make("QBAServing-v0")), "bind it to QBARouting-v0"),
        (lambda: gym.make_vec(ROUTING, 5000), "5,000 envs of 4 replicas need room for 20,000 replicas"),
        (lambda: plan_from({"qba_gym": {"policy": "lmetric"}}), "lmetric is a router"),
    ],
)
def test_a_router_and_a_scheduler_are_not_mistaken_for_each_other(attempt, words):
    with pytest.raises(ValueError, match=words):
        attempt()


def test_one_replica_brings_a_warning():
    with pytest.warns(UserWarning, match="nothing to choose with one replica"):
        gym.make(ROUTING, scenario="paper")


def assert_scores_one_by_one(agent, replicas):
    rng = np.random.default_rng(0)
    for _ in range(20):
        context, slots = rng.normal(size=len(CONTEXT)), rng.normal(size=(replicas, len(FEATURES)))
        slots[:, 0], order = 1, rng.permutation(replicas)
        first, second = (agent.predict(np.append(context, each))[0] for each in (slots, slots[order]))
        assert order[second] == first
    run = qba_gym.simulate(agent, workload=SMALL["workload"], fleet={"replicas": replicas})
    assert run.requests["replica"].max() < replicas


@pytest.mark.filterwarnings("ignore:a router has no effect with one replica")
def test_a_stock_model_is_saved_with_its_own_actions_and_runs_on_any_fleet(tmp_path):
    model = PPO("MlpPolicy", gym.make(ROUTING, **SMALL), n_steps=64, seed=0).learn(64)
    agent = qba_gym.agents.save(model, tmp_path / "stock")
    assert qba_gym.simulate(agent, **SMALL).metrics == qba_gym.simulate(model, **SMALL).metrics
    for replicas in (1, 2, 9):
        assert_scores_one_by_one(agent, replicas)
    with pytest.raises(ValueError, match=r"export it with agents\.save"):
        qba_gym.simulate(model, fleet={"replicas": 2})


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:a router has no effect with one replica")
def test_our_trainer_learns_a_scorer_for_any_fleet(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        'env_id = "QBARouting-v0"\nreference = "least-loaded"\nsteps = 3000\nvalidations = 2\n'
        "validation_episodes = 4\n[ppo]\nenvs = 8\nbatch_size = 128\nactor_layers = [8]\ndiscount = 0"
    )
    agent = qba_gym.agents.train(recipe, out=tmp_path / "run", **SMALL)
    assert json.loads((tmp_path / "run/agent.json").read_text())["format_version"] == 4
    for replicas in (1, 3, 9):
        assert_scores_one_by_one(agent, replicas)
    large = {"engine": {"server": "vllm", "kv_capacity": 2_000_000}, "fleet": {"replicas": 256}}
    assert len(qba_gym.evaluate(agent, range(4), workload={"requests": 3}, **large)) == 4
    with pytest.raises(ValueError, match="nothing to learn with one replica"):
        qba_gym.agents.train("router", out=tmp_path / "lone")


@pytest.mark.release
def test_the_bar_of_a_fleet_is_a_router(tmp_path):
    resolve(workload={"requests": 30, "rate": 200}, fleet={"replicas": 2}).save(tmp_path / "task.toml")
    with pytest.warns(UserWarning, match="seeds outside"):
        table = qba_gym.score(
            {"mine": LeastDelay()}, [tmp_path / "task.toml"], seeds=range(1000, 1100), progress=False
        )
    assert table.set_index("policy")["cost"].idxmin() == "bar"
    assert table.set_index("policy")["change"]["FCFS"] > 0
