"""A trace's hash ids follow their requests through every container, and through the cache."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qba_gym
from qba_gym import TraceError, load_trace
from qba_gym.scenario import Workload
from qba_gym.traffic.traces import shared as cache
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace

LOG = pd.DataFrame(
    {
        "timestamp": [30, 10, 20, 0, 40],
        "input_length": [600, 700, 800, 900, 5],
        "output_length": [1, 0, 3, 4, 5],
        "error": ["", "", "", "", "timeout"],
        "hash_ids": [[1, 2**62 + 1], [3], None, [1, 4], [9]],
    }
)
SAVERS = {
    "jsonl": lambda path: LOG.to_json(path, orient="records", lines=True),
    "json": lambda path: LOG.to_json(path, orient="records"),
    "columns.json": LOG.to_json,
    "parquet": LOG.to_parquet,
}


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("kind", [*SAVERS, "frame"])
def test_ids_are_in_arrival_order_without_dropped_rows(kind, is_mapped, tmp_path, monkeypatch):
    if is_mapped:
        monkeypatch.setattr(cache, "LARGE_BYTES", 0)
    if kind in SAVERS:
        SAVERS[kind](tmp_path / kind)
    workload = Workload(trace=str(tmp_path / kind) if kind in SAVERS else LOG)
    plain, trace = cache.open_trace(workload), cache.open_trace(workload, hashes=True)
    assert plain.hashes is None
    assert list(plain.columns) == list(trace.columns)
    offsets, ids, tokens = trace.hashes
    assert (offsets.tolist(), ids.tolist(), tokens) == ([0, 2, 2, 4], [1, 4, 1, 2**62 + 1], 512)
    assert offsets.dtype == ids.dtype == np.int64


@pytest.mark.filterwarnings("ignore:.*dropped")
def test_load_trace_adds_ids_only_when_asked():
    assert "hash_ids" not in load_trace(LOG)
    assert "hash_ids" not in load_trace(LOG.drop(columns="hash_ids"), hash_ids=True)
    loaded = load_trace(LOG, hash_ids=True)
    assert list(map(list, loaded["hash_ids"])) == [[1, 4], [], [1, 2**62 + 1]]
    assert read_trace(loaded, Options(), hashes=True).hashes.tokens is None
    assert read_trace(LOG.assign(hash_ids=None), Options(), hashes=True).hashes.offsets.tolist() == [0] * 4


@pytest.mark.parametrize("bad", ["[1, 2]", [1.5], [None], [2**70], 7])
def test_other_ids_are_refused(bad):
    with pytest.raises(TraceError, match="64-bit whole numbers"):
        load_trace(LOG.assign(hash_ids=[bad] * 5), hash_ids=True)


def test_bailian_blocks_have_16_tokens(shared):
    trace = read_trace(shared / "traces/excerpts/bailian_traceA_subsample_24.jsonl", Options(), hashes=True)
    assert trace.hashes.tokens == 16
    assert len(trace.hashes.offsets) == 25


ODD_NUMBERS = st.sampled_from(
    [0, 7, 7, 7, 12, 12, 300, 2.0, 0.5, -1, 2**53 + 1, 2**64, float("nan"), None, "7", True]
)


@settings(max_examples=150)
@given(
    st.lists(st.integers(1, 99), min_size=8, max_size=8),
    st.dictionaries(st.integers(0, 7), ODD_NUMBERS, max_size=2),
)
def test_both_readers_of_json_lines_agree(tmp_path_factory, numbers, changes):
    """A comment at the end sends a file to the slower one."""
    values = [changes.get(position, number) for position, number in enumerate(numbers)]
    keys = ("timestamp", "input_length", "output_length")
    records = [
        dict(zip(keys, values[first:], strict=False), hash_ids=[values[first + 3]]) for first in (0, 4)
    ]
    path, results = tmp_path_factory.getbasetemp() / "lines.jsonl", []
    for ending in ("", "# end\n"):
        path.write_text("".join(json.dumps(record) + "\n" for record in records) + ending)
        try:
            with warnings.catch_warnings(action="ignore"):
                results.append(qba_gym.load_trace(path, hash_ids=True).to_json(double_precision=15))
        except qba_gym.TraceError as error:
            results.append(str(error))
    assert results[0] == results[1]


@pytest.mark.parametrize("late_time", [9000, 9000.5])
def test_json_lines_may_change_after_arrows_first_block(tmp_path, late_time):
    times = [*range(6000), late_time, 9001]
    ids = [[]] * 3000 + [[1, 2]] + [[]] * 2999 + [list(range(50_000)), [3]]
    records = (
        {"timestamp": time, "input_length": 5, "output_length": 7, "hash_ids": own}
        for time, own in zip(times, ids, strict=True)
    )
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    frame = load_trace(tmp_path / "log.jsonl", time_unit="s", hash_ids=True)
    assert frame["arrival"].tolist() == times
    assert [own.tolist() for own in frame["hash_ids"]] == ids
