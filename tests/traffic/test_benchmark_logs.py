"""Logs are read with their tool's own units and meanings, or refused with the real cause."""

import json

import numpy as np
import pandas as pd
import pytest

from qba_gym import TraceError, calibrate, load_trace
from qba_gym.scenario import Workload, resolve
from qba_gym.traffic.traces import shared as cache
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace
from qba_gym.traffic.traces.timings import as_measured

HEADER = "arrival,prompt_tokens,response_tokens\n"


@pytest.fixture
def faults(shared):
    return shared / "faults"


@pytest.fixture
def saved(tmp_path):
    def save(document):
        (tmp_path / "log.json").write_text(json.dumps(document))
        return tmp_path / "log.json"

    return save


def measured(source, **options):
    run = as_measured(read_trace(source, Options(**options), timings=True))
    return run, *(run.columns[name] - run.columns["arrival"] for name in ("first_token", "finish"))


def turns(times, **more):
    return pd.DataFrame({"timestamp": times, "input_length": 9, "output_length": 5, **more})


def test_the_decimal_option_reaches_clean_files(faults):
    trace = load_trace(faults / "thousands_in_ms.tsv", decimal=",", time_unit="ms")
    assert trace["arrival"].tolist() == [0, 0.75, 1.5, 2.25]


def test_seconds_under_mooncakes_names_are_questioned(faults):
    path = faults / "vllm_timed_trace_seconds.jsonl"
    with pytest.raises(TraceError, match="time_unit"):
        load_trace(path)
    assert load_trace(path, time_unit="s")["arrival"].max() == pytest.approx(35.819)
    assert read_trace(path, Options(time_unit="s"), hashes=True).hashes.tokens is None
    assert load_trace(turns([0, 250.5], hash_ids=[[1], [2]]))["arrival"].max() == 0.2505
    with pytest.warns(UserWarning, match="time_unit"):
        load_trace(turns(np.arange(200) // 4))


def test_later_turns_include_earlier_ones(faults):
    with pytest.warns(UserWarning, match="2 later turns"):
        trace = load_trace(faults / "aiperf_multi_turn_timestamps.jsonl")
    assert trace["prompt_tokens"].tolist() == [500, 640, 780]
    log = turns(range(5), session_id=["a", None, "b", None, "a"], hash_ids=[[1], [2], [3], [4], [5]])
    mixed = read_trace(log, Options(), hashes=True)
    assert mixed.columns["prompt_tokens"].tolist() == [9, 9, 9, 9, 23]
    assert mixed.hashes.ids.tolist() == [1, 2, 3, 4, 1]


def test_a_closed_loop_is_named_and_gives_its_offered_arrivals(faults, shared):
    path = faults / "vllm_max_concurrency_queue.json"
    with pytest.warns(UserWarning, match="closed loop"):
        trace = load_trace(path)
    assert list(trace) == ["arrival", "prompt_tokens", "response_tokens"]
    assert trace["arrival"].max() == pytest.approx(1.15)
    run, ttft, _ = measured(path)
    assert (run.clients, run.columns["arrival"][-1], ttft.mean()) == pytest.approx((1, 5.75, 0.21))
    assert measured(shared / "vllm-runs/rtx5070ti/c4.json")[0].clients == 4
    assert measured(shared / "vllm-runs/guidellm_l40s_first40.json")[0].clients == 1


def test_rounded_epochs_warn(faults):
    with pytest.warns(UserWarning, match="spreadsheet"):
        load_trace(faults / "epoch_sci.csv")


def test_a_status_of_success_is_no_failure(faults):
    assert len(load_trace(faults / "status.csv")) == 4


@pytest.mark.parametrize("name", ["aiperf_flattened_ns_and_ms.csv", "guidellm_rows_s_and_ms.csv"])
def test_durations_have_their_own_unit(faults, name):
    frame = pd.read_csv(faults / name)
    ttft, latency = (frame.filter(regex=f"{word}(?!.unit)").columns[0] for word in ("first_token", "latency"))
    frame["sent"] = frame.filter(like="start")
    named = {"arrival": "sent", "ttft": ttft, "latency": latency}
    for _, ttfts, latencies in (
        measured(faults / name),
        measured(
            frame.assign(p=200, r=40),
            columns=named | {"prompt_tokens": "p", "response_tokens": "r"},
            time_unit="ns" if "ns" in name else "s",
        ),
    ):
        assert (ttfts.mean(), latencies.mean()) == pytest.approx((0.05, 0.9))


@pytest.mark.parametrize(("unit", "step"), [("ns", 10**9), ("s", 1)])
def test_durations_in_an_unstated_unit_are_refused_with_a_remedy_that_works(unit, step):
    log = pd.DataFrame(
        {"arrival": [0, step], "prompt_tokens": 9, "response_tokens": 40, "ttft": 50, "latency": 900}
    )
    with pytest.raises(TraceError, match="ttft_ms"):
        measured(log, time_unit=unit)
    renamed = log.rename(columns={"ttft": "ttft_ms", "latency": "Latency (ms)"})
    assert measured(renamed, time_unit=unit)[2] == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("vllm_append_result.json", r"2 runs \(of 24, 24 requests\).*json#2"),
        ("sglang_two_runs.jsonl", r"2 runs \(of 24, 24 requests\).*jsonl#2"),
        ("vllm_append_result.json#3", "no run 3"),
        ("status.csv#2", "no run 2"),
        ("vllm_before_start_times.json", "detailed, but has no start times"),
        ("sglang_one_run.jsonl", "detailed, but has no start times"),
        ("vllm_not_detailed.json", "--save-detailed"),
    ],
)
def test_a_refusal_names_the_real_cause(faults, name, cause):
    with pytest.raises(TraceError, match=cause):
        load_trace(faults / name)
    if not cause.startswith("2 runs"):  # to calibration, each of those is a log
        with pytest.raises(TraceError, match=cause):
            calibrate(faults / name, token_budget=2048, max_running=256)


@pytest.mark.parametrize("name", ["vllm_append_result.json", "sglang_two_runs.jsonl"])
def test_each_run_of_a_file_can_be_chosen(faults, name):
    for run in (1, 2):
        trace = cache.open_trace(Workload(trace=f"{faults / name}#{run}", rate=4))
        assert (len(trace.columns["arrival"]), trace.notes) == (24, [])


def test_a_request_without_a_first_token_is_dropped_from_a_measured_run(faults):
    run, ttft, _ = measured(faults / "vllm_zero_ttft.json")
    assert (len(ttft), run.notes) == (23, ["dropped 1 of 24 requests that have no timings"])


@pytest.mark.parametrize(
    ("name", "rows", "prompts", "responses", "mean_ttft"),
    [
        ("faults/inference_perf_per_request.json", 24, 4800, 72, 0.1),
        ("vllm-runs/guidellm_l40s_first40.json", 40, 7960, 4200, 0.22215),
        ("vllm-runs/aiperf_profile_export.jsonl", 10, 1000, 2000, 0.039),
    ],
)
def test_each_tools_output_is_a_trace_and_a_measured_run(shared, name, rows, prompts, responses, mean_ttft):
    columns = read_trace(shared / name, Options()).columns
    assert [len(columns["arrival"]), *(columns[role].sum() for role in list(columns)[1:])] == [
        rows,
        prompts,
        responses,
    ]
    run, ttft, _ = measured(shared / name)
    assert run.columns["arrival"].tolist() == columns["arrival"].tolist()
    assert ttft.mean() == pytest.approx(mean_ttft, abs=1e-5)


@pytest.mark.parametrize("blank", ["", "NaN", "n/a", None])
def test_a_request_with_a_blank_ttft_is_load_and_one_with_no_end_is_dropped(blank):
    log = turns([0, 9, 18], ttft=["50", blank, blank], latency=["900", "900", blank])
    np.testing.assert_array_equal(measured(log)[1], [0.05, np.nan])


def test_a_first_token_within_rounding_of_the_end_was_not_streamed():
    log = turns(range(5), ttft=[50, 900, 899, 901, 900], latency=900, output_length=[40, 40, 40, 40, 1])
    np.testing.assert_allclose(measured(log)[1], [0.05, np.nan, np.nan, np.nan, 0.9])


def test_inference_perf_with_failed_and_unstreamed_requests(saved):
    def request(start, times, error=None):
        response = None if error else {"output_tokens": 2, "output_token_times": times}
        info = {"request_metrics": {"text": {"input_tokens": 9}}, "response_metrics": response}
        return {"start_time": start, "end_time": start + 1, "info": info, "error": error}

    log = [request(5, [5.25, 6]), request(6, None, {"error_type": "x"}), request(7, []), request(8, [8.5, 9])]
    run, ttft, latency = measured(saved(log))
    np.testing.assert_array_equal(ttft, [0.25, np.nan, 0.5])
    assert (latency.tolist(), len(run.notes)) == ([1, 1, 1], 2)


def test_guidellm_runs_failures_and_samples(saved):
    done = [{"request_start_time": time, "prompt_tokens": 9, "output_tokens": 2} for time in range(3)]
    poisson = {"config": {"strategy": {"type_": "poisson", "max_concurrency": 2}}}
    run = poisson | {"requests": {"successful": done, "errored": [{}], "incomplete": done[:1]}}
    path = saved({"benchmarks": [run, run | {"metrics": {"request_totals": {"successful": 50}}}]})
    trace = read_trace(f"{path}#1", Options())
    assert (trace.clients, trace.notes) == (None, ["dropped 2 of 5 requests that failed or have 0 tokens"])
    with pytest.raises(TraceError, match="sample of 3 of its 50"):
        load_trace(f"{path}#2")


@pytest.mark.parametrize(
    ("clients", "starts"), [(2, [0, 0, 1, 2]), ("2.0", [0, 0, 1, 2]), (None, [0, 0, 0, 0])]
)
def test_an_unpaced_sglang_run_gives_its_start_times(saved, clients, starts):
    run = {"request_rate": np.inf, "max_concurrency": clients, "input_lens": [9] * 4, "output_lens": [2] * 4}
    run |= {"ttfts": [0.5] * 4, "itls": [["0.5"], ["2.5"], ["0.5"], []]}
    assert measured(saved(run))[0].columns["arrival"].tolist() == starts


def test_a_failure_is_seen_however_late_it_comes(saved):
    log = [{"arrival": time, "prompt_tokens": 9, "response_tokens": 2} for time in range(1100)]
    with pytest.warns(UserWarning, match="dropped 1 of 1,101"):
        load_trace(saved([*log, log[-1] | {"error": {"code": 500}}]))


def test_a_folder_a_glob_and_partitioned_parquet_are_one_trace(tmp_path):
    days = pd.DataFrame(
        {"arrival": [0.0, 1, 86400, 86401], "prompt_tokens": [1, 2, 3, 4], "response_tokens": 5}
    )
    (daily := tmp_path / "logs [old]").mkdir()
    days[2:].to_csv(daily / "a.csv")
    days[:2].to_csv(daily / "b.csv.gz")
    (daily / "README.md").write_text("Two days")
    days.assign(day=[1, 1, 2, 2]).to_parquet(tmp_path / "parts", partition_cols=["day"])
    (tmp_path / "parts/_SUCCESS").touch()
    for source in (daily, tmp_path / "logs*/*.csv*", tmp_path / "parts", tmp_path / "parts/**"):
        assert load_trace(source).equals(days)

    workload = Workload(trace=str(daily))
    assert len(cache.open_trace(workload).columns["arrival"]) == 4
    (daily / "c.csv").write_text(HEADER + "0.5,1,1\n")
    assert "overlap in time" in cache.open_trace(workload).notes[0]
    for text, message in [
        (HEADER + "9,x,1\n", r"c\.csv: line 2"),
        ("timestamp,input_length,output_length\n", "not one trace"),
    ]:
        (daily / "c.csv").write_text(text)
        with pytest.raises(TraceError, match=message):
            load_trace(daily)


@pytest.mark.parametrize("name", ["logs", "logs/*", "logs/result.json#2"])
def test_a_saved_scenario_still_finds_a_folder_a_glob_or_a_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    resolve(workload={"trace": name}).save("logs/saved.toml")
    (tmp_path / "typed.toml").write_text(f'[workload]\ntrace = "{name}"')
    monkeypatch.chdir("logs")
    for file in ("saved.toml", str(tmp_path / "typed.toml")):
        assert resolve(file).workload.trace == str(tmp_path / name)


def test_the_cache_file_is_closed_before_it_is_renamed(monkeypatch):
    sinks, new_file, replacing = [], cache.pa.ipc.new_file, cache.replacing

    @cache.contextlib.contextmanager
    def checked(path):
        with replacing(path) as scratch:
            yield scratch
            assert sinks[0].closed

    monkeypatch.setattr(cache, "LARGE_BYTES", 0)
    monkeypatch.setattr(cache, "replacing", checked)
    monkeypatch.setattr(
        cache.pa.ipc, "new_file", lambda sink, schema: sinks.append(sink) or new_file(sink, schema)
    )
    cache.open_trace(Workload(trace=turns([0, 1])))
    assert sinks


def test_trace_names_its_engine_and_trusts_a_logs_timings(cli, shared, faults):
    overloaded = cli("trace", shared / "vllm-runs/rtx4090_llama31_8b.jsonl").stdout
    assumed = "vllm-rtxpro6000x2-qwen3-32b (assumed"
    assert all(text in overloaded for text in ("LLMServingSim request log", "overloaded", assumed))
    assert "offered load" not in overloaded
    light = json.loads(
        cli("trace", faults / "open_loop_cold_first_request.csv", "--scenario=paper", "--json").stdout
    )
    assert (light["measured"]["overloaded"], light["engine_is_assumed"]) == (False, False)


def test_trace_describes_a_log_whose_timings_are_bad(cli, tmp_path):
    turns([0, 1000], ttft="slow").to_csv(tmp_path / "log.csv")
    done = cli("trace", "log.csv")
    assert "offered load" in done.stdout
    assert "timings and hash ids are not used" in done.stderr
