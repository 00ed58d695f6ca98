"""Servers that are estimated from a GPU's figures and a model's config."""

import importlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scenarios import LLAMA_8B

import qba_gym
from qba_gym._checks import InputError
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve, step_time
from qba_gym.scenario.engine import Hardware
from qba_gym.sizing.estimating import timing_of
from qba_gym.sizing.gpus import FULL_NAMES
from qba_gym.sizing.machines import machine_of
from qba_gym.sizing.memory import GIB, cache_in, free_bytes

H100 = {"tflops": 989, "bandwidth": 3350, "memory": 79.19}
MIXTRAL = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
GEMMA_3 = {
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 62, "sliding_window": 1024}
    | {"hidden_size": 5376, "intermediate_size": 21_504, "head_dim": 128}
    | {
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    },
}


def quantised(model=LLAMA_8B, **settings):
    return model | {"quantization_config": settings}


def compressed(kind, bits, inputs=None, group=None, **settings):
    scheme = {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, "group_size": group}}
    scheme["input_activations"] = inputs and {"type": kind, "num_bits": inputs}
    return quantised(quant_method="compressed-tensors", config_groups={"group_0": scheme}, **settings)


@pytest.fixture
def configs(shared):
    return shared / "models/models"


@pytest.fixture
def faults(shared):
    return shared / "faults/third"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("models")


@pytest.mark.filterwarnings("ignore:this server is an estimate")
def test_estimates_are_near_measured_servers(benchmark, shared):
    errors = benchmark.with_errors(benchmark.rows_in(shared / "models")[::3])
    assert errors["model"].nunique() == 6
    assert errors["tpot"].abs().median() <= 0.12
    assert errors["ttft"].abs().median() <= 0.2
    assert errors["tpot"].abs().groupby(errors["model"]).median().max() <= 0.35


def test_caches_are_near_those_that_vllm_logged(benchmark, shared):
    errors = benchmark.cache_errors(shared / "models").query("model != 'llama-4-scout'")
    assert len(errors) == 13
    assert errors["tokens"].abs().max() <= 0.06


@pytest.mark.parametrize(
    ("table", "gpu", "gpus", "shape", "most"),
    [
        ("h100-llama31-8b", "h100", 1, {}, 0.06),
        ("b200-llama31-8b", "b200", 1, {}, 0.06),
        (
            "h100x4-llama31-70b",
            "h100",
            4,
            {
                "num_hidden_layers": 80,
                "hidden_size": 8192,
                "intermediate_size": 28_672,
                "num_attention_heads": 64,
            },
            0.15,
        ),
    ],
)
def test_an_estimate_is_near_the_measured_steps(shared, table, gpu, gpus, shape, most):
    table = pd.read_csv(shared / f"vllm-runs/steps/{table}.csv")
    chunk, context = table["prefill_tokens"], table["prefill_context"]
    batches = table["decodes"] + chunk, table["decode_kv_tokens"] + context, chunk * (context + chunk / 2)
    times = step_time(qba_gym.estimate(gpu, LLAMA_8B | shape, gpus).engine, *batches)
    assert np.median(abs(times / table["seconds"] - 1)) < most


def test_the_caches_range_holds_one_that_an_older_vllm_recorded():
    sizes = [each.kv_capacity for each in qba_gym.estimate("rtx4090", LLAMA_8B).engine.fit.rivals]
    assert min(sizes) < 41_408 < max(sizes)


def test_the_cache_takes_all_the_memory_less_vllms_margins():
    # At a share of 0.95 its log has 58.11 GiB of cache, 0.51 at the start, 0.91 of graphs and a peak of 1.89.
    left = 58.11 + 0.05 * 79.19 - 0.51 - 0.91 - 0.75 * 1.89
    assert qba_gym.estimate("h100", LLAMA_8B).engine.kv_capacity == pytest.approx(left * 8192, rel=0.005)


def test_a_model_that_nearly_fills_two_gpus_has_a_small_cache():
    shape = {"model_type": "qwen2", "num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64}
    model = LLAMA_8B | shape | {"intermediate_size": 29_568, "vocab_size": 152_064}
    # Its weights take 67.7 GiB of each GPU, and the logs of two H100s have 2.06 and 2.21 beside them.
    assert free_bytes(machine_of("h100", model, 2), 0.95) / GIB == pytest.approx(3.26, rel=0.06)
    assert 15_000 < qba_gym.estimate("h100", model, 2).engine.kv_capacity < 25_000


@pytest.mark.parametrize(
    ("gpu", "limits"),
    [
        ("RTX 4090", (2048, 256)),
        ("a100", (2048, 256)),
        ("H100", (8192, 1024)),
        ("b200", (16_384, 1024)),
        ({"tflops": 312, "bandwidth": 2039, "memory": 80}, (2048, 256)),
        ({"tflops": 312, "bandwidth": 1935, "memory": 80}, (2048, 256)),
        ({"tflops": 100, "bandwidth": 273, "memory": 119}, (2048, 256)),  # a GB10
        ({"tflops": 148, "bandwidth": 4000, "memory": 96}, (8192, 1024)),  # an H20
    ],
)
def test_an_estimate_has_vllms_defaults_for_its_gpu(gpu, limits):
    engine = qba_gym.estimate(gpu, LLAMA_8B).engine
    assert (engine.token_budget, engine.max_running) == limits


def test_a_card_goes_by_the_name_that_nvidia_smi_prints(faults):
    *known, unknown = (faults / "gpu_names.txt").read_text().splitlines()
    names = [machine_of(name, LLAMA_8B, 1).hardware.gpu for name in (*known, *FULL_NAMES.values())]
    assert names == ["h100", "a100", "a100-pcie-40gb", "h100-nvl", "a10g", "l4", *FULL_NAMES]
    with pytest.raises(InputError, match="give its figures") as error:
        qba_gym.estimate(unknown, LLAMA_8B)
    assert "Did you mean" not in str(error.value)


def test_more_gpus_hold_more_and_three_figures_stand_for_a_name():
    one, two = (qba_gym.estimate("h100", LLAMA_8B, gpus).engine for gpus in (1, 2))
    assert two.kv_capacity > 2 * one.kv_capacity
    assert one.base_time / 2 < two.base_time < one.base_time
    named, figured = (qba_gym.estimate(gpu, quantised(quant_method="fp8")).engine for gpu in ("h100", H100))
    assert figured.model_dump(exclude={"hardware"}) == named.model_dump(exclude={"hardware"})


@pytest.mark.parametrize(
    ("model", "size", "speedups"),
    [
        (quantised(quant_method="fp8"), 1, (1, 2, 2)),
        (quantised(quant_method="modelopt", quant_algo="NVFP4"), 0.5625, (1, 1, 4)),
        (quantised(quant_method="awq", bits=4, group_size=128), 0.5 + 2 / 128, (1, 1, 1)),
        (quantised(quant_method="gptq", bits=8, group_size=-1), 1, (1, 1, 1)),
        (compressed("float", 8), 1, (1, 1, 1)),
        (compressed("float", 8, inputs=8), 1, (1, 2, 2)),
        (compressed("float", 4, inputs=4, group=16), 0.5625, (1, 1, 4)),
        (compressed("float", 4, group=32), 0.53125, (1, 1, 1)),
        (compressed("int", 8, inputs=8), 1, (2, 2)),
        (compressed("int", 4, group=32), 0.5625, (1, 1, 1)),
    ],
)
def test_a_format_has_its_size_and_is_faster_only_where_the_gpu_computes_in_it(model, size, speedups):
    embeddings = 2 * 128_256 * 4096
    for gpu, speedup in zip(("a100", "h100", "b200"), speedups, strict=False):
        plain, machine = machine_of(gpu, LLAMA_8B, 1), machine_of(gpu, model, 1)
        assert machine.weight_bytes == pytest.approx(
            size * (plain.model.weights - embeddings) + 2 * embeddings
        )
        assert machine.floors["time_per_token"] == pytest.approx(plain.floors["time_per_token"] / speedup)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"ignore": ["re:.*mlp.*"]}, 32),
        ({"exclude_modules": ["model.layers.1.mlp*", "model.layers.2.mlp"]}, 2),
        ({"modules_to_not_convert": ["model.layers.*.mlp"]}, 32),
        ({"ignored_layers": ["model.layers.1.mlp.down_proj", "gate", "visual.layers.2.mlp.down_proj"]}, 1),
        ({"dynamic": {"-:.*mlp.*": {}}}, 32),
    ],
)
def test_ignored_modules_keep_16_bits(settings, layers):
    whole, part = (machine_of("h100", quantised(quant_method="fp8", **each), 1) for each in ({}, settings))
    assert part.weight_bytes - whole.weight_bytes == layers * 3 * 4096 * 14_336


@pytest.mark.parametrize("file", ["", "config.json"])
def test_quantisation_beside_the_config_is_read(faults, file):
    machine = machine_of("rtx4090", faults / "fp8_beside" / file, 1)
    assert machine.weight_bytes / GIB == pytest.approx(13, abs=0.2)
    assert qba_gym.estimate("rtx4090", faults / "fp8_beside" / file).engine.hardware.kv_dtype == "fp8"


def test_an_fp8_cache_holds_twice_the_tokens_and_is_read_in_half_the_time():
    plain, fp8 = (qba_gym.estimate("h100", LLAMA_8B, kv_dtype=each).engine for each in ("auto", "fp8"))
    assert fp8.kv_capacity == pytest.approx(2 * plain.kv_capacity, abs=16)
    assert fp8.time_per_kv_token == pytest.approx(plain.time_per_kv_token / 2, rel=1e-3)


def test_a_mixture_reads_only_the_experts_that_its_batch_uses():
    mixture, dense = machine_of("h100", MIXTRAL, 2), machine_of("h100", LLAMA_8B, 2)
    assert mixture.floors["expert_time"] == pytest.approx(2 * 32 * 8 * 3 * 4096 * 14_336 / 2 / 3350e9)
    assert mixture.floors["base_time"] < dense.floors["base_time"]
    assert dense.expert_share is None
    assert "expert_time" not in dense.floors | timing_of(dense)
    engine = qba_gym.estimate("h100", MIXTRAL, 2).engine
    assert {each.expert_share for each in (engine, *engine.fit.rivals)} == {0.25}
    assert min(each.expert_time for each in engine.fit.rivals) < engine.expert_time
    assert step_time(engine, 16) > 2 * step_time(engine, 1)


def test_every_gpu_holds_latent_attentions_whole_cache(configs):
    assert {machine_of("b200", configs / "kimi-k2.5-int4", gpus).kv_bytes for gpus in (4, 8)} == {
        61 * 576 * 2
    }


def test_layers_with_a_short_window_take_no_room_as_a_request_grows(configs):
    logged = 2_591_776  # which counts both halves of the layers
    machine = machine_of("h100", configs / "gpt-oss-20b", 2)
    assert cache_in(machine, free_bytes(machine, 0.9)).tokens == pytest.approx(2 * logged, rel=0.06)
    with pytest.warns(UserWarning, match="windows of 1,024"):
        engine = qba_gym.estimate("h100", GEMMA_3).engine
    assert engine.max_running == engine.kv_capacity * 10 // (62 * 1024)
    assert engine.hardware.context == 131_072


def test_a_hybrids_cache_holds_the_requests_that_vllm_logged(configs):
    cache = cache_in(machine_of("h100", configs / "qwen3.5-35b-a3b", 1, "fp8"), 5.98 * GIB)
    request = -(-131_072 // cache.block) * cache.block + cache.fixed
    assert (cache.block, round(cache.tokens / request, 2)) == (2096, 4.33)

    machine = machine_of("h100", configs / "qwen3.5-27b", 1)
    cache = cache_in(
        machine, 290_864 * 4 * machine.kv_bytes, prefix_caching=False
    )  # logged for one group of 4
    request = -(-32_768 // cache.block) * cache.block + cache.fixed
    assert (cache.block, cache.tokens / request) == (784, pytest.approx(33.04, rel=0.003))


def test_a_hybrid_runs_no_more_requests_than_have_room_for_their_states(configs):
    with pytest.warns(UserWarning, match="no hybrid model was timed"):
        engine = qba_gym.estimate("h100", configs / "qwen3.5-27b").engine
    assert (engine.block_size, engine.max_running) == (784, engine.kv_capacity // (7 * 784))
    assert min(each.kv_capacity for each in engine.fit.rivals) < engine.kv_capacity / 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_published_config_gives_a_server_that_runs_and_is_saved_whole(configs, tmp_path):
    folders = sorted(configs.iterdir())
    assert len(folders) >= 19
    for folder in folders:
        server = qba_gym.estimate("h200", folder, 8 if folder.name.startswith(("kimi", "qwen3.5-397")) else 2)
        server.save(tmp_path / f"{folder.name}.toml")
        assert resolve(tmp_path / f"{folder.name}.toml") == server
        run = qba_gym.simulate(FCFS(), scenario=server, workload={"requests": 20})
        assert run.requests["finish"].notna().all()


@pytest.mark.parametrize(("folder", "context"), [("rope_dynamic", 65_536), ("rope_linear", 16_384)])
def test_scaled_rope_lengthens_the_context(faults, folder, context):
    engine = qba_gym.estimate("h100", faults / folder).engine
    assert engine.max_model_len == engine.hardware.context == context


def test_a_context_that_the_cache_may_not_hold_is_only_remembered(faults):
    engine = qba_gym.estimate("rtx4090", faults / "long_context").engine
    assert (engine.max_model_len, engine.hardware.context) == (None, 131_072)


def test_a_servers_file_remembers_its_hardware(cli, faults):
    model = faults / "needs_two_gpus"
    assert "no room for a KV cache" in cli("estimate", "--gpu", "a100", "--model", model).stderr
    cli(
        "estimate",
        "--gpu",
        "A100",
        "--gpus",
        2,
        "--kv-dtype",
        "fp8",
        "--model",
        model,
        "--out",
        "server.toml",
    )
    assert resolve("server.toml").engine.hardware == Hardware(
        gpu="a100", gpus=2, kv_dtype="fp8", context=16_384
    )


def test_a_model_is_named_only_as_vllm_could_load_it(tmp_path):
    def name_of(model):
        return machine_of("h100", model, 1).hardware.model

    published = LLAMA_8B | {"_name_or_path": "meta-llama/Llama-3.1-8B"}
    (tmp_path / "config.json").write_text(json.dumps(published))
    assert name_of(tmp_path) == "meta-llama/Llama-3.1-8B"
    assert name_of(quantised(published, quant_method="fp8")) is None
    assert {name_of(LLAMA_8B | {"_name_or_path": each}) for each in ("/opt/llama", "./llama", "")} == {None}
    (tmp_path / "model.safetensors").touch()
    assert name_of(tmp_path) == name_of(tmp_path / "config.json") == str(tmp_path)


@pytest.mark.parametrize(
    ("gpu", "model", "message"),
    [
        ("a100", quantised(quant_method="fp8"), "no fast FP8 kernels"),
        (H100 | {"tflops": 500}, quantised(quant_method="fp8"), "give its capability"),
        ("h100", LLAMA_8B | {"model_type": "mistral"}, "attend to every token"),
    ],
)
def test_what_was_never_measured_is_said_to_be_assumed(cli, tmp_path, gpu, model, message):
    with pytest.warns(UserWarning, match=message):
        qba_gym.estimate(gpu, model)
    (tmp_path / "config.json").write_text(json.dumps(model))
    typed = gpu if isinstance(gpu, str) else ",".join(f"{key}={value}" for key, value in gpu.items())
    printed = json.loads(cli("estimate", "--gpu", typed, "--model", ".", "--json").stdout)
    assert message in printed["warnings"][-1]


LATENT = MIXTRAL | {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": LLAMA_8B | {"model_type": "falcon"}}, "model_type 'falcon'"),
        ({"model": LLAMA_8B | {"model_type": "nemotron_h", "mamba_num_heads": 128}}, "Mamba"),
        ({"model": LATENT | {"model_type": "deepseek_v32", "index_topk": 2048}}, "sparse attention"),
        ({"model": LLAMA_8B | {"num_experts": 8}}, "llama model with experts"),
        ({"model": LLAMA_8B | {"layer_types": ["conv"] * 32}}, "'conv' layers"),
        ({"model": LLAMA_8B | {"layer_types": ["full_attention"]}}, "1 layer_types for 32 layers"),
        ({"model": MIXTRAL | {"num_experts_per_tok": 9}}, "num_experts_per_tok"),
        ({"model": quantised(bits=4)}, "no quant_method"),
        ({"model": quantised(quant_method="bitsandbytes")}, "'bitsandbytes'"),
        ({"model": quantised(quant_method="gptq", bits=3)}, "3-bit integers"),
        ({"model": quantised(quant_algo="MIXED_PRECISION")}, "MIXED_PRECISION"),
        ({"model": quantised(quant_algo="NVFP4", kv_cache_quant_algo="NVFP4")}, "KV cache in NVFP4"),
        ({"model": quantised(quant_method="fp8", ignore=["re:("])}, "cannot read the pattern"),
        ({"model": compressed("int", 4, sparsity_config={"format": "sparse-24-bitmask"})}, "sparse weights"),
        ({"model": LLAMA_8B | {"quantization_config": "fp8"}}, "must be a table"),
        ({"model": compressed("int", 8, inputs=8), "gpu": "b200"}, "no INT8 arithmetic"),
        ({"model": LATENT, "gpu": "a100", "kv_dtype": "fp8"}, "capability 8.9"),
        ({"model": quantised(quant_method="fp8", weight_block_size=[128, 128]), "gpus": 32}, "blocks of FP8"),
        ({"model": LLAMA_8B | {"hidden_size": "wide"}}, "hidden_size"),
        ({"model": {"model_type": "llama"}}, "has no num_hidden_layers"),
        ({"model": LLAMA_8B | {"num_hidden_layers": 320}}, "no room for a KV cache"),
        ({"model": "meta-llama/Llama-3.1-8B"}, "download the model's config.json"),
        ({"gpu": "h1000"}, "h100"),
        ({"gpu": {"tflops": 100}}, "bandwidth"),
        ({"gpu": H100 | {"memory": 24_576}}, "memory is in GiB"),
        ({"gpu": H100 | {"tflops": 989_000}}, "tflops is in 10.12 operations"),
        ({"gpu": H100 | {"link": 0.45}}, "link is in GB/s"),
        ({"gpu": H100 | {"bandwidth": 3.35}}, "bandwidth is in GB/s"),
        ({"gpus": 3}, "cannot split 32 heads"),
        ({"gpus": 0}, "gpus must be"),
        ({"kv_dtype": "int4"}, "auto, fp8"),
    ],
)
def test_what_cannot_be_estimated_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        qba_gym.estimate(**{"gpu": "h100", "model": LLAMA_8B} | change)


def test_the_command_saves_an_estimate_whose_doubt_reaches_a_capacity(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-8-sig")
    assert "an estimate" in cli("estimate", "--gpu", "l40s", "--model", ".", "--out", "server.toml").stdout
    assert resolve("server.toml") == qba_gym.estimate("l40s", LLAMA_8B)
    settings = {"workload": {"requests": 300}, "objective": {"slo": {"ttft": 1}}}
    with pytest.warns(UserWarning, match="estimate"):
        found = qba_gym.capacity(FCFS(), seeds=range(3), scenario="server.toml", **settings)
    assert found.interval_covers == ("traffic", "estimate")
    assert found.low * 1.25 < found.rate < found.high / 1.25
