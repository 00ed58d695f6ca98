"""What the second release was asked to play and store. `tests/fixtures/v2` holds its answers."""

import gymnasium as gym
import numpy as np
from scenarios import random_scenario, random_vllm_scenario

import qba_gym
from qba_gym.baselines import AA, QBA, Deadline, LeastWork, Priority
from qba_gym.baselines.names import BASELINES

SERVER = {"server": "vllm", "kv_capacity": 9000, "token_budget": 256, "time_per_kv_token": 1e-7}
SCENARIOS = {
    "paper": {
        "workload": {"requests": 150, "rate": 70, "timeout": 1.5, "warmup": 10},
        "engine": {"kv_overflow": "preempt", "aging_window": 20, "max_wait": 1.0, "max_model_len": 1500},
        "objective": {"measure": "latency", "slo": {"ttft": 0.5}},
    },
    "vllm": {
        "workload": {"requests": 150, "rate": 40, "shared_prefix": 48},
        "engine": SERVER | {"request_overhead": 0.002, "lone_token_time": 0.001},
        "objective": {"measure": "ttft", "slo": {"ttft": 0.5}},
    },
    "closed-loop": {
        "workload": {"requests": 150, "concurrency": 40, "timeout": 4},
        "engine": SERVER | {"async_scheduling": False, "long_prefill_tokens": 64, "watermark": 0.02},
        "objective": {"measure": "slo", "slo": {"ttft": 0.5, "tpot": 0.01}},
    },
}
WIDE = {"observation": "scale_free", "candidates": "wide", "step_on": "choice"}
PLAYS = {
    "tune-k": ("QBATuneK-v0", {}),
    "full": ("QBAServing-v0", {"step_on": "choice", "reference": "aa"}),
    "picks": ("QBAAdmission-v0", {"reference": "qba"}),
    "wide": ("QBAAdmission-v0", WIDE | {"reference": "least-work:fit_weight=3"}),
}
RULES = BASELINES | {
    "fitting": LeastWork(cache_weight=1, fit_weight=4),
    "urgent": Deadline(0.9, 2),
    "priority": Priority(lambda waiting, now: waiting.wait - waiting.predicted_tokens),
}
POLICIES = (*RULES, "ppo-vllm", "ppo-k-vllm", "bound-aa", "bound-qba")
CASES = [
    *(f"{name}/{scenario}" for name in (*PLAYS, *POLICIES) for scenario in SCENARIOS),
    *(f"{name}/random" for name in POLICIES),
]
PREDICTOR = {"predictor": {"log_error": 0.5}}


def answer_to(case):
    name, scenario = case.split("/")
    if scenario == "random":
        cases = [
            make(seed, is_knee=True) for seed in range(6) for make in (random_scenario, random_vllm_scenario)
        ]
        runs = [run_of(name, each | {"objective": {"slo": {"ttft": 0.3}}}) for each in cases]
        return {"times": np.concatenate([run["times"] for run in runs])}
    return play_of(*PLAYS[name], SCENARIOS[scenario]) if name in PLAYS else run_of(name, SCENARIOS[scenario])


def run_of(name, scenario):
    if name.startswith("bound"):
        bound = (AA(0.5) if name == "bound-aa" else QBA(2, 0.5)).bind(gym.make("QBAAdmission-v0"))
        policy = qba_gym.Agent(bound)
    else:
        policy = RULES.get(name) or qba_gym.agents.load(name)
    run = qba_gym.simulate(policy, **scenario, **PREDICTOR)
    return {"times": run.requests[["start", "finish"]].to_numpy(), "metrics": [*run.metrics.values()]}


def play_of(env_id, options, scenario):
    env, stream = gym.make(env_id, **options, **scenario, **PREDICTOR), np.random.RandomState(0)
    env.reset(options={"workload_seed": 42})
    steps, terminated, space = [], False, env.action_space
    while not terminated:
        observation, reward, terminated, _, info = env.step(
            stream.randint(space.nvec if space.shape else space.n)
        )
        steps.append((observation, reward, info["elapsed"]))
    observations, rewards, elapsed = map(np.array, zip(*steps, strict=True))
    return {
        "observations": observations[::3],
        "rewards": rewards,
        "elapsed": elapsed,
        "metrics": [*info["metrics"].values()],
    }


def sweep_to(out, folder, own_rule):
    policies = {
        "own": Priority(own_rule.score),
        "least-work": LeastWork(fit_weight=2),
        "deadline": Deadline(urgency=2),
        **{name: qba_gym.agents.load(folder / name) for name in ("picking-run", "stock-agent")},
    }
    grid, scenario = {"workload.rate": [100, 150]}, folder / "calibrated.toml"
    return qba_gym.sweep(policies, grid, range(2), out=out, jobs=1, scenario=scenario)
