"""How well calibrated and estimated servers match measured ones.

Usage: python benchmarks/calibration.py measured|presets LOGS
       python benchmarks/calibration.py step-times|coverage TABLES

LOGS and TABLES are folders with the logs and the ten step tables that docs/measurements.md credits.
"""

import itertools
import os
import tempfile
import time
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import tomli_w
from common import run
from scipy.optimize import least_squares

import qba_gym
from qba_gym._compile import inlined
from qba_gym.baselines import FCFS
from qba_gym.engine.timing import time_for_tokens
from qba_gym.engine.vllm_server import batch, skipping
from qba_gym.scenario import Engine, resolve, step_time
from qba_gym.scenario.timing import COEFFICIENTS
from qba_gym.sizing.estimating import Efficiency, timing_of
from qba_gym.sizing.machines import machine_of
from qba_gym.sizing.memory import cache_in, free_bytes

_KEYS = [
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size"),
]
MODELS = {
    "llama31-8b": dict(zip(_KEYS, ("llama", 32, 4096, 14_336, 32, 8, 128_256), strict=True)),
    "qwen3-32b": dict(zip(_KEYS, ("qwen3", 64, 5120, 25_600, 64, 8, 151_936), strict=True)),
    "llama31-70b": dict(zip(_KEYS, ("llama", 80, 8192, 28_672, 64, 8, 128_256), strict=True)),
}
LIMITS = {"token_budget": 2048, "max_running": 256}
RTX_4090 = {"kv_capacity": 41_408, "gpu": "rtx4090", "model": MODELS["llama31-8b"]}
RTX_PRO = {"max_running": 128, "gpu": "rtxpro6000", "gpus": 2, "model": MODELS["qwen3-32b"]}
CODELLAMA = {
    4096: {"token_budget": 4096, "max_running": 256, "kv_capacity": 40_592},
    64: {"token_budget": 64, "max_running": 32, "kv_capacity": 44_640},
}
# The manual's recipe: the token budget, clients, requests, and mean prompt and response tokens.
RECIPE = [
    (2048, 1, 60, 600, 100),
    (2048, 4, 160, 2000, 150),
    (2048, 128, 1000, 1000, 200),
    (256, 32, 400, 1000, 100),
]


def report(fitted, checked=(), checked_limits=None, **settings):
    began = time.perf_counter()
    fit = qba_gym.calibrate(fitted, **LIMITS | settings)
    print(f"fitted on {', '.join(log.stem for log in fitted)} in {time.perf_counter() - began:.0f} s")
    unseen = {log.stem: fit.check(log, **checked_limits or {}) for log in checked}
    for name, errors in {"itself": fit.errors, **unseen}.items():
        print(f"  {name:20}", "  ".join(f"{key} {error:+.1%}" for key, error in errors.items()))


def measured(folder: Path):
    """The errors of calibrated servers on requests that were not fitted."""

    def rtx(*clients):
        return [folder / f"rtx5070ti/c{count}.json" for count in clients]

    def gb10(*names):
        return [folder / f"gb10/{name.replace('_', '_answers_')}.csv" for name in names]

    qba_gym.simulate(FCFS(), engine={"server": "vllm"}, workload={"requests": 10})  # compiling is not fitting
    report(rtx(1, 4, 16), rtx(2, 8))
    report(gb10("short_c1", "short_c16", "long_c1", "long_c16"), gb10("short_c4", "long_c8"))
    report([folder / "rtx4090_llama31_8b.jsonl"], **RTX_4090)
    report([folder / "rtxpro6000x2_qwen3_32b.jsonl"], **RTX_PRO)
    report([folder / "guidellm_l40s_first40.json"])
    report(rtx(1), rtx(16))

    large, small = (sorted((folder / f"codellama/budget{budget}").glob("*.csv")) for budget in CODELLAMA)
    large = [log for log in large if "run3" not in log.name]  # it begins with a burst
    report(large, small, CODELLAMA[64], shared_prefix=1024, **CODELLAMA[4096])
    both = {
        key: [CODELLAMA[4096][key]] * len(large) + [limit] * len(small)
        for key, limit in CODELLAMA[64].items()
    }
    report(large + small, small, CODELLAMA[64], shared_prefix=1024, **both)


def presets(folder: Path):
    """Fit the shipped vllm-* presets again, and keep the comment at the top of each."""
    at_the_scheduler = {"holdout": 0, "engine": {"request_overhead": 0}}
    for name, logs, settings in (
        ("rtx4090-llama31-8b", "rtx4090_llama31_8b.jsonl", RTX_4090 | at_the_scheduler),
        ("rtxpro6000x2-qwen3-32b", "rtxpro6000x2_qwen3_32b.jsonl", RTX_PRO | at_the_scheduler),
        ("rtx5070ti-qwen25-05b", "rtx5070ti/c*.json", {}),
        ("gb10", "gb10/*.csv", {}),
    ):
        path = Path(qba_gym.__file__).with_name("presets") / f"vllm-{name}.toml"
        comment = "".join(itertools.takewhile(lambda line: line[0] == "#", path.read_text().splitlines(True)))
        scenario = qba_gym.calibrate(sorted(folder.glob(logs)), **LIMITS | settings).scenario
        engine = scenario.engine
        times = {key: float(f"{getattr(engine, key):.4g}") for key in COEFFICIENTS if key != "knee_tokens"}
        sections = {
            "workload": {"max_tokens": "none", "shared_prefix": scenario.workload.shared_prefix},
            "engine": {
                **{key: getattr(engine, key) for key in ("server", *LIMITS, "async_scheduling", "timing")},
                "kv_capacity": resolve(path).engine.kv_capacity,  # recorded or assumed
                **times,
                "fit": engine.fit.model_dump(exclude_defaults=True),
            },
        }
        path.write_text(comment + tomli_w.dumps(sections))


def tables_in(folder):
    for path in sorted(folder.glob("*.csv")):
        gpu, _, model = path.stem.partition("-")
        name, _, count = gpu.replace("rtx", "RTX").partition("x")
        table = pd.read_csv(path)
        chunk, context = table["prefill_tokens"], table["prefill_context"]
        table = table.assign(n=table["decodes"] + chunk, m=table["decode_kv_tokens"] + context)
        machine = machine_of(name, MODELS[model], int(count or 1))
        yield path.stem, machine, table.assign(pairs=chunk * (context + chunk / 2))


def errors_of(timing, table):
    times = step_time(Engine(timing="roofline", **timing), table["n"], table["m"], table["pairs"])
    return (times / table["seconds"] - 1).to_numpy()


def fitted(errors, start):
    """The positive values, by name, that make the errors least."""
    named = lambda logs: dict(zip(start, np.exp(logs).tolist(), strict=True))  # noqa: E731
    found = least_squares(
        lambda logs: np.log1p(errors(named(logs))), np.log([*start.values()]), loss="soft_l1", f_scale=0.05
    )
    return named(found.x)


def efficiency_on(tables):
    def errors(values):
        return np.concatenate(
            [errors_of(timing_of(machine, Efficiency(**values)), table) for _, machine, table in tables]
        )

    names = ["weights", "compute", "kv", "attention", "nvlink", "layer_time"]
    names += ["pcie"] * any(name.startswith("rtxpro6000x") for name, *_ in tables)
    names += ["b200"] * any(name.startswith("b200") for name, *_ in tables)
    found = fitted(errors, {name: getattr(Efficiency(), name) for name in names})
    # Without the one GPU that shows them, PCIe is taken to be like NVLink, and a B200 like the others.
    return Efficiency(**{"pcie": found["nvlink"], "b200": 1.0} | found)


def step_times(folder: Path):
    """The roofline's error on each table, an estimate's, and that of one fitted without the table's GPU."""
    tables = list(tables_in(folder))
    print("on all:", {name: f"{value:.2g}" for name, value in efficiency_on(tables)._asdict().items()})
    print(
        "median errors: of the form; of the estimate; of one without that GPU, and its bias; true over "
        "estimated times"
    )
    for name, machine, table in tables:
        own = fitted(lambda timing, table=table: errors_of(timing, table), timing_of(machine))
        estimated = timing_of(machine, efficiency_on([each for each in tables if each[1].gpu != machine.gpu]))
        form, left_out = errors_of(own, table), errors_of(estimated, table)
        shipped = errors_of(timing_of(machine), table)
        ratios = " ".join(f"{own[key] / estimated[key]:.2f}" for key in own)
        print(
            f"{name:24} {np.median(abs(form)):.1%}  {np.median(abs(shipped)):5.1%}  "
            f"{np.median(abs(left_out)):5.1%} {np.median(left_out):+6.1%}  {ratios}"
        )


def use_curves(curves):
    """From now on an engine whose knee is 10⁸ + i takes curve i's time for a batch's tokens."""

    @inlined
    def from_curve(config, tokens):
        if config.knee_tokens >= 1e8:
            return curves[int(config.knee_tokens - 1e8), tokens]
        return time_for_tokens(config, tokens)

    batch.time_for_tokens = skipping.time_for_tokens = from_curve


def true_server(index, machine, table):
    """The table's own times for a batch's tokens, and the attention that its other rows add."""
    timing = fitted(lambda timing: errors_of(timing, table), timing_of(machine))
    alone = table[table["m"] == 0].sort_values("n")
    dense = alone["seconds"] - timing["time_per_pair"] * alone["pairs"]
    limits = {
        "server": "vllm",
        "max_running": 256,
        "kv_capacity": cache_in(machine, free_bytes(machine)).tokens,
    }
    engine = limits | timing | {"knee_tokens": 1e8 + index, "request_overhead": 0.01}
    return engine, np.interp(np.arange(2049), alone["n"], dense)


def lengths(random, count, prompt, response):
    tokens = (random.integers(mean // 10, mean * 19 // 10, count) for mean in (prompt, response))
    return pd.DataFrame(dict(zip(("prompt_tokens", "response_tokens"), tokens, strict=True)))


def recipe_logs(engine, recipe, random):
    """Each batch's time varies by 5%, and each answer reaches its client up to a few milliseconds late."""
    for budget, clients, count, *means in recipe:
        workload = {"trace": lengths(random, count, *means), "concurrency": clients, "max_tokens": None}
        noisy = engine | {"token_budget": budget, "jitter": 0.05}
        log = qba_gym.simulate(FCFS(), int(random.integers(10**6)), engine=noisy, workload=workload).requests
        yield log.assign(
            **{name: log[name] + random.normal(0, 0.001, count) for name in ("first_token", "finish")}
        )


def coverage(folder: Path):
    """How often the 95% interval holds the capacity of a simulated server with a table's own times.

    Each server is estimated, measured by the manual's recipe, and measured at a budget of 2,048 alone.
    """
    os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp()  # the engine that it compiles must not be kept
    numba.config.reload_config()
    tables = list(tables_in(folder))
    servers = [true_server(index, *each[1:]) for index, each in enumerate(tables)]
    use_curves(np.array([curve for _, curve in servers]))
    rows = []
    for index, ((name, machine, _), (engine, curve)) in enumerate(zip(tables, servers, strict=True)):
        limits = {key: engine[key] for key in ("max_running", "kv_capacity")}
        random, slo = np.random.default_rng(100 + index), {"ttft": 10 * curve[2048], "tpot": 4 * curve[16]}
        traffic = {
            "trace": lengths(random, 24_000, 1200, 150),
            "rate": 1,
            "requests": 1000,
            "max_tokens": None,
        }

        def capacity(scenario, budget, split, slo=slo, traffic=traffic, limits=limits):
            settings = {"engine": limits | {"token_budget": budget}, "workload": traffic | {"split": split}}
            return qba_gym.capacity(FCFS(), scenario=scenario, objective={"slo": slo}, **settings)

        truth = {
            budget: capacity(resolve(engine=engine), budget, (0.25, 1)).rate for budget in (256, 512, 2048)
        }
        gpu, model = dict(machine.gpu), MODELS[name.partition("-")[2]]
        scenarios = {"estimate": qba_gym.estimate(gpu, model, machine.gpus)}
        for kind, recipe in (("two budgets", RECIPE), ("one budget", [(2048, *each[1:]) for each in RECIPE])):
            logs, budgets = list(recipe_logs(engine, recipe, random)), [each[0] for each in recipe]
            scenarios[kind] = qba_gym.calibrate(logs, token_budget=budgets, **limits).scenario
        for kind, scenario in scenarios.items():
            for budget, true in truth.items():
                found = capacity(scenario, budget, (0, 0.25))
                rate, width = found.rate or 0, (found.high - found.low) / 2 / true
                rows.append((kind, budget, found.low <= true <= found.high, abs(rate / true - 1), width))
                print(
                    f"{name} {kind} {budget}: {true:.3g}, found {rate:.3g} [{found.low:.3g}, "
                    f"{found.high:.3g}]",
                )
    table = pd.DataFrame(rows, columns=["kind", "budget", "held", "error", "half_width"]).groupby(
        ["kind", "budget"]
    )
    print(table.agg({"held": "sum", "error": ["median", "max"], "half_width": "median"}).round(3))


if __name__ == "__main__":
    run(__doc__, measured, presets, step_times, coverage)
