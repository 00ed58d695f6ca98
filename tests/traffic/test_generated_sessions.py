"""The built-in trace of generated sessions."""

import json

import numpy as np
import pytest

import qba_gym
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.errors import TraceError
from qba_gym.traffic.traces.generated import GENERATED_SESSIONS, generated_sessions
from qba_gym.traffic.traces.reading import read_trace
from qba_gym.traffic.traces.shared import content_digest


@pytest.fixture(scope="module")
def turns():
    return qba_gym.load_trace(GENERATED_SESSIONS)


def test_it_never_changes():
    assert content_digest(generated_sessions())[:12] == "4e56275f3cf2"


def test_it_resembles_the_real_sessions(turns):
    """The figures are of the odd-numbered ones, each cut before its first turn of over 131,072 tokens."""
    later = turns["turn"] > 0
    assert (turns["prompt_tokens"] + turns["response_tokens"]).max() <= 131_072
    assert [
        len(turns) / turns["session"].nunique(),
        turns["prompt_tokens"].mean(),
        turns["response_tokens"].mean(),
        turns["think"][later].clip(upper=600).mean(),
        (turns["shared_tokens"] < turns["prompt_tokens"].shift() / 2)[later].mean(),
    ] == pytest.approx([48.0, 78_262, 424, 59.1, 0.00987], rel=0.12)


def test_the_reader_of_tables_takes_it_as_it_is(turns):
    some = turns[turns["session"].astype(int) < 100]
    read = read_trace(some, Options())
    assert read.notes == []
    for name, column in generated_sessions().columns.items():
        assert np.array_equal(read.columns[name], column[: len(some)]), name


def test_it_is_described_without_a_file_but_calibrates_nothing(cli):
    assert json.loads(cli("trace", GENERATED_SESSIONS, "--json").stdout)["sessions"] == 4992
    with pytest.raises(TraceError, match="no timings of a server"):
        read_trace(GENERATED_SESSIONS, Options(), timings=True)
