"""The native vector envs beside Gymnasium's and SB3's own, and every env after an interruption."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded
from scenarios import trace_of

import qba_gym
from qba_gym.baselines import HRRN, PSF, QBA
from qba_gym.engine.simulator import Simulator
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.traffic.source import Source

IDS = SERVING, ADMISSION, TUNE_K = "QBAServing-v0", "QBAAdmission-v0", "QBATuneK-v0"
TINY = {"workload": {"requests": 12, "rate": 200, "max_tokens": 60}}
SHELLS = ["single", "NextStep", "SameStep", "sb3"]


def gymnasium_pair(env_id, mode="NextStep", **keywords):
    return (
        gym.make_vec(env_id, 3, autoreset_mode=mode, **TINY, **keywords),
        gym.make_vec(env_id, 3, "sync", {"autoreset_mode": mode}, **TINY, **keywords),
    )


def sb3_pair(env_id, **keywords):
    from stable_baselines3.common.env_util import make_vec_env

    keywords |= {"render_mode": "ansi", **TINY}
    return qba_gym.agents.make_vec_env(env_id, 3, 7, **keywords), make_vec_env(
        env_id, 3, 7, env_kwargs=keywords
    )


def make(shell, env_id, **keywords):
    if shell == "sb3":
        env = qba_gym.agents.make_vec_env(env_id, 2, **keywords)
        return env, np.zeros((2, *env.action_space.shape), int)
    if shell == "single":
        env = gym.make(env_id, **keywords)
    else:
        env = gym.make_vec(env_id, 2, autoreset_mode=shell, **keywords)
    return env, np.zeros(env.action_space.shape, int)


def seeded_reset(env):
    if hasattr(env, "reset_infos"):
        env.seed(3)
        return env.reset()
    return env.reset(seed=3)


def interrupt(patch, owner, name, after=0):
    """Make a method raise Ctrl-C once it has done its work, from its call number `after` on."""
    method, calls = getattr(owner, name), iter(range(after))

    def interrupted(*args, **kwargs):
        result = method(*args, **kwargs)
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return result

    patch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("limit", [None, 1, 3, 12])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("env_id", IDS)
def test_steps_and_infos_are_those_of_sync_vector_env(env_id, mode, limit):
    ours, theirs = gymnasium_pair(env_id, mode, max_episode_steps=limit)
    np.testing.assert_equal(ours.reset(seed=7), theirs.reset(seed=7))
    ours.action_space.seed(0)
    ends = 0
    for number in range(70):
        actions = ours.action_space.sample()
        step, expected = ours.step(actions), theirs.step(actions)
        for infos in (step[4], expected[4]):
            if "final_obs" in infos:  # NumPy cannot compare arrays of arrays
                infos["final_obs"] = list(infos["final_obs"])
        keys = ("elapsed", "cost", *ours._episodes.kind.action_names)
        absent = {key: np.full(3, None if key == "rule" else 0) for key in keys}
        absent |= {f"_{key}": np.zeros(3, bool) for key in keys}
        np.testing.assert_equal(step, (*expected[:4], absent | expected[4]))
        assert [part.dtype for part in step[:4]] == [part.dtype for part in expected[:4]]
        if env_id == ADMISSION:
            np.testing.assert_equal(ours.call("action_masks"), theirs.call("action_masks"))
        mask = step[2] | step[3]
        ends += mask.sum()
        mask &= mode == "Disabled"
        mask[1] |= number == 4  # so that the envs reach the limit at different steps
        if mask.any():
            np.testing.assert_equal(*(envs.reset(options={"reset_mask": mask}) for envs in (ours, theirs)))
    assert ends >= 3


@pytest.mark.parametrize("limit", [None, 1, 3, 12])
@pytest.mark.parametrize("env_id", IDS)
def test_steps_and_infos_are_those_of_dummy_vec_env(env_id, limit):
    pair = ours, theirs = sb3_pair(env_id, max_episode_steps=limit)
    for envs in pair:
        envs.set_options([{"rate": 50}, {}, {"workload_seed": 42}])
    np.testing.assert_equal(ours.reset(), theirs.reset())
    ours.action_space.seed(0)
    ends = 0
    for number in range(70):
        actions = np.array([ours.action_space.sample() for _ in range(3)])
        (observations, rewards, dones, infos), expected = ours.step(actions), theirs.step(actions)
        for info in (*infos, *expected[3]):
            if "episode" in info:
                info["episode"] |= {"r": round(info["episode"]["r"], 6), "t": None}
        np.testing.assert_equal((observations, rewards.astype(np.float32), dones, infos), expected)
        assert ours.reset_infos == theirs.reset_infos
        ends += dones.sum()
        if number == 4:
            np.testing.assert_equal(*(envs.env_method("reset", seed=1, indices=-1) for envs in pair))
            theirs.reset_infos[-1] = ours.reset_infos[-1]
    assert ends >= 3


@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
@pytest.mark.parametrize("env_id", IDS)
def test_attributes_are_those_of_single_envs(env_id, library):
    if library == "sb3":
        pair = ours, theirs = sb3_pair(env_id, max_episode_steps=9)
        calls = [envs.env_method for envs in pair]
    else:
        pair = ours, theirs = gymnasium_pair(env_id, max_episode_steps=9, render_mode="ansi")
        calls = [envs.call for envs in pair]
    for envs in pair:
        seeded_reset(envs)
        envs.set_attr("note", 5)
    assert ours.metadata == theirs.metadata
    for name in ("observation_space", "action_space", "observation_names", "scenario", "render_mode"):
        assert ours.get_attr(name) == theirs.get_attr(name)
    for name in ("np_random_seed", "note"):
        assert ours.get_attr(name) == theirs.get_attr(name)
    np.testing.assert_equal(*([stream.random() for stream in envs.get_attr("np_random")] for envs in pair))
    np.testing.assert_equal(*([view.waiting.arrival for view in envs.get_attr("view")] for envs in pair))
    spec, expected = (envs.get_attr("spec")[2] for envs in pair)
    assert (spec.id, spec.kwargs, spec.max_episode_steps) == (expected.id, expected.kwargs, 9)
    assert gym.make(spec).spec.max_episode_steps == 9
    assert calls[0]("render") == calls[1]("render")
    for call in calls:
        for name in ("nonsense", *["action_masks"] * (env_id != ADMISSION)):
            with pytest.raises(AttributeError):
                call(name)
    for name in ("scenario", "rate", "observation"):
        with pytest.raises(AttributeError, match="fixed settings"):
            ours.set_attr(name, 1)


@pytest.mark.parametrize("env_id", IDS)
def test_sb3_attributes_follow_their_indices(env_id):
    pair = ours, theirs = sb3_pair(env_id, max_episode_steps=9)
    assert ours.has_attr("view")
    for envs in pair:
        envs.reset()
        envs.set_attr("note", 5, [0, -1])
        assert envs.get_attr("note", 2) == [5]
        assert envs.env_is_wrapped(gym.wrappers.TimeLimit, [1]) == [True]
        with pytest.raises(IndexError):
            envs.get_attr("view", 3)
    for name in ("action_masks", "spec", "view", "note", "render", "step_wait", "nonsense"):
        assert ours.has_attr(name) == theirs.has_attr(name), name
    if env_id == ADMISSION:
        np.testing.assert_equal(*(envs.get_attr("action_masks", [1])[0]() for envs in pair))
        np.testing.assert_equal(*(envs.env_method("action_masks", indices=[2, 0]) for envs in pair))


@pytest.mark.parametrize("shell", ["NextStep", "sb3"])
def test_a_bad_limit_or_action_is_refused_without_harm(shell):
    with pytest.raises(ValueError, match="max_episode_steps"):
        make(shell, SERVING, max_episode_steps=0)
    env, action = make(shell, SERVING, max_episode_steps=2, **TINY)
    env.reset()
    with pytest.raises(ValueError, match="invalid action"):
        env.step(action - 1)
    assert [env.step(action)[-2].all() for _ in range(2)] == [False, True]


def assert_needs_reset_and_recovers(env, action, fresh):
    with pytest.raises(ResetNeeded, match="interrupted"):
        env.step(action)
    if env.unwrapped._episodes.kind.has_candidates:
        with pytest.raises(ResetNeeded):
            env.action_masks()
    np.testing.assert_equal(seeded_reset(env), seeded_reset(fresh))
    np.testing.assert_equal(env.step(action)[:3], fresh.step(action)[:3])


@pytest.mark.parametrize("place", [(Source, "draw"), (Simulator, "load"), (ServerEpisodes, "run")])
@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("env_id", IDS)
def test_an_interrupted_reset_needs_another(env_id, shell, place, monkeypatch):
    env, action = make(shell, env_id, **TINY)
    env.reset()
    env.step(action)
    with monkeypatch.context() as patch:
        interrupt(patch, *place, after=int(shell != "single"))
        with pytest.raises(KeyboardInterrupt):
            env.reset()
    assert_needs_reset_and_recovers(env, action, make(shell, env_id, **TINY)[0])


@pytest.mark.parametrize("place", [(Source, "draw"), (Simulator, "load"), (Simulator, "metrics")])
@pytest.mark.parametrize("shell", SHELLS[1:])
@pytest.mark.parametrize("env_id", IDS)
def test_an_interrupted_autoreset_needs_a_reset(env_id, shell, place, monkeypatch):
    env, action = make(shell, env_id, **TINY)
    seeded_reset(env)
    with monkeypatch.context() as patch:
        interrupt(patch, *place)
        with pytest.raises(KeyboardInterrupt):
            [env.step(action) for _ in range(200)]
    assert_needs_reset_and_recovers(env, action, make(shell, env_id, **TINY)[0])


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("env_id", [ADMISSION, TUNE_K])
def test_an_interrupted_long_step_needs_a_reset(env_id, shell, monkeypatch):
    scenario = {
        "scenario": "paper",
        "workload": trace_of((0, 5, 2_100_000)),
        "engine": {"decode_block": 1, "max_running": 1},
    }
    env, action = make(shell, env_id, **scenario)
    env.reset()
    with monkeypatch.context() as patch:
        interrupt(patch, env._episodes, "step_one")
        with pytest.raises(KeyboardInterrupt):
            env.step(action)
    assert not env._episodes.simulator.is_over(0)
    assert_needs_reset_and_recovers(env, action, make(shell, env_id, **scenario)[0])


@pytest.mark.parametrize(
    "keywords",
    [
        {"k_values": range(1, 10**7)},
        {"k_values": range(1, 10**30)},
        {"gamma_values": np.broadcast_to(0.5, 10**12)},
        {"k_values": range(-999, 0), "gamma_values": [0.5] * 999},  # counted before the values are checked
    ],
)
def test_an_oversized_grid_is_refused_before_it_is_built(keywords):
    with pytest.raises(ValueError, match="use fewer values"):
        gym.make(SERVING, **keywords)


@pytest.mark.parametrize("shell", ["single", "NextStep", "sb3"])
@pytest.mark.parametrize(
    ("env_id", "keywords", "name"),
    [
        (SERVING, {"hold": 2}, "hold"),
        (SERVING, {"controls": ["gamma"], "k_values": [2]}, "k_values"),
        (TUNE_K, {"gamma_values": [0.5]}, "gamma_values"),
    ],
)
def test_an_option_without_effect_brings_one_warning(env_id, keywords, name, shell):
    with pytest.warns(UserWarning, match=f"{name} has no effect") as caught:
        make(shell, env_id, **keywords, **TINY)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_options_that_take_effect_and_evaluation_bring_no_warning():
    gym.make(TUNE_K, hold=2, k_values=[2])
    gym.make(TUNE_K, controls=["gamma"], fixed={"k": 3}, gamma_values=[0.5])
    qba_gym.simulate(qba_gym.Agent(lambda _: [0, 0, 0], env_kwargs={"hold": 2}), **TINY)


@pytest.mark.parametrize("reference", [QBA(k=3), PSF(), HRRN(0.5, 1e-3), "qba:k=3"])
@pytest.mark.parametrize("maker", [gym.make, gym.make_vec])
def test_a_spec_with_a_reference_and_a_range_survives_json(maker, reference):
    env = maker(TUNE_K, reference=reference, k_values=range(2, 5), hold=np.int64(2), **TINY)
    remade = maker(EnvSpec.from_json(env.spec.to_json()))
    assert remade._episodes.kind.reference == env._episodes.kind.reference
    assert remade.action_space == env.action_space


def test_a_vector_env_without_autoreset_resets_by_mask():
    envs = gym.make_vec(SERVING, 2, autoreset_mode="Disabled", workload={"requests": 2})
    envs.reset(options={"workload_seed": [42, 43]})
    while not (step := envs.step(np.zeros((2, 3), int)))[2].any():
        pass
    with pytest.raises(ResetNeeded):
        envs.step(np.zeros((2, 3), int))
    observations, _ = envs.reset(options={"reset_mask": step[2]})
    np.testing.assert_array_equal(observations[~step[2]], step[0][~step[2]])
    assert not envs.step(np.zeros((2, 3), int))[2][step[2]].any()


def test_too_many_envs_are_refused_at_once():
    with pytest.raises(ValueError, match="number of envs"):
        gym.make_vec(SERVING, 10**6)
    with pytest.raises(ValueError, match="use fewer envs"):
        gym.make_vec(SERVING, 1000, workload={"requests": 10**6})


@pytest.mark.parametrize("env_id", [SERVING, ADMISSION])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "sb3"])
def test_events_are_every_envs_starts_and_finishes_also_across_resets(env_id, mode):
    workload = {"requests": 12, "rate": 200, "max_tokens": 60}
    keywords = {"workload": workload, "predictor": {"log_error": 0.1}}
    if mode == "sb3":
        envs = qba_gym.agents.make_vec_env(env_id, 3, seed=0, **keywords)
        envs.reset()
    else:
        envs = gym.make_vec(env_id, 3, autoreset_mode=mode, **keywords)
        envs.reset(seed=0)
    singles = [gym.make(env_id, **keywords) for _ in range(3)]
    for seed, env in enumerate(singles):
        env.reset(seed=seed)
    action, is_over, finished = np.zeros(singles[0].action_space.shape, int), [False] * 3, 0
    for _ in range(150):
        envs.step(np.array([action] * 3))
        events = envs.events
        for row, env in enumerate(singles):
            if is_over[row]:
                env.reset()
            is_over[row] = not is_over[row] and env.step(action)[2]
            for table, expected in zip(events, (env.view.started, env.view.finished), strict=True):
                assert set(table.dtype.names) == {"env", *expected.dtype.names}
                for name in expected.dtype.names:
                    np.testing.assert_array_equal(table[table.env == row][name], expected[name])
            if is_over[row] and mode != "NextStep":
                env.reset()
                is_over[row] = False
        finished += len(events.finished)
    assert finished > 3 * 12
