"""Random small scenarios, and ways to play them.

They build on "paper", so that a trace keeps its own classes and the server that is drawn for it.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from qba_gym.baselines.names import ROUTERS

# An agent that picks requests on vLLM's server, by the forecast observation. Release 0.3 shipped it.
PICKER = str(Path(__file__).with_name("fixtures") / "v3/forecast-agent")

# A request of ten tokens has the server to itself for a second.
ONE_AT_A_TIME = {
    "server": "vllm",
    "max_running": 1,
    "base_time": 0.1,
    "time_per_token": 0,
    "async_scheduling": False,
}
LLAMA_8B = {
    **{"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256},
}


def random_scenario(seed, kv_overflow=None, most_requests=60, is_knee=False):
    """Tight caches, tiny budgets, ties and idle gaps. Every request can fit."""
    rng = np.random.default_rng(seed)
    count, block = int(rng.integers(1, most_requests + 1)), int(rng.choice([1, 2, 3, 8]))
    gaps = rng.exponential(rng.choice([0.001, 0.01, 0.1]), count) * (rng.random(count) < rng.choice([0.5, 1]))
    arrival = np.cumsum(gaps).round(rng.choice([3, 12]))
    prompt, response = (rng.integers(1, rng.choice([3, 20, 70]), count) for _ in range(2))
    trace = pd.DataFrame(
        {"arrival": arrival - arrival[0], "prompt_tokens": prompt, "response_tokens": response}
    )
    trace["true_long"], trace["predicted_long"] = rng.random((2, count)) < rng.choice([0, 0.2, 0.5, 0.5, 1])
    trace["predicted_tokens"] = rng.integers(1, 30, count).astype(float)

    mode, safety = kv_overflow or str(rng.choice(["count", "preempt"])), float(rng.choice([0.5, 0.7, 1.0]))
    least = int((prompt + np.minimum(response, block)).max() / safety) + 1
    if mode == "preempt":
        least = max(least, int((prompt + response).max()))
    engine = {
        "token_budget": block * int(rng.integers(1, 12)) + int(rng.integers(0, block)),
        "decode_block": block,
        "kv_capacity": int(least * rng.choice([1, 1.3, 2, 4, 50])),
        "kv_safety": safety,
        "kv_overflow": mode,
        "max_running": None if rng.random() < 0.6 else int(rng.integers(1, 20)),
        "aging_reference": str(rng.choice(["history", "queue"])),
        "knee_tokens": int(rng.integers(0, 30)),
        "time_per_kv_token": float(rng.choice([0, 1e-5])),
        "concurrency_slowdown": float(rng.choice([0, 0.05])),
        "jitter": float(rng.choice([0, 0, 0.3])),
    }
    objective = {"tail_power": int(rng.integers(2, 5))}
    engine |= _small_delays(rng) | ({} if is_knee else _any_timing(rng))
    return {"scenario": "paper", "workload": {"trace": trace}, "engine": engine, "objective": objective}


def _small_delays(rng):
    return {name: float(rng.choice([0, 0, 0.00713])) for name in ("request_overhead", "lone_token_time")}


def _any_timing(rng):
    roofline = {"timing": "roofline", "knee_tokens": 64} if rng.random() < 0.5 else {}
    return roofline | {"time_per_pair": float(rng.choice([0, 3.1e-7]))}


def random_vllm_scenario(seed, most_requests=40, is_knee=False):
    """Tiny pools, and prompts that repeat, share a system prompt or carry on an earlier one."""
    rng = np.random.default_rng(seed)
    count, scale = int(rng.integers(2, most_requests + 1)), int(rng.choice([8, 30, 100]))
    hash_tokens, block = int(rng.choice([3, 16, 48])), int(rng.choice([1, 4, 16, 32]))
    prompt, response = rng.integers(1, 3 * scale, count), rng.integers(1, rng.choice([3, 20, 60]), count)
    hash_ids = []
    for index in range(count):
        earlier, kind = int(rng.integers(index + 1)), rng.random()
        if earlier < index and kind < 0.2:
            prompt[index] = prompt[earlier]
        shared = hash_ids[earlier] if earlier < index and kind < 0.7 else []
        shared = shared[: rng.integers(len(shared) + 1)] if kind > 0.4 else shared
        hash_ids.append(
            [*shared, *range(1000 * index, 1000 * index + 300)][: -(-prompt[index] // hash_tokens)]
        )
    arrival = np.cumsum(rng.exponential(rng.choice([0.001, 0.02, 0.1, 0.5]), count))
    trace = pd.DataFrame(
        {"arrival": arrival - arrival[0], "prompt_tokens": prompt, "response_tokens": response}
    )
    least = -(-(prompt + response).max() // block) + 1
    budget, caches = int(rng.choice([16, 64, 256, 2048])), bool(rng.random() < 0.7)
    engine = {
        "server": "vllm",
        "token_budget": budget,
        "max_running": min(budget, int(rng.choice([2, 8, 16, 256]))),
        "block_size": block,
        "kv_capacity": int(least * rng.choice([1, 1.2, 1.5, 2, 3, 8])) * block,
        "prefix_caching": caches,
        "async_scheduling": bool(rng.random() < 0.6),
        "watermark": float(rng.choice([0, 0, 0.05, 0.2])),
        "long_prefill_tokens": int(rng.choice([0, 0, 7, 40])),
        **{"base_time": 0.0171, "time_per_token": 1.03e-4, "time_per_kv_token": float(rng.choice([0, 1e-6]))},
    }
    workload = {"timeout": float(rng.choice([0.11, 0.53, 2.1])) if rng.random() < 0.4 else None}
    if caches:
        trace, workload["hash_tokens"] = trace.assign(hash_ids=hash_ids), hash_tokens
    engine |= _small_delays(rng) | ({} if is_knee else _any_timing(rng))
    return {"scenario": "paper", "workload": {"trace": trace, **workload}, "engine": engine}


def with_priorities(scenario, seed):
    """For one on vLLM's server."""
    rng, trace = np.random.default_rng([seed, 2]), scenario["workload"]["trace"]
    priorities = rng.choice([-3, 0, 1, 10, 99][: rng.integers(2, 6)], len(trace))
    priorities[0] += len(set(priorities)) == 1  # one tier alone would bring a warning
    trace = trace.assign(priority=priorities)
    return scenario | {
        "workload": scenario["workload"] | {"trace": trace},
        "engine": scenario["engine"] | {"scheduling_policy": "priority"},
    }


def random_fleet(seed, most=90):
    """Any router and scheduler, mostly on vLLM's server, with any of the features that a lone one has."""
    rng = np.random.default_rng([seed, 3])
    scenario = random_vllm_scenario(seed, most) if rng.random() < 0.85 else random_scenario(seed)
    if "server" in scenario["engine"] and rng.random() < 0.3:
        scenario = with_priorities(scenario, seed)
    routers = [*ROUTERS, "cache-aware:balance_abs_threshold=1", "weighted:interval=0.004"]
    schedulers = ["fcfs", "qba:k=2", "hrrn", "least-work:cache_weight=1,fit_weight=3", "shortest-prompt"]
    workload = {"concurrency": int(rng.integers(1, 20)) if rng.random() < 0.3 else None}
    workload["warmup"] = int(rng.integers(len(scenario["workload"]["trace"]))) * (rng.random() < 0.3)
    engine = {"jitter": float(rng.choice([0, 0, 0.3]))}
    if "server" in scenario["engine"] and rng.random() < 0.2:
        engine["max_model_len"] = scenario["engine"]["kv_capacity"] // 2
    return {
        "scenario": "paper",
        "workload": scenario["workload"] | workload,
        "engine": scenario["engine"] | engine,
        "predictor": [{}, {"learned": True}, {"long_by": "size"}][rng.integers(3)],
        "objective": {"measure": str(rng.choice(["wait", "ttft", "latency", "slo"])), "slo": {"ttft": 0.1}},
        "fleet": {
            "replicas": int(rng.choice([2, 3, 9])),
            "router": str(rng.choice(routers)),
            "scheduler": str(rng.choice(schedulers)),
        },
    }


def scenarios(**options):
    return st.integers(0, 2**32).map(lambda seed: random_scenario(seed, **options))


def trace_of(*rows):
    """A workload of (arrival, prompt, response) rows."""
    return {
        "trace": pd.DataFrame(rows, columns=["arrival", "prompt_tokens", "response_tokens"]),
        "max_tokens": None,
    }


def play(env, act, workload_seed=42):
    """Returns the episode's return, its metrics, and its finished requests in arrival order."""
    observation, _ = env.reset(options={"workload_seed": workload_seed})
    total, terminated, finished = 0.0, False, []
    while not terminated:
        observation, reward, terminated, truncated, info = env.step(act(observation))
        assert not truncated
        total += reward
        finished.append(env.unwrapped.view.finished)
    return total, info["metrics"], pd.DataFrame(np.concatenate(finished)).sort_values("id", ignore_index=True)


# It holds about seven of the contexts of `agent_sessions`, and a miss takes ten times as long as a hit.
SMALL_CACHE = {
    **{"server": "vllm", "base_time": 0.01, "time_per_token": 5e-4},
    **{"kv_capacity": 16_000, "token_budget": 512, "protect_cache": 10},
}


def agent_sessions(count=200):
    """Each prompt extends the last. The names look like numbers."""
    rng, turns = np.random.default_rng(0), 10
    turn = np.tile(np.arange(turns), count)
    return pd.DataFrame(
        {
            "session": np.repeat([f"{name:03}" for name in range(count)], turns),
            "prompt_tokens": np.repeat(rng.integers(1500, 2100, count), turns) + 40 * turn,
            "response_tokens": 8,
            "think": rng.uniform(2, 6, len(turn)) * (turn > 0),
        }
    )


def random_sessions(seed, count=24, keeps_responses=True):
    """Some turns have a sub-agent's beside them, and some prompts keep only part of the last."""
    rng, rows, start = np.random.default_rng(seed), [], 0.0
    for session in range(count):
        own = []
        for _ in range(rng.integers(1, 8)):
            last = max((turn for turn, row in enumerate(own) if row["is_parent"]), default=None)
            back = 0 if last is None else len(own) - last
            is_parent = not own or rng.random() < 0.75
            kept = own[last]["prompt_tokens"] + own[last]["response_tokens"] * keeps_responses if back else 0
            kept = kept if rng.random() < 0.8 else int(rng.integers(kept // 16 + 1)) * 16
            for turn in range((last or 0) + 1, len(own) * is_parent):
                own[turn]["joins"] = (len(own) - turn) * int(rng.random() < 0.6)
            own.append(
                {
                    **{"session": f"s{session}", "turn": len(own), "arrival": start, "is_parent": is_parent},
                    **{"after": back, "think": rng.exponential(0.4) * bool(back), "joins": 0},
                    **{"shares_with": back * bool(kept), "shared_tokens": kept},
                    "prompt_tokens": kept + 16 * int(rng.integers(1, 10 if back else 50)),
                    "response_tokens": int(rng.integers(1, 90)),
                }
            )
        rows, start = rows + own, start + rng.exponential(0.5)
    return pd.DataFrame(rows).drop(columns="is_parent")
