"""A mixture of experts' batch times, fitting them, and the flags that start a server as it was simulated."""

import shlex

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym.agents.serving import limit_flags
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve, step_time

MIXTURE = {
    **{
        "server": "vllm",
        "timing": "roofline",
        "base_time": 0.004,
        "time_per_token": 2e-5,
        "request_overhead": 0.003,
    },
    **{"expert_time": 0.03, "expert_share": 0.0625, "kv_capacity": 400_000, "prefix_caching": False},
}


@pytest.mark.parametrize("clients", [1, 8, 200])
def test_a_batch_reads_the_experts_that_its_tokens_are_routed_to(clients):
    trace = pd.DataFrame({"arrival": np.zeros(clients), "prompt_tokens": 4, "response_tokens": 500})
    run = qba_gym.simulate(FCFS(), engine=MIXTURE, workload={"trace": trace})
    reading = 0.004 + 0.03 * (1 - (15 / 16) ** clients)
    expected = (reading**1.5 + (2e-5 * clients) ** 1.5) ** (2 / 3)
    assert run.metrics["mean_tpot"] == pytest.approx(expected)
    assert step_time(resolve(engine=MIXTURE).engine, clients) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:these logs cannot determine", "ignore:.*calibrat")
def test_calibration_finds_the_experts_time_from_small_batches(monkeypatch):
    monkeypatch.setattr("qba_gym.sizing.fitting._MAX_EVALUATIONS", 6000)

    def log(clients):
        workload = {"concurrency": clients, "requests": 12 * clients, "max_tokens": 400}
        return qba_gym.simulate(FCFS(), engine=MIXTURE, workload=workload).requests

    known = {"prefix_caching": False, "async_scheduling": True, "expert_share": 0.0625}
    fit = qba_gym.calibrate(
        [*map(log, (1, 4, 16))], token_budget=2048, concurrency=[1, 4, 16], engine=known, gpus=2
    )
    assert fit.engine.expert_time == pytest.approx(0.03, rel=0.1)
    assert abs(fit.check(log(64), concurrency=64)["mean_tpot"]) < 0.1
    assert (fit.scenario.engine.expert_time, fit.scenario.engine.hardware.gpus) == (fit.engine.expert_time, 2)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ({}, "--max-model-len auto"),
        ({"max_model_len": 9000, "hardware": {"context": 8192}}, "--max-model-len 8192"),
        ({"block_size": 64}, "--block-size 64"),
        ({"prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"async_scheduling": False}, "--no-async-scheduling"),
        ({"hardware": {"gpus": 2, "kv_dtype": "fp8"}}, "--tensor-parallel-size 2 --kv-cache-dtype fp8"),
    ],
)
def test_each_setting_that_is_not_vllms_default_is_a_flag(engine, flags, tmp_path):
    resolve(engine={"server": "vllm", **engine}).save(tmp_path / "server.toml")
    assert flags in shlex.join(limit_flags(resolve(tmp_path / "server.toml").engine))
    assert len(limit_flags(resolve(engine={"server": "vllm"}).engine)) == 6
