"""Reading the plug-in's recording as traffic."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import qba_gym
from qba_gym.sizing.logs import read_log
from qba_gym.traffic.traces.collecting import Options

SAMPLE = ROOT / "tests/fixtures/v3/recording.jsonl"
HINTS = ["predicted_tokens", "predicted_long"]


def recording(folder, count=10, version=2, **columns):
    row = json.loads(SAMPLE.read_text().splitlines()[0]) | {"outcome": "finished", "format_version": version}
    rows = pd.DataFrame([row | dict.fromkeys(HINTS)] * count).assign(arrival=np.arange(count), **columns)
    rows["first_token"] = (rows["arrival"] + 0.1).where(rows["response_tokens"] > 0)
    rows["finish"] = rows["arrival"] + 0.9
    rows.to_json(path := folder / "traffic.jsonl", lines=True, orient="records")
    return path


@pytest.mark.parametrize("version", [1, 2])
def test_requests_that_gave_up_are_traffic_of_the_length_that_they_wanted(version, tmp_path):
    random = np.random.default_rng(0)
    prompts = random.choice([50, 900], 6000)
    wanted = random.integers(1, np.where(prompts == 50, 400, 40))
    patience = random.integers(0, 600, 6000) * (random.random(6000) < 0.6)
    gave_up, served = patience < wanted, np.minimum(wanted, patience)
    outcome = np.where(gave_up, "aborted", "finished")
    path = recording(tmp_path, 6000, version, prompt_tokens=prompts, response_tokens=served, outcome=outcome)
    with pytest.warns(UserWarning, match=f"{gave_up.sum():,} of 6,000 requests were given up"):
        trace, again = qba_gym.load_trace(path), qba_gym.load_trace(path)
    lengths = trace["response_tokens"].to_numpy()
    assert (list(trace), trace.equals(again)) == (
        ["arrival", "prompt_tokens", "response_tokens", "priority"],
        True,
    )
    assert (lengths[~gave_up] == wanted[~gave_up]).all()
    assert (lengths[gave_up] > served[gave_up]).all()
    for alike in (prompts == 50, prompts == 900):
        assert lengths[alike].mean() == pytest.approx(wanted[alike].mean(), rel=0.04)
    assert wanted[~gave_up].mean() < 0.85 * wanted.mean(), "whole responses alone would be too short"


def test_a_drawn_length_fits_the_server_and_a_failure_is_dropped(tmp_path):
    lengths = {"prompt_tokens": [10, 990, 2000, 10], "response_tokens": [1500, 0, 0, 0]}
    path = recording(tmp_path, 4, outcome=["capped", "aborted", "aborted", "failed"], **lengths)
    with pytest.warns(UserWarning, match="dropped 1 of 4"):
        assert qba_gym.load_trace(path)["response_tokens"].tolist() == [1500, 1010, 1]


def test_calibration_has_only_what_the_server_did(tmp_path):
    path = recording(tmp_path, 4, outcome=["finished", "aborted"] * 2, response_tokens=[50, 0, 60, 7])
    with pytest.warns(UserWarning, match="dropped 1 of 4 requests that have no timings"):
        assert read_log(path, Options()).requests.response_tokens.tolist() == [50, 60, 7]


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"predicted_long": 0, "predicted_tokens": range(10)},
        {"predicted_long": 1, "predicted_tokens": 4096},
        {"predicted_long": [0, 1] * 5, "predicted_tokens": 4096},
        {"predicted_long": [0, 1, *[None] * 8], "predicted_tokens": [5, 900, *[None] * 8]},
    ],
)
def test_predictions_of_version_1_that_say_nothing_are_none(columns, tmp_path):
    assert {*HINTS}.isdisjoint(qba_gym.load_trace(recording(tmp_path, version=1, **columns)))


@pytest.mark.parametrize("version", [1, 2])
def test_hints_are_kept(version, tmp_path):
    hints = {"predicted_tokens": [5, 900] * 5, "predicted_long": [False, True] * 5}
    path = recording(tmp_path, version=version, **hints | {"predicted_long": [0, 1] * 5})
    assert qba_gym.load_trace(path)[HINTS].to_dict("list") == hints


def test_a_few_hints_are_not_used_and_a_few_gaps_are_filled(tmp_path):
    hints = {"predicted_tokens": [7, *[None] * 9], "predicted_long": [None, *[0, 1] * 4, None]}
    with pytest.warns(UserWarning, match="only 1 of 10 requests had that hint"):
        trace = qba_gym.load_trace(recording(tmp_path, prompt_tokens=range(20, 30), **hints))
    assert ("predicted_tokens" in trace, trace["predicted_long"].tolist()) == (
        False,
        [False, *[False, True] * 4, True],
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("hole", [1, 65_536, 89_352, 20 << 20])
def test_the_hole_that_copytruncate_left_in_an_earlier_releases_file_is_skipped(hole, pack, tmp_path):
    whole = qba_gym.load_trace(path := recording(tmp_path))
    path.write_bytes(pack(bytes(hole) + path.read_bytes()))
    pd.testing.assert_frame_equal(qba_gym.load_trace(path), whole)


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a newer qba-gym recorded it"):
        qba_gym.load_trace(recording(tmp_path, version=3))


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("kept", [1, 40, -2])
def test_a_last_line_that_was_cut_short_is_left_out(tmp_path, count, kept):
    *lines, last = (path := recording(tmp_path, count)).read_text().splitlines(keepends=True)
    path.write_text("".join(lines) + last[:kept])
    with pytest.warns(UserWarning, match=f"line {count} is cut short"):
        assert len(qba_gym.load_trace(path)) == count - 1


def test_no_other_damaged_line_is_left_out(tmp_path):
    line = recording(tmp_path).read_text().splitlines()[0]
    plain = '{"arrival": 0, "prompt_tokens": 5, "response_tokens": 5}'
    for lines in ([line, line[:40], line], [line, line[:40], ""], [plain, plain[:40]]):
        (path := tmp_path / "damaged.jsonl").write_text("\n".join(lines))
        with pytest.raises(qba_gym.TraceError, match="line 2 is not valid JSON"):
            qba_gym.load_trace(path)
