"""One rule says which spans are requests, whoever wrote them and wherever they lie."""

import json

import pandas as pd
import pytest

from qba_gym import TraceError, load_trace
from qba_gym.sizing.logs import LATENCY, TTFT, read_logs
from qba_gym.traffic.traces.collecting import Options

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def span(name, parent=None, start=0, end=9, trace="a", failed=False, kind=3, **attributes):
    return {
        "traceId": trace * 32,
        "spanId": name.encode().hex().zfill(16),
        **({"parentSpanId": parent.encode().hex().zfill(16)} if parent else {}),
        "startTimeUnixNano": str((1_772_442_000 + start) * 10**9),
        "endTimeUnixNano": str((1_772_442_000 + end) * 10**9),
        "kind": kind,
        "status": {"code": 2} if failed else {},
        "attributes": {f"gen_ai.{key.replace('__', '.')}": value for key, value in attributes.items()},
    }


def client(name, parent=None, prompt=100, response=10, **more):
    return span(name, parent, usage__input_tokens=prompt, usage__output_tokens=response, **more)


def server(name, parent=None, prompt=100, response=10, **more):
    usual = {"start": 1, "end": 8, "request__id": "call", "latency__time_to_first_token": 0.5}
    return span(name, parent, usage__prompt_tokens=prompt, usage__completion_tokens=response, **usual | more)


def exported(path, spans):
    def typed(span):
        pairs = span["attributes"].items()
        return span | {"attributes": [{"key": key, "value": {"stringValue": str(v)}} for key, v in pairs]}

    batches = ({"resourceSpans": [{"scopeSpans": [{"spans": [typed(each)]}]}]} for each in spans)
    path.write_text("".join(json.dumps(batch) + "\n" for batch in batches))
    return path


def in_files(folder, spans):
    for number, each in enumerate(spans):
        exported(folder / f"{number}.jsonl", [each])
    return folder


def as_csv(folder, spans):
    flat = [each | each["attributes"] for each in spans]
    frame = pd.json_normalize(flat, max_level=1)
    frame.drop(columns=frame.filter(like="attributes").columns).to_csv(folder / "spans.csv", index=False)
    return folder / "spans.csv"


ONE, SAMPLES = [(100, 10)], [(100, 10), (100, 10), (100, 12)]
CASES = {
    "a chain from an agent to the server": (
        [
            client("agent"),
            client("app", "agent"),
            span("http", "app"),
            client("gate", "http"),
            server("s", "gate"),
        ],
        ONE,
    ),
    "a parent that sums its children": (
        [
            client("agent", None, 300, 30),
            client("a", "agent"),
            span("tool", "agent"),
            client("b", "tool", 200, 20),
        ],
        [(100, 10), (200, 20)],
    ),
    "spans sent twice": ([client("app"), server("s", "app")] * 2, ONE),
    "several samples of one call": (
        [client("app", None, 100, 32), server("a", "app"), server("b", "app"), server("c", "app", 100, 12)],
        SAMPLES,
    ),
    "a retry": ([client("app"), server("a", "app", 100, 3, failed=True), server("b", "app")], ONE),
    "a client that gave up on a server that finished": ([span("app", failed=True), server("s", "app")], ONE),
    "a failed attempt with counts of 0": ([client("app"), client("try", "app", 0, 0, failed=True)], ONE),
    "an embedding below a call": ([client("app"), span("embed", "app", usage__input_tokens=70)], ONE),
    "one span id in two traces": (
        [client("a"), client("a", trace="b"), client("b", "a", 100, 12)],
        SAMPLES[1:],
    ),
    "a parent's id in another trace": ([client("a"), client("b", "a", trace="b")], ONE * 2),
    "a server in a trace of its own": (
        [client("app", None, 100, 32, response__id="call")]
        + [server(name, None, 100, tokens, trace=name) for name, tokens in (("b", 10), ("c", 10), ("d", 12))],
        SAMPLES,
    ),
    "a server whose parent was not exported": ([client("app"), server("s", "http")], ONE),
    "an agent whose steps were not exported": (
        [client("agent", None, 300, 30), client("a", "x", end=4), client("b", "y", 200, 20, start=5)],
        [(100, 10), (200, 20)],
    ),
    "two libraries that log one response": (
        [client("a", "root", response__id="call"), client("b", "root", response__id="call")],
        ONE,
    ),
    "a short id that is used again": (
        [client("a", response__id="call"), client("b", start=20, end=29, response__id="call")],
        ONE * 2,
    ),
    "like calls side by side": ([client("a", "root"), client("b", "root", start=1, end=5)], ONE * 2),
    "a server beside its client": ([span("root"), client("app", "root"), server("s", "root")], ONE),
    "a server beside its client, under a sum": (
        [client("agent"), client("app", "agent"), server("s", "agent")],
        ONE,
    ),
    "a server that nothing but its tokens and times link": ([client("app"), server("s", trace="b")], ONE),
    "a server that answered another client later": (
        [client("app"), server("s", trace="b", start=20, end=29)],
        ONE * 2,
    ),
    "a burst of like calls whose servers' parents were not exported": (
        [client(f"c{n}", "root") for n in range(12)]
        + [server(f"s{n}", f"h{n}", request__id=n) for n in range(12)],
        ONE * 12,
    ),
    "samples whose parent was not exported": (
        [client("app", None, 100, 32), server("a", "x"), server("b", "x"), server("c", "x", 100, 12)],
        SAMPLES,
    ),
    "like calls, of which one server is traced": (
        [client("a", "root"), client("b", "root"), server("s", "a")],
        ONE * 2,
    ),
    "like calls, of which one is linked by its id": (
        [client("a", "root", response__id="call"), client("b", "root"), server("s", "http")],
        ONE * 2,
    ),
    "a server below a span whose parent was not exported": (
        [client("app", None, 100, 12), span("route", "http"), server("s", "route")],
        ONE,
    ),
    "samples whose ids vLLM has numbered": (
        [client("app", None, 100, 32, response__id=f"cmpl-{'f' * 16}")]
        + [
            server("s", None, 100, tokens, trace=str(n), request__id=f"{n}_cmpl-{'f' * 16}-0")
            for n, tokens in enumerate((10, 10, 12))
        ],
        SAMPLES,
    ),
    "a chat whose tool asks a model": (
        [
            client("a", operation__name="chat"),
            span("tool", "a", operation__name="execute_tool"),
            client("b", "tool", 200, 20),
        ],
        [(100, 10), (200, 20)],
    ),
    "a wrapper that starts with the call inside it": (
        [client("a", response__id="call"), client("b", "a", response__id="call")],
        ONE,
    ),
    "a gateway beside its client": (
        [client("app", "root"), client("gate", "root", kind=2), server("s", "gate")],
        ONE,
    ),
    "a client, a gateway and a server that pass on no trace": (
        [client("app"), client("gate", trace="b", kind=2), server("s", trace="c")],
        ONE,
    ),
    "like calls through a gateway whose clients are not traced": (
        [client("gate", "app", trace=name, kind=2) for name in "ab"]
        + [client("call", "gate", trace=name) for name in "ab"],
        ONE * 2,
    ),
    "like calls whose gateway's parents were not exported": (
        [client(name, "root") for name in "ab"]
        + [client(f"gate{name}", f"http{name}", start=1, end=8, kind=2) for name in "ab"],
        ONE * 2,
    ),
    "parents in a circle": ([span("a", "b"), span("b", "a"), client("c", "a"), client("d", "d")], ONE * 2),
}
SAVED = {
    "in order": lambda folder, spans: exported(folder / "spans.jsonl", spans),
    "backwards": lambda folder, spans: exported(folder / "spans.jsonl", spans[::-1]),
    "a file each": in_files,
    "a file each, backwards": lambda folder, spans: in_files(folder, spans[::-1]),
    "as a table": as_csv,
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("case", CASES)
def test_each_call_that_a_server_answered_is_one_request(tmp_path, case, how):
    spans, expected = CASES[case]
    trace = load_trace(SAVED[how](tmp_path, spans))
    assert sorted(zip(trace["prompt_tokens"], trace["response_tokens"], strict=True)) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("agent_spans", (8, 11_867, 787)),
        ("client_and_server_spans", (12, 14_576, 1349)),
        ("resent_spans", (12, 14_576, 1349)),
        ("three_samples_spans", (36, 3 * 14_576, 4083)),
    ],
)
def test_each_export_gives_its_requests(shared, name, expected):
    trace = load_trace(shared / f"faults/third/{name}.jsonl")
    assert (len(trace), *trace[["prompt_tokens", "response_tokens"]].sum()) == expected
    assert name != "agent_spans" or trace["arrival"].iloc[-1] == pytest.approx(20.95, abs=0.005)


def test_the_times_are_the_servers_even_from_another_file(tmp_path):
    exported(tmp_path / "app.jsonl", [client("a", request__model="m"), client("b", request__model="m")])
    exported(tmp_path / "vllm.jsonl", [server("s", "a", latency__e2e=6), server("t", "b", start=3)])
    assert load_trace(tmp_path)["arrival"].tolist() == [0, 2]
    (log,) = read_logs(f"{tmp_path}#m", Options())
    assert log.times[[TTFT, LATENCY]].tolist() == [[0.5, 0.5], [6, 5]]


def test_files_of_unrelated_spans_are_separate_runs(tmp_path):
    assert len(read_logs(in_files(tmp_path, [server("a"), server("b", trace="b")]), Options())) == 2


@pytest.mark.filterwarnings("error")
def test_other_spans_are_neither_requests_nor_failures(tmp_path):
    others = [
        span("get"),
        span("post", failed=True),
        span("tool", failed=True, operation__name="execute_tool"),
    ]
    path = exported(
        tmp_path / "spans.jsonl", [*others, client("app"), span("gate", "app", request__model="m")]
    )
    assert len(load_trace(path)) == 1
    with pytest.raises(TraceError, match="none of its spans is a call"):
        load_trace(exported(path, others))


def test_a_call_that_failed_at_every_level_is_one_failure(tmp_path):
    failed = [span(*link, failed=True, operation__name="chat") for link in (("app", None), ("gate", "app"))]
    with pytest.warns(UserWarning, match="dropped 1 of 2 requests"):
        load_trace(exported(tmp_path / "spans.jsonl", [*failed, *failed, client("fine")]))


def test_samples_that_only_their_client_logged_are_named(tmp_path):
    spans = [client(name, trace=name, request__choice__count=n) for name, n in (("a", 1), ("b", 3), ("c", 3))]
    with pytest.warns(UserWarning, match="1 calls asked for several samples"):
        load_trace(exported(tmp_path / "spans.jsonl", [*spans, server("s", "c", trace="c")]))


def test_ids_that_were_saved_as_reals_still_link(tmp_path):
    spans = [client("1", None, 300, 30), client("2", "1")]
    frame = pd.read_csv(path := as_csv(tmp_path, spans))
    frame.to_csv(path)
    assert "31.0" in path.read_text()
    assert load_trace(path)["prompt_tokens"].tolist() == [100]


def test_jaegers_spans_follow_the_same_rule(tmp_path):
    def jaeger(name, parents, spelling):
        tags = [{"key": f"gen_ai.usage.{side}_tokens", "value": 7} for side in spelling]
        references = [{"refType": "CHILD_OF", "spanID": parent} for parent in parents]
        return {"traceID": "a", "spanID": name, "references": references, "startTime": 1, "tags": tags}

    spans = [jaeger("1", [], ("input", "output")), jaeger("2", ["1"], ("prompt", "completion"))]
    (tmp_path / "jaeger.json").write_text(json.dumps({"data": [{"spans": spans}]}))
    assert len(load_trace(tmp_path / "jaeger.json", time_unit="us")) == 1
