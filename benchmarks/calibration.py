"""Calibration on public logs. Usage: python benchmarks/calibration.py measured|presets FOLDER

FOLDER has the logs that docs/measurements.md credits. `measured` gives the errors on requests that were not
fitted. `presets` fits the shipped vllm-* presets again, and keeps the comment at the top of each.
"""

import itertools
import sys
import time
import warnings
from pathlib import Path

import tomli_w

import qba_gym
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve
from qba_gym.scenario.timing import COEFFICIENTS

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


def report(fitted, checked=(), checked_limits=None, **settings):
    began = time.perf_counter()
    fit = qba_gym.calibrate(fitted, **LIMITS | settings)
    print(f"fitted on {', '.join(log.stem for log in fitted)} in {time.perf_counter() - began:.0f} s")
    unseen = {log.stem: fit.check(log, **checked_limits or {}) for log in checked}
    for name, errors in {"itself": fit.errors, **unseen}.items():
        print(f"  {name:20}", "  ".join(f"{key} {error:+.1%}" for key, error in errors.items()), flush=True)


def measured(folder):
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
    report(gb10("short_c4", "long_c16"), gb10("short_c1"))
    report(rtx(4), rtx(16))
    report(rtx(1), rtx(16))

    large, small = (sorted((folder / f"codellama/budget{budget}").glob("*.csv")) for budget in CODELLAMA)
    large = [log for log in large if "run3" not in log.name]  # it begins with a burst
    report(large, small, CODELLAMA[64], shared_prefix=1024, **CODELLAMA[4096])
    both = {
        key: [CODELLAMA[4096][key]] * len(large) + [limit] * len(small)
        for key, limit in CODELLAMA[64].items()
    }
    report(large + small, small, CODELLAMA[64], shared_prefix=1024, **both)


def presets(folder):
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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"measured": measured, "presets": presets}[sys.argv[1]](Path(sys.argv[2]))
