"""The engine against the oracle, and every driver against the others, on random scenarios."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle
from scenarios import play, scenarios

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, Priority, ShortestPredicted, ShortestPrompt
from qba_gym.engine.requests import quantiles
from qba_gym.scenario import Engine

RULES = ("FCFS", "PSF", "AA", "QBA")
GRIDS = {"k_values": (1, 2, 5), "gamma_values": (0.0, 0.3, 0.8, 1.0)}
TIMES = ["start", "first_token", "finish"]

ks, gammas = st.sampled_from(GRIDS["k_values"]), st.sampled_from(GRIDS["gamma_values"])
paper_rules = st.one_of(st.just(FCFS()), st.just(PSF()), st.builds(AA, gammas), st.builds(QBA, ks, gammas))


def oracle_for(scenario):
    return Oracle(scenario["workload"]["trace"], Engine(**scenario["engine"]), **scenario["objective"])


def oracle_after(rule, scenario):
    settings = {name: getattr(rule, name) for name in ("k", "gamma") if hasattr(rule, name)}
    return oracle_for(scenario).run(type(rule).__name__, **settings)


def assert_matches(oracle, requests, metrics):
    assert requests[TIMES].to_numpy().tolist() == [
        [r.start, r.first_token, r.finish] for r in oracle.requests
    ]
    for count in ("batches", "kv_peak", "promotions", "preemptions"):
        assert metrics[count] == getattr(oracle, count), count
    assert metrics["kv_overflow_rate"] == oracle.overflows / oracle.batches
    assert metrics["utilization"] == oracle.charged / (oracle.batches * oracle.engine.token_budget)
    stalls = [(r.start - r.arrival + r.time_evicted, 1.0 if r.true_long else 0.5) for r in oracle.requests]
    assert metrics["cost"] == pytest.approx(
        np.mean([wait + alpha * wait**oracle.tail_power for wait, alpha in stalls])
    )


@settings(max_examples=400)
@given(scenarios(), paper_rules)
def test_simulate_follows_the_oracle(scenario, policy):
    run = qba_gym.simulate(policy, **scenario)
    assert_matches(oracle_after(policy, scenario), run.requests, run.metrics)


@settings(max_examples=12)
@given(scenarios(most_requests=1500), st.sampled_from([AA(0.3), QBA(2, 0.8)]))
def test_the_quantile_stays_right_as_its_tree_grows(scenario, policy):
    run = qba_gym.simulate(policy, **scenario)
    assert_matches(oracle_after(policy, scenario), run.requests, run.metrics)


@pytest.mark.filterwarnings("ignore:QBAServing-v0. hold has no effect")
@settings(max_examples=150)
@given(scenarios(), st.sampled_from(["batch", "choice"]), st.integers(1, 5), st.integers(0, 99))
def test_random_actions_follow_the_oracle_and_the_return_is_minus_the_cost(scenario, step_on, hold, seed):
    env, oracle = (
        gym.make("QBAServing-v0", step_on=step_on, hold=hold, **GRIDS, **scenario),
        oracle_for(scenario),
    )
    env.action_space.seed(seed)
    held = []

    def catch_up():
        batches = 0
        while held and not oracle.done and oracle.clock < env.view.time:
            oracle.batch(*held[-1])
            batches += 1
        assert oracle.clock == env.view.time
        assert step_on == "choice" or batches == len(held[-1:])

    def act(observation):
        assert observation in env.observation_space
        catch_up()
        rule, k, gamma = action = env.action_space.sample()
        held.append((RULES[rule], GRIDS["k_values"][k], GRIDS["gamma_values"][gamma]))
        return action

    total, metrics, requests = play(env, act)
    catch_up()
    assert_matches(oracle, requests, metrics)
    assert total == pytest.approx(-metrics["cost"] * len(requests), rel=1e-9, abs=1e-12)


@settings(max_examples=60)
@given(scenarios(), paper_rules, st.sampled_from(["batch", "choice"]))
def test_a_bound_baseline_is_the_baseline(scenario, policy, step_on):
    keywords = {"step_on": step_on, **GRIDS}
    agent = qba_gym.Agent(policy.bind(gym.make("QBAServing-v0", **keywords)), env_kwargs=keywords)
    played, direct = qba_gym.simulate(agent, **scenario), qba_gym.simulate(policy, **scenario)
    assert played.metrics == direct.metrics
    assert played.requests.equals(direct.requests)


@settings(max_examples=30)
@given(
    scenarios(most_requests=15),
    st.sampled_from(
        [("QBAServing-v0", {}), ("QBAServing-v0", {"step_on": "choice"}), ("QBAAdmission-v0", {})]
    ),
)
def test_single_and_both_vector_envs_agree_across_resets(scenario, kind):
    env_id, keywords = kind[0], kind[1] | scenario | {"predictor": {"short_to_long": 0.3}}
    singles = gym.vector.SyncVectorEnv([lambda: gym.make(env_id, **keywords)] * 3, autoreset_mode="SameStep")
    native = gym.make_vec(env_id, 3, autoreset_mode="SameStep", **keywords)
    sb3 = qba_gym.agents.make_vec_env(env_id, 3, seed=5, **keywords)
    late_singles, late_native = (gym.make_vec(env_id, 3, mode, **keywords) for mode in ("sync", None))
    first = sb3.reset()
    for envs in (singles, native, late_singles, late_native):
        np.testing.assert_array_equal(envs.reset(seed=5)[0], first)
    native.action_space.seed(0)
    for _ in range(150):
        actions = native.action_space.sample()
        expected = singles.step(actions)
        np.testing.assert_equal(native.step(actions)[:4], expected[:4])
        np.testing.assert_equal(late_native.step(actions)[:4], late_singles.step(actions)[:4])
        *stepped, infos = sb3.step(actions)
        np.testing.assert_equal(stepped, list(expected[:3]))
        for slot in np.flatnonzero(expected[2]):
            np.testing.assert_array_equal(infos[slot]["terminal_observation"], expected[4]["final_obs"][slot])
            assert infos[slot]["metrics"]["cost"] == expected[4]["final_info"]["metrics"]["cost"][slot]


def hrrn_case(exponent, weight):
    def score(request, now):
        size = (np.array([request.prompt]) ** exponent).item() / (weight if request.predicted_long else 1)
        return (now - request.arrival) / size

    return HRRN(exponent, weight), score


ranked_rules = st.one_of(
    st.builds(hrrn_case, st.sampled_from([0.0, 0.5, 1.0, 2.0]), st.sampled_from([0.5, 1.0, 3.0])),
    st.just((ShortestPrompt(), lambda request, now: -request.prompt)),
    st.just((ShortestPredicted(), lambda request, now: -request.predicted_tokens)),
    st.just((OracleSJF(), lambda request, now: -request.response)),
    st.just((Priority(lambda waiting, now: waiting.arrival), lambda request, now: request.arrival)),
)


@settings(max_examples=400)
@given(scenarios(), ranked_rules)
def test_ranked_rules_follow_the_oracle(scenario, case):
    run = qba_gym.simulate(case[0], **scenario)
    assert_matches(oracle_for(scenario).run(case[1]), run.requests, run.metrics)


@settings(max_examples=120)
@given(scenarios(), paper_rules, st.sampled_from(["bounded", "scale_free"]))
def test_the_papers_rules_are_the_same_in_the_admission_env(scenario, policy, observation):
    env = gym.make("QBAAdmission-v0", observation=observation, **scenario)
    bound, expected = policy.bind(env), qba_gym.simulate(policy, **scenario)
    for _ in range(2):
        total, metrics, requests = play(env, lambda observation: bound.predict(observation)[0])
        assert requests[TIMES].equals(expected.requests[TIMES])
        assert total == pytest.approx(-metrics["cost"] * len(requests), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("observation", ["bounded", "scale_free"])
@pytest.mark.parametrize("policy", [HRRN(), HRRN(1.25, 0.7), ShortestPrompt(), QBA(2)], ids=repr)
def test_a_rule_bound_to_the_admission_env_plays_as_an_agent(policy, observation):
    agent = qba_gym.Agent(policy.bind(gym.make("QBAAdmission-v0", observation=observation)))
    played, direct = (qba_gym.simulate(each, workload={"requests": 400}).requests for each in (agent, policy))
    assert played.equals(direct)


def test_bound_rules_that_are_only_asked_do_not_disturb_the_one_that_acts():
    settings = {"workload": {"requests": 300, "rate": 60}, "engine": {"aging_reference": "queue"}}
    env = gym.make("QBAAdmission-v0", **settings)
    bound = [rule.bind(env) for rule in (QBA(1, 0.1), AA(0.5), QBA(10))]
    requests = play(env, lambda observation: [each.predict(observation)[0] for each in bound][-1])[2]
    assert requests[TIMES].equals(qba_gym.simulate(QBA(10), **settings).requests[TIMES])
    observation, _ = env.reset(seed=0)
    for k in range(1, 101):
        QBA(k).bind(env).predict(observation)
    with pytest.raises(ValueError, match="can follow 100"):
        AA().bind(env).predict(observation)


def test_qba_refuses_an_observation_of_another_admission_env():
    bound_to, other = (gym.make("QBAAdmission-v0") for _ in range(2))
    bound_to.reset(seed=0)
    with pytest.raises(ValueError, match="the env that it was bound to"):
        QBA().bind(bound_to).predict(other.reset(seed=1)[0])


@settings(max_examples=60)
@given(scenarios(most_requests=120), st.integers(0, 99))
def test_the_candidates_are_each_classs_staircase(scenario, seed):
    env = gym.make("QBAAdmission-v0", **scenario)
    env.action_space.seed(seed)

    def act(observation):
        assert observation in env.observation_space
        episodes, waiting = env._episodes, env.view.waiting
        handles = episodes.actions.candidates[0]
        offered = np.where(handles == 0, -1, episodes.simulator.sims.queue.entries["id"][handles, 0]).reshape(
            2, 8
        )
        assert env.action_masks().tolist() == (offered >= 0).ravel().tolist()
        for is_long, slots in enumerate(offered):
            queue, ids = waiting[waiting.predicted_long == is_long], slots[slots >= 0].tolist()
            shortest_before = itertools.accumulate(queue.prompt_tokens, min, initial=np.inf)
            stairs = [
                r.id for r, bound in zip(queue, shortest_before, strict=False) if r.prompt_tokens < bound
            ]
            if len(stairs) <= 8:
                assert ids == stairs
            else:
                assert ids == sorted(set(ids) & set(stairs))
                assert (ids[0], ids[-1]) == (stairs[0], stairs[-1])
        return env.action_space.sample()

    total, metrics, requests = play(env, act)
    assert total == pytest.approx(-metrics["cost"] * len(requests), rel=1e-9, abs=1e-12)


@settings(max_examples=300)
@given(scenarios(kv_overflow="preempt"), paper_rules | ranked_rules.map(lambda case: case[0]))
def test_a_hard_limit_holds_and_everything_finishes(scenario, policy):
    run = qba_gym.simulate(policy, **scenario)
    requests = run.requests
    assert run.metrics["kv_peak"] <= scenario["engine"]["kv_capacity"]
    assert (requests[["arrival", *TIMES]].diff(axis=1).iloc[:, 1:] >= 0).all().all()
    tokens = requests["prompt_tokens"].sum() + requests["response_tokens"].sum()
    assert run.metrics["throughput"] * requests["finish"].max() == pytest.approx(tokens)
    assert (run.metrics["preemptions"] > 0) == (requests["time_evicted"].sum() > 1e-12)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 5) | st.floats(0, 100), min_size=1), st.lists(st.floats(0, 1), min_size=1))
def test_quantiles_are_numpys(values, levels):
    found = quantiles(np.array(values, float), np.sort(levels))
    assert found == pytest.approx(np.quantile(values, sorted(levels)), abs=1e-12)
