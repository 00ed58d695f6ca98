"""Sessions are read turn by turn, with what each waits for and shares, or refused with the place."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from qba_gym import TraceError, calibrate, load_trace
from qba_gym.scenario import Workload
from qba_gym.traffic.traces import shared as cache
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace
from qba_gym.traffic.traces.sessions import COLUMNS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(tmp_path):
    def save(*records, name="log.jsonl"):
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
        return tmp_path / name

    return save


def call(ids, t=0, **more):
    turn = {"t": t, "type": "n", "in": 4 * len(ids) + 1, "out": 2, "api_time": 1, "think_time": 3}
    return turn | {"hash_ids": ids} | more


def weka(*requests, **more):
    return {"id": "a", "block_size": 4, "hash_id_scope": "local", "requests": requests} | more


def sub_agent(t, *requests, **more):
    return {"t": t, "type": "subagent", "requests": requests} | more


def row(session, **more):
    return {"session_id": session, "input_length": 600, "output_length": 5} | more


def step(prompt, **more):
    return {"input_toks": prompt, "output_toks": 2, "tool_duration_ns": 5 * 10**8} | more


def read(source):
    return read_trace(source, Options(), hashes=True)


def lists(source, *names):
    columns = read(source).columns
    return [columns[name].tolist() for name in names]


def test_a_prompt_shares_its_longest_prefix_and_the_response_that_it_extends(saved):
    path = saved(weka(call([1, 2]), call([1, 2, 3, 4]), call([1, 9]), call([1, 2, 3, 7]), call([8])))
    trace = read(path)
    assert (trace.sessions, trace.hashes, trace.notes) == (["a"], None, [])
    assert {name: column.dtype for name, column in trace.columns.items()} == {
        name: np.dtype(kind) for name, kind in COLUMNS.items() if name != "arrival"
    }
    assert lists(path, "after", "think", "shares_with", "shared_tokens") == [
        [0, 1, 1, 1, 1],
        [0, 3, 3, 3, 3],
        [0, 1, 1, 2, 0],
        [0, 11, 4, 12, 0],
    ]


@pytest.mark.parametrize("scope", ["local", "global"])
def test_sharing_equals_a_search_of_all_earlier_turns(saved, scope):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(2, size=rng.integers(1, 9)).tolist() for _ in range(200)]
    sessions = [weka(*map(call, prompts[at : at + 20]), hash_id_scope=scope) for at in range(0, 200, 20)]
    backs, shared = lists(saved(*sessions), "shares_with", "shared_tokens")

    def offer(at, earlier):
        own, other = prompts[at], prompts[earlier]
        if earlier == at - 1 and at % 20 and own[: len(other)] == other:
            return min(4 * len(other) + 3, 4 * len(own) + 1)
        return 4 * max(size for size in range(len(own) + 1) if own[:size] == other[:size])

    for at in range(200):
        first = 0 if scope == "global" else at - at % 20
        assert shared[at] == max((offer(at, earlier) for earlier in range(first, at)), default=0)
        assert shared[at] == (offer(at, at - backs[at]) if backs[at] else 0)


@pytest.mark.parametrize(
    "marker",
    [
        sub_agent(11, call([5], 0), call([5, 6], 20), duration_ms=21_000),
        sub_agent(11, call([5], 11), call([5, 6], 31)),
    ],
    ids=["from the marker", "from the session's start"],
)
def test_the_first_turn_sent_after_a_sub_agent_ended_waits_for_it(saved, marker):
    path = saved(weka(call([1]), marker, call([1, 2], 20), call([1, 2, 3], 40), call([1], 50)))
    assert lists(path, "after", "think", "joins") == [
        [0, 1, 1, 3, 1, 1],
        [0, 10, 3, 3, 3, 3],
        [0, 0, 2, 0, 0, 0],
    ]
    assert lists(saved(weka(call([1]), marker, call([1, 2], 20))), "joins") == [[0, 0, 0, 0]]


@pytest.mark.parametrize("spell", [float, str, lambda each: 2**63 + each])
def test_ids_may_be_spelled_otherwise(saved, spell):
    path = saved(weka(*(call([*map(spell, ids)]) for ids in ([1, 2], [1, 3]))))
    assert lists(path, "shared_tokens") == [[0, 4]]


def test_a_marker_written_on_return_is_the_sub_agents_end(saved):
    marker = sub_agent(31.5, call([5], 0), call([5, 6], 29), duration_ms=30_000)
    path = saved(weka(call([1]), marker, call([1, 2], 31), call([1], 90)))
    assert lists(path, "think", "joins") == [[0, 0.5, 3, 3, 3], [0, 0, 1, 0, 0]]


def test_sub_agents_may_come_first_and_have_their_own(saved):
    outer = sub_agent(0, call([5]), sub_agent(4, call([6])))
    path = saved(weka(outer, call([1], 9)))
    assert lists(path, "after", "think", "joins") == [[0, 1, 0], [0, 3, 3], [2, 1, 0]]


def test_a_folder_equals_a_file_and_names_what_it_skips(saved, tmp_path):
    sessions = [weka(call([1]), call([1, at]), id=name) for at, name in enumerate(["a", "a", "a#2"])]
    whole = read(saved(*sessions, name="all.gz"))
    (folder := tmp_path / "each").mkdir()
    for at, session in enumerate([*sessions, sessions[0], {"note": "none"}]):
        (folder / f"{at}.json").write_text(json.dumps(session, indent=2))
    trace = read(folder)
    assert trace.sessions == ["a", "a#3", "a#2"]
    assert cache.content_digest(trace) == cache.content_digest(whole)
    assert all(f"{at}.json" in note for at, note in zip((1, 3, 4), trace.notes, strict=True))
    saved(row("b", timestamp=0), row("c", timestamp=1), name="each/9.jsonl")
    with pytest.raises(TraceError, match=r"9\.jsonl: its format is AIPerf"):
        read(folder)


def test_what_is_mended_is_noted_with_its_place(saved):
    last = weka(call([1], out=0), sub_agent(2), call([1], think_time=None), id="b")
    trace = read(saved(weka(), last))
    assert (trace.sessions, trace.columns["response_tokens"].tolist()) == (["b"], [1, 2])
    assert trace.notes == [
        "sessions without turns left out: 1, the first at line 1, session 'a'",
        "lengths of 0 tokens raised to 1: 1, the first at line 2, session 'b', requests[0]",
        "sub-agents without turns left out: 1, the first at line 2, session 'b', requests[1]",
        "missing think times taken as 0: 1, the first at line 2, session 'b', requests[2]",
    ]


def test_aiperfs_turns_are_increments(saved):
    rows = [
        row("b", timestamp=1300, hash_ids=[1, 2]),
        row("a", timestamp=1000, hash_ids=[1, 3]),
        row("b", delay=800, input_length=40),
        row("b", timestamp=9300, input_length=0),
        row(None, timestamp=2000),
    ]
    for source in (saved(*rows), pd.DataFrame(rows)):
        assert read(source).sessions[:2] == ["a", "b"]
        assert lists(
            source, "arrival", "prompt_tokens", "after", "think", "shares_with", "shared_tokens"
        ) == [
            [0, 0.3, 0.3, 0.3, 1],
            [600, 600, 645, 650, 600],
            [0, 0, 1, 0, 0],
            [0, 0, 0.8, 8, 0],
            [0, 1, 1, 1, 0],
            [0, 512, 605, 650, 0],
        ]
    assert read(saved(row("a"), row("a"))).sessions == ["a"]
    assert read(saved(row("a", timestamp=0), row("a", timestamp=5, delay=1))).sessions is None


@pytest.mark.parametrize("plain", [1, 5000])
def test_llmservingsims_plain_requests_are_sessions_of_one_turn(saved, plain):
    session = {"session_id": "s", "arrival_time_ns": 0, "sub_requests": [step(9), step(20), step(8)]}
    path = saved(*[step(7, arrival_time_ns=10**9)] * plain, session)
    trace = read(path)
    assert (len(trace.sessions), trace.sessions[0]) == (plain + 1, "s")
    assert "without ids" in trace.notes[0]
    columns = lists(path, "arrival", "think", "shared_tokens")
    assert [column[:4] for column in columns] == [[0, 0, 0, 1], [0, 0.5, 0.5, 0], [0, 11, 0, 0]]


def test_token_ids_say_what_is_shared_in_order_of_start(saved):
    first = step(3, input_tok_ids=[1, 2, 3], output_tok_ids=[4, 5])
    turns = [first, step(6, input_tok_ids=[1, 2, 3, 4, 9, 9])]
    path = saved(
        step(3, input_tok_ids=[1, 2, 7], arrival_time_ns=5), {"arrival_time_ns": 0, "sub_requests": turns}
    )
    assert lists(path, "shares_with", "shared_tokens") == [[0, 1, 2], [0, 4, 2]]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([weka(call([1])), weka(call([1]), call([1], think_time=-1))], r"line 2, session 'a', requests\[1\]"),
        ([weka(call([1], think_time=float("nan")))], "line 1.*think_time is nan"),
        ([weka(call([1], out=None))], "out is missing"),
        ([weka(call([1], type="tool"))], "type is 'tool'"),
        ([weka(call([1.5]))], "hash_ids"),
        ([weka(call([1, None]))], "hash_ids"),
        ([weka(call([1] * 99), block_size=64)], "block_size"),
        ([weka(call([1]), 7)], "not a JSON object"),
        ([weka(call([1])), {"id": "b"}], "line 2, session 'b': requests is missing"),
        ([row("a"), row("a", delay=-5)], "line 2, session 'a': delay"),
        ([row("a"), row("a", delay=float("inf"))], "line 2, session 'a': delay"),
        ([row("a"), row("a", delay=5, output_length=None)], "line 2, session 'a': output_length"),
        ([row("a"), row(None, delay=5)], "line 2: .*no session_id"),
        ([row("a", timestamp=0), row("b"), row("b", delay=5)], "line 2, session 'b': it has no start"),
        ([{"sub_requests": [step(5, tool_duration_ns=-1), step(9)]}], "line 1.*tool_duration_ns is -1"),
    ],
)
def test_a_session_that_cannot_run_is_named(saved, records, message):
    with pytest.raises(TraceError, match=rf"log\.jsonl: .*{message}"):
        read(saved(*records))


@pytest.mark.parametrize("rate", [None, 0.3])
@pytest.mark.parametrize("kind", ["frame", "csv", "parquet"])
def test_the_table_reads_back_as_the_same_trace(saved, tmp_path, kind, rate):
    turns = call([1]), sub_agent(2.125, call([5])), call([1, 2], 9)
    path = saved(*(weka(*turns, id=name, hash_id_scope="global") for name in ("007", "NA", "7")))
    source = table = load_trace(path, rate=rate)
    if kind != "frame":
        getattr(table, f"to_{kind}")(source := tmp_path / f"turns.{kind}", index=False)
    pd.testing.assert_frame_equal(load_trace(source), table, check_exact=True)
    if rate is None:
        assert cache.content_digest(read(source)) == cache.content_digest(read(path))
    else:
        assert table["arrival"].max() == pytest.approx(3 / rate)


def chain(**more):
    lengths = {"prompt_tokens": [10, 7, 20, 5], "response_tokens": 2}
    return pd.DataFrame({"session": ["a", "b", "a", "a"], "think": [0, 0, 1, 2], **lengths} | more)


def test_a_table_defaults_to_a_chain():
    assert lists(chain(arrival=[5, 3, 5, 5]), "arrival", "session", "turn", "after", "shared_tokens") == [
        [0, 2, 2, 2],
        [0, 1, 1, 1],
        [0, 0, 1, 2],
        [0, 0, 1, 1],
        [0, 0, 12, 5],
    ]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("session", ["a", None, "a", "a"]),
        ("think", [0, 0, -1, 0]),
        ("think", [1, 0, 0, 0]),
        ("think", [0, 0, np.inf, 0]),
        ("arrival", [0, 0, 1, 0]),
        ("arrival", [0, None, 0, 0]),
        ("turn", [0, 0, 1, 3]),
        ("after", [0, 1, 1, 1]),
        ("after", [0, 0, 0.5, 1]),
        ("after", [0, 0, None, 1]),
        ("joins", [0, 0, 0, 1]),
        ("joins", [0, 0, -1, 0]),
        ("shares_with", [1, 0, 0, 0]),
        ("shares_with", [0, 1, 0, 0]),
        ("shared_tokens", [0, 0, 13, 0]),
        ("shared_tokens", [0, 0, 0, 6]),
        ("shared_tokens", [1, 0, 0, 0]),
        ("prompt_tokens", [1, 1, None, 1]),
    ],
)
def test_every_cell_of_a_table_is_checked(column, values):
    with pytest.raises(TraceError, match=rf"row \d.*: {column} "):
        read(chain(**{column: values}))


def test_sessions_without_starts_need_a_pace_and_survive_the_disk_cache(saved, monkeypatch):
    path = str(saved(*(weka(call([1]), call([1, 2]), id=name) for name in "abc")))
    with pytest.raises(TraceError, match=r"workload\.rate .* workload\.concurrency"):
        cache.open_trace(Workload(trace=path))
    monkeypatch.setattr(cache, "LARGE_BYTES", 0)
    trace = cache.open_trace(Workload(trace=path, concurrency=2))
    arrival = trace.columns["arrival"]
    assert (trace.sessions, arrival.flags.writeable) == (["a", "b", "c"], False)
    assert arrival[0] == arrival[1] == 0 < arrival[2] == arrival[3] < arrival[4] == arrival[5]
    assert cache.content_digest(trace) != cache.content_digest(trace._replace(sessions=["a", "b", "d"]))


@pytest.mark.parametrize("name", ["aiperf_multi_turn_delay.jsonl", "llmservingsim_agentic.jsonl"])
def test_calibration_refuses_sessions(shared, name):
    assert load_trace(shared / "faults" / name)["turn"].max() == 1
    with pytest.raises(TraceError, match="it holds sessions"):
        calibrate(shared / "faults" / name, token_budget=2048, max_running=256)


def test_the_real_sessions_are_read_whole(shared):
    table = load_trace(shared / "sessions" / "sessions.jsonl.gz")
    assert (table["session"].nunique(), len(table), np.count_nonzero(table["joins"])) == (230, 9101, 14)
    pd.testing.assert_frame_equal(load_trace(table), table)


def test_the_command_describes_sessions(saved, cli, tmp_path):
    path = saved(weka(call([1]), sub_agent(2, call([5])), call([1, 2], 9)))
    report = json.loads(cli("trace", path, "--json").stdout)
    assert (report["sessions"], report["sub_agents"], report["shared_share"]) == (1, 1, 7 / 19)
    assert "3 turns and 1 sub-agents" in cli("trace", path, "--plot", tmp_path / "plot.png").stdout
    assert "think time" not in cli("trace", saved(weka(call([1]))), "--plot", tmp_path / "one.png").stdout


@pytest.mark.parametrize("column", ["session", "think"])
def test_turns_that_lost_a_column_are_not_taken_for_plain_requests(column):
    turns = {"arrival": 0, "session": "a", "prompt_tokens": 9, "response_tokens": 5, "think": [0, 2]}
    with pytest.raises(TraceError, match=f"no {column} column"):
        load_trace(load_trace(pd.DataFrame(turns)).drop(columns=column))


def test_a_missing_time_is_named_where_a_sub_agent_needs_it(saved):
    helper = sub_agent(10, call([5], 10))
    (note,) = read(saved(weka(call([1], None), helper, call([1, 2], 20)))).notes
    assert "without the t that says when a sub-agent starts" in note
    assert note.endswith("session 'a', requests[0]")
    assert read(saved(weka(call([1], None), call([1, 2], 20)))).notes == []


def test_a_sub_agents_later_turns_show_its_clock_if_the_first_does_not(saved):
    helper = sub_agent(100, call([5], None), call([5, 6], 104))
    assert lists(saved(weka(call([1]), helper, call([1, 2], 110))), "joins") == [[0, 0, 1, 0]]
