"""A trace's hash ids follow their requests through every container, and through the cache."""

import numpy as np
import pandas as pd
import pytest

from qba_gym import TraceError, load_trace
from qba_gym.scenario import Workload
from qba_gym.workloads.traces import shared as cache
from qba_gym.workloads.traces.reading import Options, read_trace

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
