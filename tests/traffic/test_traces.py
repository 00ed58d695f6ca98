"""The public formats, each checked against a plain reading of the same file."""

import csv
import functools
import hashlib
import http.server
import json
import threading
from datetime import datetime

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym import TraceError, load_trace
from qba_gym.baselines import QBA
from qba_gym.traffic.traces import files, formats, layouts
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace

AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens", None)
MOONCAKE = ("timestamp", "input_length", "output_length")
SERVING_SIM = ("arrival_time_ns", "input_toks", "output_toks", 1e9)
BURSTGPT = ("Timestamp", "Request tokens", "Response tokens", 1)
VLLM_LOG = ("queued_ts", "input_toks", "output_toks", 1)
READABLE = {
    "azure2023_code.csv": AZURE,
    "azure2023_conv.csv": AZURE,
    "llmservingsim_me2_mixed.jsonl": SERVING_SIM,
    "llmservingsim_v1_sharegpt.tsv": SERVING_SIM,
    "mooncake_conversation.jsonl": (*MOONCAKE, 1e3),
    "splitwisesim_test_trace.csv": ("arrival_timestamp", "prompt_size", "token_size", 1),
    "vidur_splitwise_conv.csv": ("arrived_at", "num_prefill_tokens", "num_decode_tokens", 1),
    "excerpts/aiperf_docs_basic.jsonl": (*MOONCAKE, 1e3),
    "excerpts/azure2024_code_first5.csv": AZURE,
    "excerpts/azure2024_conv_first5.csv": AZURE,
    "excerpts/azure_lmm2025_first5.csv": AZURE,
    "excerpts/bailian_traceA_subsample_24.jsonl": (*MOONCAKE, 1),
    "excerpts/burstgpt_v1_first30.csv": BURSTGPT,
    "excerpts/burstgpt_v2_first4.csv": BURSTGPT,
    "excerpts/vllm_bench_detailed_reduced.json": ("start_times", "input_lens", "output_lens", 1),
    "../vllm-runs/rtx4090_llama31_8b.jsonl": VLLM_LOG,
    "../vllm-runs/rtxpro6000x2_qwen3_32b.jsonl": VLLM_LOG,
}


@pytest.mark.filterwarnings("ignore:.*dropped 1 of 30")
@pytest.mark.parametrize("name", READABLE)
def test_each_public_file_gives_its_rows(shared, name):
    path, (*columns, per_second) = shared / "traces" / name, READABLE[name]
    lines = path.read_text().splitlines()
    if path.suffix == ".json":
        rows = list(zip(*map(json.loads(lines[0]).get, columns), strict=True))
    else:
        records = (
            map(json.loads, lines)
            if path.suffix == ".jsonl"
            else csv.DictReader(lines, delimiter=",\t"[path.suffix == ".tsv"])
        )
        rows = [[record[column] for column in columns] for record in records]
    seconds = (
        (lambda time: float(time) / per_second)
        if per_second
        else lambda time: datetime.fromisoformat(time).timestamp()
    )
    expected = np.array(
        sorted(([seconds(time), int(p), int(r)] for time, p, r in rows if int(r)), key=lambda row: row[0])
    )
    expected[:, 0] -= expected[0, 0]
    trace = load_trace(f"{path}#*")
    assert trace.dtypes.to_dict() == {
        "arrival": "float64",
        "prompt_tokens": "int64",
        "response_tokens": "int64",
    }
    np.testing.assert_allclose(trace, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("vidur_arxiv_lengths_only.csv", "give a rate"),
        ("excerpts/aiperf_docs_no_output_length.jsonl", "no output_length"),
        ("excerpts/servegen_rate_table_not_requests.csv", "rate table"),
        ("../vllm-runs/rtx4090_llama31_8b_timeseries.csv", "match no known format"),
    ],
)
def test_the_other_public_files_are_refused_with_the_cause(shared, name, cause):
    with pytest.raises(TraceError, match=cause):
        load_trace(shared / "traces" / name)


def test_the_azure_and_vidur_copies_agree(shared, azure):
    np.testing.assert_allclose(
        load_trace(azure), load_trace(shared / "traces/vidur_splitwise_conv.csv"), rtol=0, atol=1e-9
    )


def test_lengths_without_times_take_a_rate(shared):
    path = shared / "traces/vidur_arxiv_lengths_only.csv"
    trace = load_trace(path, rate=4)
    assert (len(trace), trace["prompt_tokens"].sum()) == (
        28257,
        pd.read_csv(path)["num_prefill_tokens"].sum(),
    )
    assert trace["arrival"].iloc[-1] == pytest.approx(28257 / 4)
    assert np.diff(trace["arrival"]).std() == pytest.approx(1 / 4, rel=0.03)


def test_a_new_format_is_one_row(tmp_path, monkeypatch):
    others = {"ttft": "wait", "error": "fault"}
    toy = formats.Format("toy", "sent", "asked", "told", "us", others=others, duration_unit="ms")
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, toy))
    monkeypatch.setattr(layouts, "FORMATS", formats.FORMATS)
    (tmp_path / "toy.csv").write_text(
        "sent,asked,told,wait,fault\n0,5,7,250,\n9,1,1,1,lost\n500000,6,8,125,\n"
    )
    trace = read_trace(tmp_path / "toy.csv", Options(), timings=True)
    assert trace.format == "toy"
    assert {role: column.tolist() for role, column in trace.columns.items()} == {
        "arrival": [0, 0.5],
        "prompt_tokens": [5, 6],
        "response_tokens": [7, 8],
        "ttft": [0.25, 0.125],
    }


@pytest.mark.parametrize("format", formats.FORMATS, ids=lambda format: format.name)
def test_no_format_is_hidden_by_an_earlier_one(format):
    header = {format.arrival, format.prompt_tokens, format.response_tokens, format.marker} - {""}
    assert layouts.find_layout(sorted(header), {}).format is format


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A loopback server in place of the trace's publisher."""
    content = b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,374,44\r\n"
    (tmp_path / "conv.csv").write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(files, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        published = files.Published("conv.csv", hashlib.sha256(content).hexdigest(), "", "A credit")
        monkeypatch.setitem(files.PUBLIC, "azure2023-conv", published)
        yield server
        server.shutdown()


def test_a_public_trace_is_downloaded_once(publisher, tmp_path):
    assert load_trace("azure2023-conv")["prompt_tokens"].tolist() == [374]
    (tmp_path / "conv.csv").unlink()
    assert qba_gym.simulate(QBA(), workload={"trace": "azure2023-conv"}).requests[
        "response_tokens"
    ].tolist() == [44]


def test_a_changed_download_is_not_kept(publisher, tmp_path):
    (tmp_path / "conv.csv").write_text("something else")
    with pytest.raises(TraceError, match="checksum"):
        load_trace("azure2023-conv")
    assert not list(files.cache_folder().iterdir())


def test_offline_the_error_gives_the_address_and_the_place(publisher):
    publisher.shutdown()
    publisher.server_close()
    with pytest.raises(
        TraceError, match=f"fetch {files.BASE_URL}conv.csv and save it as {files.cache_folder()}"
    ):
        load_trace("azure2023-conv")


def test_a_download_is_tried_again_and_is_as_readable_as_any_new_file(publisher, tmp_path, monkeypatch):
    statuses, serve = [503, 429], http.server.SimpleHTTPRequestHandler.do_GET
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(
        http.server.SimpleHTTPRequestHandler,
        "do_GET",
        lambda self: self.send_error(statuses.pop(0)) if statuses else serve(self),
    )
    with pytest.raises(TraceError, match="HTTP status 503"):
        load_trace("azure2023-conv")
    monkeypatch.setattr(files, "_RETRIES", 1)
    assert files.fetch("azure2023-conv").stat().st_mode == (tmp_path / "conv.csv").stat().st_mode


def test_offline_a_damaged_copy_is_called_that(publisher, tmp_path):
    files.fetch("azure2023-conv").write_text("cut")
    (tmp_path / "conv.csv").unlink()
    with pytest.raises(TraceError, match=r"the copy at .* is damaged .*HTTP status 404"):
        load_trace("azure2023-conv")


def test_the_checksums_are_those_of_the_published_files(shared):
    for name, published in files.PUBLIC.items():
        [copy] = shared.glob(f"traces/{name.replace('-', '_')}.*")
        assert hashlib.sha256(copy.read_bytes()).hexdigest() == published.checksum
