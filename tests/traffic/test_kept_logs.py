"""The logs that engineers keep: gateways, spans and usage exports."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import qba_gym
from qba_gym import TraceError, load_trace
from qba_gym.baselines import FCFS
from qba_gym.experiments.trace_report import read_with_timings
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace
from qba_gym.traffic.traces.timings import as_measured

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GATEWAY = {
    "arrival": "start_time",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "response_tokens": "gen_ai.usage.output_tokens",
}
TRANSCRIPT = {
    "arrival": "timestamp",
    "prompt_tokens": "message.usage.input_tokens",
    "response_tokens": "message.usage.output_tokens",
}
CONVERSATIONS = {
    "columns": {"arrival": "t", "prompt_tokens": "in", "response_tokens": "out"},
    "time_unit": "s",
}


@pytest.fixture
def logs(shared):
    return shared / "faults/second"


def totals(trace):
    return len(trace), trace["prompt_tokens"].sum(), trace["response_tokens"].sum()


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def cached_tokens(trace, **workload):
    engine = {"server": "vllm", "kv_capacity": 200_000}
    run = qba_gym.simulate(FCFS(), engine=engine, workload={"trace": trace, "max_tokens": None, **workload})
    return run.requests["cached_tokens"].sum()


@pytest.mark.parametrize(
    ("name", "columns", "expected", "span"),
    [
        ("otel_spans.json", None, (9, 14_701, 1209), 20.38),
        ("gateway_access_log.jsonl", GATEWAY, (8, 14_169, 1885), 18.146),
        ("gateway_access_log.jsonl", None, (8, 14_169, 1885), 18.146),
        ("spend_logs.json", None, (8, 15_185, 2196), 17.746),
        ("agent_transcript.jsonl", TRANSCRIPT, (6, 190_384, 1306), None),
        ("agent_transcript.jsonl", None, (6, 190_384, 1306), None),
    ],
)
def test_each_log_gives_its_requests(logs, name, columns, expected, span):
    trace = load_trace(logs / name, columns=columns)
    assert totals(trace) == expected
    assert span is None or trace["arrival"].iloc[-1] == pytest.approx(span)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".frame"])
@pytest.mark.parametrize("name", ["gateway_access_log", "usage_cached_apart", "agent_transcript"])
def test_a_log_flattened_into_a_table_gives_the_same(logs, tmp_path, name, suffix):
    path, source = logs / f"{name}.jsonl", tmp_path / f"log{suffix}"
    frame = pd.json_normalize([json.loads(line) for line in path.read_text().splitlines()])
    {".csv": frame.to_csv, ".parquet": frame.to_parquet}.get(suffix, str)(source)
    pd.testing.assert_frame_equal(load_trace(frame if suffix == ".frame" else source), load_trace(path))


def test_rows_without_lengths_and_repeats_are_reported(logs):
    with pytest.warns(UserWarning, match="dropped 2 of 10 requests"):
        load_trace(logs / "gateway_access_log.jsonl", columns=GATEWAY)
    with pytest.warns(UserWarning, match=r"merged \d+ rows into earlier ones with the same id"):
        load_trace(logs / "agent_transcript.jsonl")


@pytest.mark.parametrize(("name", "ttft"), [("otel_spans.json", 0.1), ("spend_logs.json", 0.3)])
def test_their_timings_serve_calibration(logs, name, ttft):
    columns = as_measured(read_trace(logs / name, Options(), timings=True)).columns
    np.testing.assert_allclose(columns["first_token"] - columns["arrival"], ttft, atol=1e-6)


def test_only_streamed_calls_give_a_time_to_first_token(shared):
    with pytest.warns(UserWarning, match="16 of 48 requests were not streamed"):
        trace, measured = read_with_timings(shared / "faults/third/spend_logs_unstreamed.json", Options())
    assert len(trace.columns["arrival"]) == 48
    assert measured["mean_ttft"] == pytest.approx(0.285, abs=5e-4)


def test_an_answer_that_came_whole_just_before_its_end_was_not_streamed():
    log = {"arrival": 0, "prompt_tokens": 9, "response_tokens": 50, "latency": [3, 3, 0.04, 300]}
    trace = read_trace(pd.DataFrame(log | {"ttft": [0.2, 2.99, 0.01, 299]}), Options(), timings=True)
    assert np.isnan(as_measured(trace).columns["first_token"]).tolist() == [False, True, False, False]


def span(start, status=0, **tokens):
    attributes = [
        {"key": f"gen_ai.usage.{key}_tokens", "value": {"intValue": str(n)}} for key, n in tokens.items()
    ]
    return {
        "startTimeUnixNano": f"{1_772_442_000 + start}000000000",
        "attributes": attributes,
        "status": {"code": status},
    }


@pytest.mark.parametrize("indent", [None, 2])
def test_spans_of_other_kinds_and_failed_ones_are_dropped(tmp_path, indent):
    spans = [
        *map(span, [0] * 1500),
        span(1, 1, input=5, output=6),
        span(2, 2, prompt=9, completion=9),
        span(3, prompt=7, completion=8),
    ]
    (tmp_path / "spans.json").write_text(
        json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}, indent=indent)
    )
    assert load_trace(tmp_path / "spans.json").to_numpy().tolist() == [[0, 5, 6], [2, 7, 8]]


def test_a_call_that_generates_nothing_is_dropped_from_a_log_of_all_calls(tmp_path):
    usages = [{"prompt_tokens": 5, "completion_tokens": 6}, {"prompt_tokens": 900}]
    responses = [{"created": 1_772_442_000, "usage": usage} for usage in usages]
    for records in ([span(0, input=5, output=6), span(1, input=900)], responses):
        with pytest.warns(UserWarning, match="dropped 1 of 2 requests"):
            assert totals(load_trace(lines(tmp_path / "calls.jsonl", records))) == (1, 5, 6)


def test_cached_tokens_that_are_counted_apart_join_the_prompt(logs):
    assert load_trace(logs / "usage_cached_apart.jsonl")["prompt_tokens"].sum() == 229_559


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"input_tokens": 500, "cache_read_input_tokens": 100, "cache_creation_input_tokens": None}, 600),
        ({"usage": {"inputTokens": 5, "cacheReadInputTokens": 100, "cacheWriteInputTokens": 20}}, 125),
        ({"uncached_input_tokens": 500, "cache_read_input_tokens": 100}, 600),
        ({"in": 5, "cache_read_tokens": 100}, 105),
        ({"input_tokens": 2, "cached_input_tokens": 998}, 1000),
        ({"tokens": {"input": 2, "cache": {"read": 900, "write": 98}}}, 1000),
        ({"usage": {"input": 2, "input_cached_tokens": 998}}, 1000),
        ({"inputTokenCount": 3000, "cacheReadInputTokenCount": 2000}, 5000),
        (
            {
                "input_tokens": 500,
                "cache_creation": {"ephemeral_5m_input_tokens": 9, "ephemeral_1h_input_tokens": 1},
            },
            510,
        ),
        (
            {
                "input_tokens": 2,
                "cache_creation": {"ephemeral_5m_input_tokens": 9},
                "cache_creation_input_tokens": 9,
            },
            11,
        ),
        ({"input_tokens": 1000, "cache_read_tokens": 900}, 1000),
        ({"input_tokens": 1000, "cached_input_tokens": 900}, 1000),
        ({"prompt_tokens": 500, "cache_read_input_tokens": 100}, 500),
        ({"gen_ai.usage.input_tokens": 500, "gen_ai.usage.cache_read.input_tokens": 100}, 500),
        ({"input_tokens": 500, "totals": {"cache_read_input_tokens": 100}}, 500),
    ],
)
def test_cached_tokens_are_added_only_where_the_prompt_leaves_them_out(tmp_path, row, prompt):
    name = pd.json_normalize(row).columns[0]
    path = lines(tmp_path / "usage.jsonl", [{"arrival": at, "response_tokens": 3} | row for at in range(2)])
    assert (
        load_trace(path, columns={"prompt_tokens": name}, time_unit="s")["prompt_tokens"].tolist()
        == [prompt] * 2
    )


def test_only_rows_with_one_id_and_one_prompt_are_one_request(tmp_path):
    rows = [("a", 10, 1), ("a", 10, 40), ("a", 11, 2), ("b", 10, 5), ("a", 10, 3), ("-", 7, 7), ("-", 7, 7)]
    frame = pd.DataFrame(rows, columns=["request_id", "prompt_tokens", "response_tokens"]).assign(
        arrival=range(7)
    )
    assert load_trace(frame).to_numpy().tolist() == [
        [0, 10, 40],
        [2, 11, 2],
        [3, 10, 5],
        [4, 10, 3],
        [5, 7, 7],
        [6, 7, 7],
    ]
    for day in range(2):  # short ids begin again in each file
        frame.assign(arrival=frame["arrival"] + 9 * day).to_csv(tmp_path / f"{day}.csv")
    assert len(load_trace(tmp_path)) == 12


def test_the_ids_of_a_prompt_show_the_size_of_its_blocks(logs, tmp_path):
    assert cached_tokens(logs / "mooncake_blocks_of_16.jsonl") == 1408
    with pytest.warns(UserWarning, match="too many hash ids for blocks of 512"):
        cached_tokens(logs / "mooncake_blocks_of_16.jsonl", hash_tokens=512)

    def trace(size):
        prompts = enumerate([2500, 5000, 9000, 7300])
        rows = [
            {
                "timestamp": at * 9000,
                "input_length": n,
                "output_length": 1,
                "hash_ids": [0, *range(1000 * at + 1, 1000 * at - -n // size)],
            }
            for at, n in prompts
        ]
        return lines(tmp_path / f"{size}.jsonl", rows)

    assert [cached_tokens(trace(size)) for size in (64, 512, 1024)] == [3 * 64, 3 * 512, 3 * 1024]
    for size in (100, 300, 384):
        with pytest.raises(ValueError, match=r"set workload\.hash_tokens"):
            cached_tokens(trace(size))


def test_unsigned_ids_are_read_from_any_container(logs, tmp_path):
    path = logs / "mooncake_unsigned_hashes.jsonl"
    frame = pd.DataFrame([json.loads(line) for line in path.read_text().splitlines()])
    unsigned = frame.assign(hash_ids=[np.array(ids, np.uint64) for ids in frame["hash_ids"]])
    unsigned.to_parquet(tmp_path / "log.parquet")
    as_text = frame.assign(hash_ids=[[*map(str, ids)] for ids in frame["hash_ids"]])
    sources = (path, frame, unsigned, as_text, tmp_path / "log.parquet")
    assert {cached_tokens(each) for each in sources} == {2048}


def test_each_conversation_has_ids_of_its_own(logs, tmp_path):
    assert len(load_trace(logs / "conversations", **CONVERSATIONS)) == 8
    assert cached_tokens(logs / "conversations", **CONVERSATIONS, hash_tokens=64) == 11_392
    both = lines(
        tmp_path / "both.jsonl",
        [json.loads(path.read_text()) for path in sorted((logs / "conversations").iterdir())],
    )
    assert cached_tokens(both, **CONVERSATIONS) == 11_392


@pytest.mark.parametrize("scope_in", ["file", "conversation"])
def test_conversations_in_one_document_share_no_ids(tmp_path, scope_in):
    scope = {
        name: {"hash_id_scope": "local"} if name == scope_in else {} for name in ("file", "conversation")
    }
    turns = [
        [{"t": 9 * at + turn, "in": 129, "out": 1, "hash_ids": [1, 2]} for turn in range(2)]
        for at in range(3)
    ]
    document = scope["file"] | {"all": [scope["conversation"] | {"requests": each} for each in turns]}
    assert cached_tokens(lines(tmp_path / "all.json", [document]), **CONVERSATIONS, hash_tokens=64) == 3 * 128


@pytest.mark.parametrize(
    "copy", ["link.csv", "day.csv.gz", "_temporary/part.csv", "day (1).csv", "day.parquet"]
)
def test_a_folders_requests_count_once(tmp_path, copy):
    folder = tmp_path / "_logs"
    (folder / "_temporary").mkdir(parents=True)
    frame, day = (
        pd.DataFrame({"arrival": [0, 1.5], "prompt_tokens": 5, "response_tokens": 6}),
        folder / "day.csv",
    )
    frame.to_csv(day, index=False)
    frame.assign(arrival=[2, 3.5]).to_csv(folder / "next.csv", index=False)
    makers = {
        "link.csv": lambda path: path.symlink_to(day),
        "day.csv.gz": lambda path: path.write_bytes(gzip.compress(day.read_bytes())),
        "_temporary/part.csv": frame[:1].to_csv,
        "day.parquet": frame.to_parquet,
    }
    makers.get(copy, lambda path: shutil.copy(day, path))(folder / copy)
    for source in (folder, f"{folder}/**/*.*"):
        assert load_trace(source)["arrival"].tolist() == [0, 1.5, 2, 3.5]


@pytest.mark.parametrize(
    "late", [{"session_id": "s"}, {"hash_ids": [1]}, {"priority": 3}, {"cache_read_tokens": 700}]
)
def test_a_key_that_first_appears_late_counts_as_on_the_first_line(tmp_path, late):
    rows = [{"timestamp": 1000 * at, "input_length": 500, "output_length": 9} for at in range(1203)]
    rows[-2:] = [row | late for row in rows[-2:]]
    last, first = (
        load_trace(lines(tmp_path / f"{step}.jsonl", rows[::step]), hash_ids=True).astype(str)
        for step in (1, -1)
    )
    plain = load_trace(pd.DataFrame(rows).drop(columns=[*late])).astype(str)
    assert sorted(last.to_numpy()[:, 1:].tolist()) == sorted(first.to_numpy()[:, 1:].tolist())
    assert not last.equals(plain)


def test_a_warm_up_and_a_gateways_own_answers_are_left_out(tmp_path):
    def exported(at, phase):
        lengths = {f"{side}_sequence_length": {"value": 10 + at} for side in ("input", "output")}
        return {
            "metadata": {"request_start_ns": 1_772_442_000 * 10**9 + at * 10**9, "benchmark_phase": phase},
            "metrics": lengths,
        }

    path = lines(tmp_path / "export.jsonl", map(exported, range(3), ["warmup", "profiling", "profiling"]))
    with pytest.warns(UserWarning, match="left out 1 requests of a warm-up"):
        assert load_trace(path)["prompt_tokens"].tolist() == [11, 12]
    spend = {"startTime": "2026-03-02T09:00:00Z", "prompt_tokens": [1, 2, 3], "completion_tokens": 5}
    frame = pd.DataFrame(
        spend | {"cache_hit": ["True", "False", "None"], "status": ["success", "success", "failure"]}
    )
    assert load_trace(frame)["prompt_tokens"].tolist() == [2]


def test_a_refusal_lists_the_columns_that_can_be_named(tmp_path):
    path = tmp_path / "page.json"
    path.write_text(json.dumps({"data": {"items": [{"when": 1, "read": 20, "wrote": 3}]}}))
    with pytest.raises(TraceError, match="'when', 'read', 'wrote'"):
        load_trace(path)
    columns = {"arrival": "when", "prompt_tokens": "read", "response_tokens": "wrote"}
    assert totals(load_trace(path, columns=columns, time_unit="s")) == (1, 20, 3)


def call(at, **more):
    return {
        "timestamp": f"2026-03-02T09:00:0{at}Z",
        "prompt_tokens": 100 + at,
        "completion_tokens": 10,
    } | more


def spans(*each):
    return [{"resourceSpans": [{"scopeSpans": [{"spans": list(each)}]}]}]


def with_attribute(span, key, text):
    return span | {"attributes": [*span["attributes"], {"key": key, "value": {"stringValue": text}}]}


CALLS = [call(0), call(1)]
SPANS = [span(at, input=100 + at, output=10) | {"spanId": f"{at:016}"} for at in range(2)]
TWO_CALLS = {
    "a span exported twice": spans(*SPANS, SPANS[0]),
    "an agent's span": spans(
        *SPANS, with_attribute(span(0, input=201, output=20), "gen_ai.operation.name", "invoke_agent")
    ),
    "chunks of a stream": [
        {
            "id": f"chatcmpl-{at:020}",
            "created": 1_772_442_000 + at,
            "usage": {"prompt_tokens": 100 + at, "completion_tokens": so_far},
        }
        for so_far in (1, 10)
        for at in range(2)
    ],
    "a session's totals": [call(0, prompt_tokens=201, requests=CALLS)],
    "failures by status": [
        call(0, status="ok"),
        call(1, status=200),
        call(2, status=503),
        call(3, status="failure"),
    ],
    "an error column that says ok": [call(0, error="ok"), call(1, error="OK"), call(2, error="timeout")],
    "an embedding": [*CALLS, call(2, completion_tokens=None)],
}


@pytest.mark.parametrize("case", TWO_CALLS)
def test_each_call_counts_once(tmp_path, case):
    trace = load_trace(lines(tmp_path / "log.jsonl", TWO_CALLS[case]))
    assert trace.to_numpy().tolist() == [[0, 100, 10], [1, 101, 10]]


def test_a_folder_has_its_rotated_logs_and_skips_overlaps_and_files_without_requests(tmp_path):
    lines(tmp_path / "access.json", map(call, range(2, 6)))
    lines(tmp_path / "access.json.1", map(call, range(4)))
    lines(tmp_path / "health.json", [{"path": "/health"}] * 2)
    lines(tmp_path / "new.json", [])
    with pytest.warns(UserWarning, match="skipped") as warned:
        assert load_trace(tmp_path)["prompt_tokens"].tolist() == [*range(100, 106)]
    assert all(
        any(f"skipped 2 {what}" in str(each.message) for each in warned) for what in ("rows", "of its")
    )


def test_nested_columns_can_be_named(tmp_path):
    lengths = {"prompt_tokens": 100, "completion_tokens": 10}
    inside = lines(tmp_path / "inside.jsonl", [{"at": at, "calls": [lengths]} for at in range(2)])
    tags = [{"key": key, "value": value} for key, value in lengths.items()]
    tagged = lines(tmp_path / "tagged.jsonl", [{"at": at, "tags": tags} for at in range(2)])
    pd.DataFrame({"at": range(2), "usage": [lengths] * 2}).to_parquet(structs := tmp_path / "structs.parquet")
    for path in (inside, tagged, structs):
        trace = load_trace(path, columns={"arrival": "at"}, time_unit="s")
        assert trace.to_numpy().tolist() == [[0, 100, 10], [1, 100, 10]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timestamp,num_model_requests,input_tokens,output_tokens\n0,50,9000,900", "each row sums many"),
        (f"starting\n{json.dumps(CALLS[0])}\n", "line 1 is not valid JSON"),
        (2 * json.dumps(CALLS[0], indent=2), "put each on a line"),
    ],
)
def test_what_is_not_a_row_for_each_request_is_refused_with_its_remedy(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(TraceError, match=message):
        load_trace(tmp_path / "log")


@pytest.mark.parametrize("name", ["mooncake_aliases", "mooncake_created_time"])
def test_mooncakes_other_names_are_in_milliseconds(shared, name):
    trace = load_trace(shared / f"faults/third/{name}.jsonl")
    assert (len(trace), trace["arrival"].iloc[-1]) == (40, 33.217)


def test_only_hash_ids_make_those_names_mooncakes():
    frame = pd.DataFrame({"timestamp": [0, 500], "input_tokens": 600, "output_tokens": 5})
    assert load_trace(frame)["arrival"].tolist() == [0, 500]
    with pytest.raises(TraceError, match="time_unit"):
        load_trace(frame.assign(timestamp=[0, 0.5], hash_ids=[[1, 2]] * 2))


SPEND = {"startTime": "2026-03-02T09:00:00Z", "prompt_tokens": [1, 2, 3], "completion_tokens": 5}


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("t", "f"),
        (1, 0),
        (1.0, 0.0),
        (-1, 0),
        ("TRUE", r"\N"),
        ("Y", "N"),
        ("WAHR", "FALSCH"),
        ("HIT", "MISS"),
    ],
)
def test_flags_are_read_however_they_were_exported(tmp_path, yes, no):
    for column in ("cache_hit", "error") if yes != "HIT" else ["cache_hit"]:
        pd.DataFrame(SPEND | {column: [yes, no, None]}).to_csv(tmp_path / "log.csv")
        assert load_trace(tmp_path / "log.csv")["prompt_tokens"].tolist() == [2, 3]


def test_an_unclear_cache_hit_is_not_guessed():
    with pytest.raises(TraceError, match="row 2, column 'cache_hit': 'partly' should be true or false"):
        load_trace(pd.DataFrame(SPEND | {"cache_hit": ["t", "partly", "f"]}))
    own = pd.DataFrame({"arrival": 0, "prompt_tokens": [1, 2], "response_tokens": 5, "cache_hit": [1, 0]})
    with pytest.warns(UserWarning, match="its cache_hit is not read"):  # it may mean a cached prefix
        assert len(load_trace(own)) == 2
    assert len(load_trace(own, columns={"served_from_cache": "cache_hit"})) == 1


@pytest.mark.parametrize(
    "header", ["name,arrival,prompt_tokens,response_tokens", "session_id,delay,input_length,output_length"]
)
def test_a_row_of_totals_is_no_request(tmp_path, header):
    (tmp_path / "log.csv").write_text(f"{header}\na,0,10,20\na,5,10,20\nTotal,5,20,40\n")
    with pytest.raises(TraceError, match="line 4 is a row of totals"):
        load_trace(tmp_path / "log.csv")
