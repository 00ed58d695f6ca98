"""Logs that mix several models' requests."""

import json

import pandas as pd
import pytest

import qba_gym
from qba_gym import TraceError, load_trace
from qba_gym.baselines import FCFS
from qba_gym.scenario import resolve
from qba_gym.sizing.logs import check_one_model, read_logs
from qba_gym.traffic.holdout import for_tuning, remembering, seen_in, unseen_by
from qba_gym.traffic.source import Source
from qba_gym.traffic.traces import shared as cache
from qba_gym.traffic.traces.collecting import Options

MODELS = ["org/big-1.5", "small", "org/big-1.5"]
MIXED = r"mixes the models org/big-1\.5 \(2\), small \(1\)"
NOW, DATE = 1_772_442_000, "2026-03-02T09:00:00Z"


def usage(tokens, names=("prompt", "completion"), prefix=""):
    return {f"{prefix}{name}_tokens": tokens for name in names}


ROWS = {
    "LiteLLM": lambda model, n: {"startTime": DATE, "model_id": str(n), "model": model, **usage(n)},
    "OpenAI": lambda model, n: {"created": NOW, "model": model, "usage": usage(n)},
    "OpenAI's batch": lambda model, n: {"response": {"body": ROWS["OpenAI"](model, n)}},
    "OpenAI's Responses": lambda model, n: {
        "created_at": NOW,
        "model": model,
        "usage": usage(n, ("input", "output")),
    },
    "a transcript": lambda model, n: {
        "timestamp": DATE,
        "message": {"model": model, "usage": usage(n, ("input", "output"))},
    },
    "a gateway": lambda model, n: {
        "start_time": DATE,
        "gen_ai.request.model": "auto" if n > 1 else model,
        "gen_ai.response.model": model if n > 1 else "-",
        **usage(n, ("input", "output"), "gen_ai.usage."),
    },
    "spans": lambda model, n: {
        "startTimeUnixNano": NOW * 10**9,
        "gen_ai.request.model": model,
        **usage(n, prefix="gen_ai.usage."),
    },
    "BurstGPT": lambda model, n: {"Timestamp": n, "Model": model, "Request tokens": n, "Response tokens": n},
    "AIPerf's sessions": lambda model, n: {
        "session_id": n,
        "delay": 0,
        "model": model,
        "input_length": n,
        "output_length": n,
    },
    "a table of turns": lambda model, n: {
        "session": n,
        "think": 0,
        "model_name": model,
        **usage(n, ("prompt", "response")),
    },
}


def saved(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        getattr(pd.json_normalize(records), f"to_{path.suffix[1:]}")(path)
    return path


def rows_of(kind):
    return [ROWS[kind](model, n) for n, model in enumerate(MODELS, 1)]


def prompts(source, **options):
    return load_trace(source, **options)["prompt_tokens"].tolist()


@pytest.mark.filterwarnings("ignore:.*times repeat")
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("kind", ROWS)
def test_several_models_are_named_and_one_can_be_chosen(tmp_path, kind, suffix):
    path = saved(tmp_path / f"log.{suffix}", rows_of(kind))
    with pytest.warns(UserWarning, match=rf"{MIXED}.*log\.{suffix}#org/big-1\.5"):
        assert prompts(path) == [1, 2, 3]
    assert (prompts(f"{path}#org/big-1.5"), prompts(f"{path}#small")) == ([1, 3], [2])


def test_a_choice_may_be_a_list_or_a_pattern_and_follow_a_folder_or_glob(tmp_path):
    for number, row in enumerate(rows_of("BurstGPT")):
        saved(tmp_path / f"day#{number}.csv", [row])
    for source in (tmp_path, f"{tmp_path}/", f"{tmp_path}/*.csv"):
        assert prompts(f"{source}#org/*") == [1, 3]
        assert prompts(f"{source}#*") == prompts(f"{source}#small,org/big-1.5") == [1, 2, 3]
    with pytest.raises(
        TraceError, match=r"no model 'tiny'; choose from the models org/big-1\.5 \(2\), small"
    ):
        load_trace(f"{tmp_path}#small,tiny")


def test_another_column_can_be_named_as_the_model(tmp_path):
    frame = pd.DataFrame(
        {"arrival": 0, "route": [*MODELS, None], **usage([1, 2, 3, 4], ("prompt", "response"))}
    )
    with pytest.warns(UserWarning, match=f"{MIXED}.*keep one model's rows"):
        load_trace(frame, columns={"model": "route"})
    frame.to_csv(path := tmp_path / "log.csv")
    with pytest.raises(TraceError, match="it names no model"):
        load_trace(f"{path}#small")
    with pytest.warns(UserWarning, match="left out 1 that name no model"):
        assert prompts(f"{path}#small", columns={"model": "route"}) == [2]


def test_a_scenario_keeps_its_choice(tmp_path):
    path = saved(tmp_path / "log.csv", rows_of("BurstGPT"))
    resolve(workload={"trace": f"{path}#org/big-1.5"}).save(tmp_path / "scenario.toml")
    assert len(qba_gym.simulate(FCFS(), scenario=tmp_path / "scenario.toml").requests) == 2


def test_wekas_sessions_are_replayed_whole_whatever_they_name(tmp_path):
    def session(*models):
        turns = [{"t": 0, "in": 5, "out": 5, "think_time": 0, "model": model} for model in models]
        return {"id": "".join(models), "requests": turns}

    path = saved(tmp_path / "sessions.jsonl", [session("a", "b", "b"), session("a")])
    assert len(load_trace(path)) == 4
    assert load_trace(f"{path}#b")["session"].tolist() == ["abb"] * 3


def test_a_session_may_name_its_model_once(tmp_path):
    turns = [{"input_toks": 5, "output_toks": 5}]
    sessions = [{"session_id": n, "model": model, "sub_requests": turns} for n, model in enumerate(MODELS)]
    with pytest.warns(UserWarning, match=MIXED):
        load_trace(path := saved(tmp_path / "sessions.jsonl", sessions))
    assert load_trace(f"{path}#small")["session"].tolist() == ["1"]


def test_a_fit_is_of_one_model(shared):
    path = shared / "faults/third/spend_logs_three_models.json"
    counts = r"finch-8b \(27\), heron-70b \(12\), wren-1b \(6\)"
    with pytest.warns(UserWarning, match=counts):
        assert len(load_trace(path)) == 45
    with pytest.raises(TraceError, match=f"{counts}.*json#finch-8b"):
        qba_gym.calibrate(path, token_budget=2048)
    with pytest.raises(ValueError, match="these logs are of the models finch-8b"):
        qba_gym.calibrate([f"{path}#finch-8b", f"{path}#heron-70b"], token_budget=2048)
    assert [read_logs(f"{path}#{each}", Options())[0].length for each in ("finch-8b", "*")] == [27, 45]


@pytest.mark.parametrize("files", [1, 3])
def test_a_benchmark_names_one_model_for_each_run(tmp_path, files):
    runs = [
        {
            "model_id": model,
            "start_times": [n],
            "input_lens": [n],
            "output_lens": [2],
            "ttfts": [0.1],
            "itls": [[0.1]],
        }
        for n, model in enumerate(MODELS, 1)
    ]
    for number in range(files):
        source = saved(tmp_path / f"{number}.jsonl", runs[number::files])
    source = source if files == 1 else tmp_path
    with pytest.raises(ValueError, match=r"org/big-1\.5 \(2\), small \(1\)"):
        check_one_model(read_logs(source, Options()))
    logs = read_logs(f"{source}#org/big-1.5", Options())
    assert [log.requests.prompt_tokens[0] for log in logs] == [1, 3]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_number_chooses_a_model_unless_the_file_has_several_runs(tmp_path, suffix):
    rows = [ROWS["BurstGPT"](model, n) for n, model in enumerate(["1", "70", "007", "7#b"], 1)]
    path = saved(tmp_path / f"log.{suffix}", rows)
    chosen = [prompts(f"{path}#{choice}") for choice in ("1", "70", "007", "7#b", "1#70")]
    assert chosen == [[1], [2], [3], [4], [2]]
    with pytest.raises(TraceError, match="no run 2, and has no model '2'; choose from the models"):
        load_trace(f"{path}#2")


@pytest.mark.parametrize("large_bytes", [0, cache.LARGE_BYTES])
@pytest.mark.parametrize(
    ("learned", "judged", "unseen"),
    [
        ("a", "a", range(10, 20)),
        ("a", "b", range(20)),
        ("*", "b", range(10, 20)),
        ("b", "*", range(29, 60)),
        ("b,c", "a,c", range(20, 40)),
    ],
)
def test_what_was_learned_from_is_held_out_of_any_choice(
    tmp_path, monkeypatch, large_bytes, learned, judged, unseen
):
    monkeypatch.setenv("QBA_GYM_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "LARGE_BYTES", large_bytes)
    path = saved(tmp_path / "log.csv", [ROWS["BurstGPT"]("abc"[n % 3], n + 1) for n in range(60)])
    learned, judged = (Source(resolve(workload={"trace": f"{path}#{each}"})) for each in (learned, judged))
    policy = remembering(FCFS(), seen_in(for_tuning(learned)))
    assert unseen_by([policy], judged).windows.rows == unseen
