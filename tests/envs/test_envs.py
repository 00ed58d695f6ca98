import copy
import pickle
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from scenarios import ONE_AT_A_TIME, play, trace_of

import qba_gym
from qba_gym.baselines import AA, FCFS, HRRN, PSF, QBA, OracleSJF, Priority
from qba_gym.envs import BoxAction, FlatAction

IDS = ["QBAServing-v0", "QBAAdmission-v0"]
SMALL = {"workload": {"requests": 60, "rate": 200}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        *((env_id, {}) for env_id in IDS),
        (IDS[0], {"controls": ["k"], "step_on": "choice"}),
        (IDS[0], {"workload": {"requests": 1}}),
        ("QBATuneK-v0", {}),
        (IDS[1], {"observation": "bounded"}),
        (IDS[1], {"observation": "scale_free", "reference": "hrrn"}),
    ],
)
def test_both_checkers_pass_without_warnings(env_id, keywords):
    from stable_baselines3.common.env_checker import check_env as sb3_check_env

    check_env(gym.make(env_id, **keywords))
    sb3_check_env(gym.make(env_id, **keywords), skip_render_check=False)


@pytest.mark.parametrize(
    ("env_id", "begins_as", "table"),
    [
        ("QBAServing-v0", None, 1),
        ("QBATuneK-v0", None, 1),
        ("QBATuneK-v0", None, 2),
        ("QBAAdmission-v0", "QBATuneK-v0", 1),
        ("QBARouting-v0", None, 1),
    ],
)
def test_the_docstrings_table_lists_the_default_observation(env_id, begins_as, table):
    env = gym.make(env_id, **{"observation": "cache"} if table == 2 else {})
    listed = list(enumerate(gym.make(begins_as).observation_names if begins_as else ()))
    for indices, names in re.findall(
        r"^ *\| (\d.*?) +\| (.*?) +\| \S.*\|$", env.__doc__.split("| Index")[table], re.MULTILINE
    ):
        if repeated := re.fullmatch(r"(\d+) \+ (\d+)N", indices):
            first, stride = map(int, repeated.groups())
            listed += [(first + stride * n, names.replace("N", str(n))) for n in range(env.action_space.n)]
        else:
            listed += zip(map(int, indices.split(", ")), names.split(", "), strict=True)
    assert sorted(listed) == list(enumerate(env.observation_names))


def test_the_prefixed_id_works_without_an_import_and_loads_no_torch():
    code = (
        "import gymnasium, sys; gymnasium.make('qba_gym:QBAServing-v0').reset(); assert not "
        "{'torch', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("keywords", "space"),
    [
        ({}, gym.spaces.MultiDiscrete([4, 10, 8])),
        ({"controls": ["k"]}, gym.spaces.Discrete(10)),
        ({"controls": ["gamma", "k"], "k_values": [2, 3]}, gym.spaces.MultiDiscrete([2, 8])),
    ],
)
def test_controls_shape_the_action(keywords, space):
    assert gym.make(IDS[0], **keywords).action_space == space


def test_fixed_sets_what_the_action_does_not():
    env = gym.make(IDS[0], controls=["gamma"], fixed={"rule": "AA"}, step_on="choice", **SMALL)
    assert play(env, lambda _: 0)[1] == qba_gym.simulate(AA(0.5), **SMALL).metrics


def test_a_choice_step_ends_with_both_classes_waiting_after_hold_starts():
    env = gym.make(IDS[0], step_on="choice", hold=3, workload={"requests": 400, "rate": 60})
    env.reset(seed=0)
    steps, before = 0, env.view.time
    while not (step := env.step([3, 4, 3]))[2]:
        view, steps = env.view, steps + 1
        assert len(view.started) >= 3
        assert set(view.waiting.predicted_long) == {False, True}
        assert step[4]["elapsed"] == view.time - before
        before = view.time
    assert steps > 50


@pytest.mark.parametrize("env_id", IDS)
def test_reset_seeds_avoid_the_reporting_and_validation_workloads(env_id):
    env = gym.make(env_id, **SMALL)
    seeds = [env.reset(seed=seed)[1]["workload_seed"] for seed in (42, 42, 43, 1000, None)]
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 4
    assert min(seeds) >= 2**31
    assert env.reset(options={"workload_seed": 42})[1] == {"workload_seed": 42}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [gym.make, lambda *a, **k: gym.make_vec(*a, num_envs=2, **k)])
@pytest.mark.parametrize("env_id", [*IDS, "QBATuneK-v0"])
def test_a_copy_in_mid_episode_goes_on_alike_and_apart(env_id, make, duplicate):
    env = make(env_id, engine={"jitter": 0.1}, workload={"requests": 1500, "rate": 50})
    env.reset(seed=1)
    env.action_space.seed(1)
    actions = [env.action_space.sample() for _ in range(200)]
    for action in actions[:100]:
        env.step(action)
    other = duplicate(env)
    expected = [env.step(action) for action in actions[100:]]
    np.testing.assert_equal([other.step(action) for action in actions[100:]], expected)
    np.testing.assert_equal(other.reset(), env.reset())


@pytest.mark.parametrize(
    "action",
    [[4, 0, 0], [0, -1, 0], [0, 0, np.nan], [0, 0.5, 0], [0, 0], 1, None, "qba", [[0, 0, 0]], [0, 0, 2**70]],
)
def test_an_invalid_action_is_refused_and_changes_nothing(action):
    env, envs = gym.make(IDS[0], **SMALL), gym.make_vec(IDS[0], 2, **SMALL)
    for target, bad in ((env, action), (env, np.array(action)), (envs, [[3, 4, 3], action])):
        target.reset(seed=0)
        before = pickle.dumps(target)
        with pytest.raises(ValueError, match=r"invalid action.*rule from 0 to 3"):
            target.step(bad)
        assert pickle.dumps(target) == before


@pytest.mark.parametrize("action", [3, np.int32(3), np.array(3), np.array([3]), 3.0])
def test_a_discrete_action_may_be_any_kind_of_whole_number(action):
    env = gym.make(IDS[0], controls=["k"], render_mode="ansi")
    env.reset(seed=0)
    env.step(action)
    assert "k = 4" in env.render()


@pytest.mark.parametrize("env_id", IDS)
def test_stepping_outside_an_episode_is_refused(env_id):
    env = gym.make(env_id, **SMALL)
    for unready in (env, gym.make_vec(env_id, 2, **SMALL)):
        with pytest.raises(ResetNeeded):
            unready.step(unready.action_space.sample())
    play(env, lambda _: env.action_space.sample())
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step(env.action_space.sample())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"control": ["k"]}, "Did you mean 'controls'"),
        ({"rate": 30}, "belongs inside workload"),
        ({"controls": ["kk"]}, "unknown control 'kk'"),
        ({"controls": []}, "one or more"),
        ({"fixed": {"k": 3}}, "both fixed and in controls"),
        ({"k_values": [0]}, "k must be"),
        ({"gamma_values": [np.nan]}, "gamma must be"),
        ({"step_on": "choise"}, "Did you mean 'choice'"),
        ({"hold": 0}, "hold must be"),
        ({"observation": "scale-free"}, "Did you mean 'scale_free'"),
        ({"reference": "qbaa"}, "Did you mean 'qba'"),
        ({"reference": QBA}, "reference must be a baseline"),
        ({"reference": Priority(max)}, "compiled baseline"),
        ({"objective": {"measure": "slo"}}, "needs limits"),
    ],
)
def test_bad_keywords_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        gym.make(IDS[0], **keywords)


def test_a_spec_with_a_path_survives_json(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("arrival,prompt_tokens,response_tokens\n0,7,9\n")
    env = gym.make(EnvSpec.from_json(FlatAction(gym.make(IDS[0], workload={"trace": path})).spec.to_json()))
    env.reset()
    assert env.unwrapped.view.waiting.prompt_tokens.tolist() == [7]


@pytest.mark.parametrize("observation", ["bounded", "scale_free"])
@pytest.mark.parametrize("env_id", IDS)
def test_observations_reveal_neither_responses_nor_the_future(env_id, observation):
    """Two traces that differ in hidden facts look the same until a request finishes or the future arrives."""
    trace = qba_gym.simulate(QBA(), workload={"requests": 80, "rate": 2000}).requests.iloc[:, :5]
    trace = trace.assign(response_tokens=trace["response_tokens"] + 2000)
    other = trace.assign(
        response_tokens=trace["response_tokens"].to_numpy()[::-1], true_long=~trace["true_long"]
    )
    other.loc[80] = [1000.0, 9, 9, True, True]
    envs = [
        gym.make(
            env_id,
            scenario="paper",
            workload={"trace": table, "max_tokens": None},
            engine={"kv_capacity": 10**5},
            observation=observation,
        )
        for table in (trace, other)
    ]
    observations, steps = [env.reset(seed=0)[0] for env in envs], 0
    while not any(len(env.view.finished) for env in envs):
        np.testing.assert_array_equal(*observations)
        action, steps = envs[0].action_space.sample(), steps + 1
        observations = [env.step(action)[0] for env in envs]
    assert steps > 10


def test_observation_entries_mean_what_they_are_named():
    workload = trace_of((0, 300, 50), (0, 100, 50), (0, 200, 900), (0, 600, 900)) | {"long_tokens": 100}
    env = gym.make(IDS[0], scenario="paper", workload=workload)
    env.reset()
    seen = dict(zip(env.observation_names, env.step([0, 0, 0])[0], strict=True))
    wait = 0.003 + 64 * 2e-5
    expected = {
        "short_waiting": 1 / 21,
        "long_waiting": 2 / 22,
        "short_head_prompt": 0.5,
        "long_head_prompt": 0.5,
    }
    expected |= {
        "long_mean_prompt": 400 / 600,
        "long_next_prompt": 0.75,
        "prefill_left": 172 / 272,
        "running_share": 0,
    }
    expected |= {
        "long_head_wait": wait / (wait + 4),
        "kv_share": 128 / (128 + 0.7 * 8192),
        "long_share": 0.5 / 0.7,
    }
    assert {name: seen[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_view_is_read_only_and_hides_the_truth_until_a_request_finishes():
    env = gym.make(IDS[0], scenario="paper", workload=trace_of((0, 10, 4), (0, 500, 4), (0, 5, 4)))
    env.reset()
    env.step([0, 0, 0])
    view = env.view
    assert [table.id.tolist() for table in (view.waiting, view.running, view.started, view.finished)] == [
        [2],
        [1],
        [0, 1],
        [0],
    ]
    assert view.finished.response_tokens.tolist() == [4]
    for table in (view.waiting, view.running, view.started):
        assert not {"response_tokens", "true_long", "finish"} & set(table.dtype.names)
    with pytest.raises(ValueError, match="read-only"):
        view.waiting.wait[0] = 0


def test_an_undefined_metric_is_left_out_of_info():
    _, metrics, _ = play(
        gym.make(IDS[0], scenario="paper", workload=trace_of((0, 10, 1))), lambda _: [0, 0, 0]
    )
    assert not {"long_p99_wait", "mean_tpot"} & set(metrics)
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.parametrize("env_id", IDS)
def test_rendering_shows_the_moment(env_id):
    text, image = (gym.make(env_id, render_mode=mode, **SMALL) for mode in ("ansi", "rgb_array"))
    frames = []
    for env in (text, image):
        env.reset(seed=0)
        frames.append(env.render())
        for _ in range(30):
            env.step(np.ones(env.action_space.shape, int))
    assert f"{text.view.kv_tokens:,} of 8,192 tokens" in text.render()
    assert f"{(~text.view.waiting.predicted_long).sum()} waiting" in text.render()
    assert (image.render().shape, image.render().dtype) == ((224, 720, 3), np.uint8)
    assert (image.render() != frames[1]).any()
    assert len(gym.make_vec(env_id, 2, render_mode="ansi", **SMALL).metadata["render_modes"]) == 2


@pytest.mark.parametrize("wrapper", [FlatAction, BoxAction])
@pytest.mark.parametrize("controls", [["k"], ["rule", "k", "gamma"]])
def test_action_wrappers_reach_every_setting_and_refuse_nonsense(wrapper, controls):
    env = wrapper(gym.make(IDS[0], controls=controls, step_on="choice", **SMALL))
    bound = QBA(k=2).bind(env)
    assert (
        play(env, lambda observation: bound.predict(observation)[0])[1]
        == qba_gym.simulate(QBA(k=2), **SMALL).metrics
    )
    reached = {tuple(np.atleast_1d(env.action(env.action_space.sample()))) for _ in range(10_000)}
    assert len(reached) == (10 if len(controls) == 1 else 320)
    for bad in (np.nan, 320, -2):
        with pytest.raises(ValueError, match="invalid action"):
            env.step(np.full(env.action_space.shape, bad))


@pytest.mark.parametrize(
    ("policy", "env_id", "keywords", "message"),
    [
        (QBA(k=7), IDS[0], {}, "add it to k_values"),
        (FCFS(), IDS[0], {"controls": ["k"]}, "cannot set rule = FCFS"),
        (QBA(gamma=0.9), IDS[0], {"controls": ["k"]}, "cannot set gamma"),
        (HRRN(), IDS[0], {}, "bind it to QBAAdmission-v0"),
        (OracleSJF(), IDS[1], {}, "qba_gym.simulate"),
        (PSF(), "CartPole-v1", {}, "needs a qba-gym env"),
    ],
)
def test_bind_refuses_what_the_actions_cannot_express(policy, env_id, keywords, message):
    assert not hasattr(policy, "predict")
    with pytest.raises(ValueError, match=message):
        policy.bind(gym.make(env_id, **keywords))


def test_an_empty_slot_means_the_oldest_request():
    env = gym.make(IDS[1], scenario="paper", workload=trace_of((0, 9, 9), (0, 5, 9)))
    env.reset()
    assert np.flatnonzero(env.action_masks()).tolist() == [0, 1]
    env.step(15)
    assert env.view.started.id.tolist() == [0]


def test_a_step_longer_than_one_kernel_call_is_still_one_step():
    scenario = {
        "scenario": "paper",
        "workload": trace_of((0, 5, 2_500_000), (0, 5, 5)),
        "engine": {"decode_block": 1, "max_running": 1},
    }
    total, metrics, _ = play(gym.make(IDS[0], step_on="choice", **scenario), lambda _: [0, 0, 0])
    envs = gym.make_vec(IDS[0], 2, step_on="choice", **scenario)
    envs.reset()
    assert envs.step(np.zeros((2, 3), int))[1].tolist() == [total, total]
    assert metrics == qba_gym.simulate(FCFS(), **scenario).metrics
    assert metrics["batches"] == 2_500_000


@pytest.mark.parametrize("trace", [None, "azure"])
@pytest.mark.filterwarnings("ignore:.* requests raised to 5 prompt tokens")
def test_a_rate_given_to_reset_holds_until_it_is_changed(trace, request):
    workload = {
        "requests": 30,
        "trace": trace and request.getfixturevalue(trace),
        "token_scale": 0.1 if trace else 1,
    }
    envs = gym.make_vec(IDS[0], 2, step_on="choice", workload=workload)

    def first_cost(**options):
        envs.reset(options={"workload_seed": 42, **options})
        while not (step := envs.step(np.zeros((2, 3), int)))[2].all():
            pass
        return step[4]["metrics"]["cost"][0]

    own, faster = (
        qba_gym.simulate(FCFS(), workload=workload | {"rate": x}).metrics["cost"] for x in (None, 500)
    )
    assert own != faster
    assert [first_cost(), first_cost(rate=500), first_cost(), first_cost(rate=None)] == [
        own,
        faster,
        faster,
        own,
    ]
    with pytest.raises(ValueError, match=r"workload\.rate"):
        envs.reset(options={"rate": -1})


def test_an_unknown_keyword_is_also_pythons_own_error():
    """TorchRL tries `frameskip`, and goes on without it after this."""
    with pytest.raises(TypeError, match="unexpected keyword argument 'frameskip'") as caught:
        gym.make("QBAServing-v0", frameskip=1)
    assert isinstance(caught.value, ValueError)


def test_a_reference_says_why_it_is_slow_in_a_long_queue():
    env = gym.make("QBATuneK-v0", workload={"requests": 1200, "rate": 1e6})
    env.reset(seed=0)
    with pytest.warns(UserWarning, match="steps slow down as the queue grows; lower workload.rate") as caught:
        [env.step(0) for _ in range(3)]
    assert len(caught) == 1


@pytest.mark.parametrize("env_id", IDS)
def test_an_episode_that_ends_before_its_first_step_still_pays(env_id):
    scenario = {
        "scenario": "paper",
        "workload": trace_of((0, 10, 5), (1, 10, 5)) | {"timeout": 0.1},
        "engine": {"request_overhead": 0.2},
    }
    total, metrics, _ = play(
        gym.make(env_id, **scenario), lambda _: np.zeros(3 if env_id == IDS[0] else (), int)
    )
    assert -total == pytest.approx(2 * metrics["cost"])
    assert metrics["cost"] > 0.2


@pytest.mark.parametrize(("measure", "cost"), [("wait", 1), ("latency", 6 + 6**2)])
def test_a_rejection_is_never_free(measure, cost):
    run = qba_gym.simulate(
        FCFS(),
        workload=trace_of((0, 10, 60), (9, 500, 5)) | {"warmup": 1},
        engine=ONE_AT_A_TIME | {"max_model_len": 100},
        objective={"measure": measure},
    )
    assert run.metrics["cost"] == pytest.approx(cost)
