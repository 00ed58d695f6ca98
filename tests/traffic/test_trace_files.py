"""Logs as people really save them give the clean result, or a refusal that names the cause."""

import contextlib
import functools
import gzip
import io
import json
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from qba_gym import TraceError, load_trace
from qba_gym.traffic.traces import files, tables

gzipped = functools.partial(gzip.compress, mtime=0)  # or the time would get into test ids and fuzzed bytes

EXPECTED = [[0.0, 1024, 10], [1.5, 374, 2000], [86402.25, 12, 7]]
HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
CSV = HEADER + "0,1024,10\n1.5,374,2000\n86402.25,12,7\n"
RECORDS = [{"timestamp": int(t * 1000), "input_length": p, "output_length": r} for t, p, r in EXPECTED]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.read_csv(io.StringIO(CSV))


def dated(*times):
    return "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(
        f'"{t}",{p},{r}\n' for t, (_, p, r) in zip(times, EXPECTED, strict=False)
    )


SAME = {
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cp1252": CSV.replace("\n", ",café\n").encode("cp1252"),
    "cr": CSV.replace("\n", "\r"),
    "gzip": gzipped(CSV.encode()),
    "parquet": FRAME.to_parquet(),
    "semicolons": "sep=;\n"
    + CSV.replace(",", ";").replace(".", ",").replace("1024", "1.024").replace("2000", "2.000"),
    "header spelling": CSV.replace(HEADER, " Arrived At , NUM_PREFILL_TOKENS,num decode tokens\n"),
    "title and blanks": "Requests, May\n,,\n\n" + CSV.replace("\n1.5", "\n\n,,\n# lunch\n1.5") + "\n\n",
    "number spellings": HEADER + '0.00,"1,024",10.0\n 1.5e0 ,374.00,"2,000"\n"86,402.25",+12,7\n',
    "unsorted and reordered": FRAME.iloc[::-1, ::-1].to_csv(),
    "trailing commas": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "joined files": CSV.replace("1.5", HEADER + "1.5"),
    "text over lines": FRAME.assign(prompt='say "hi",\n5,6,7').to_csv(index=False),
    "named offsets": dated(
        "2024-03-31 01:59:59 GMT+1", "2024-03-31 03:00:00.5 UTC+02", "2024-04-01 06:30:01.25 GMT+5:30"
    ),
    "thousands dots": "timestamp\tinput_length\toutput_length\n"
    "0\t1.024\t10\n1.500\t374\t2.000\n86.402.250\t12\t7\n",
    "omitted remarks": CSV.replace(HEADER, HEADER.strip() + ",remark\n").replace("2000", "2000,slow"),
    "hash ids": FRAME.set_axis(["#1", "#2", "#3"]).to_csv(sep=";"),
    "epoch": HEADER + "1700000000,1024,10\n1700000001.5,374,2000\n1700086402.25,12,7\n",
    "servegen": CSV.replace(HEADER, "timestamp,input_tokens,output_tokens\n"),
    "offsets": dated("2024-05-12T00:00:00Z", "2024-05-12 02:00:01.5+02:00", "2024-05-12 19:00:02.25 -0500"),
    "us dates": dated("5/12/2024 11:00:00 PM", "5/12/2024 11:00:01.5 PM", "5/13/2024 11:00:02.25 PM"),
    "day first": dated("12/05/24 23:00:00", "12/05/24 23:00:01,5", "13/05/24 23:00:02,25"),
    "dotted dates": dated("01.02.2024 09:00:00", "01.02.2024 09:00:01.5", "02.02.2024 09:00:02.25"),
    "month names": dated(
        "May 12, 2024 09:00:00 CEST", "12 May 2024 09:00:01.5 CEST", "13-May-2024 09:00:02.25 CEST"
    ),
    "jsonl utf-16": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "jsonl gzip": gzipped(JSONL.encode("utf-8-sig")),
    "jsonl spellings": JSONL.replace("1024", '"1,024"')
    .replace("374", "374.0")
    .replace('"timestamp": 0', '"Timestamp": "0"'),
    "json list": json.dumps(RECORDS, indent=2),
    "json wrapped": json.dumps({"note": "x", "requests": RECORDS}, indent=2),
    "json columns": FRAME.to_json(),
}


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **options):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_trace(tmp_path / "log", **options).to_numpy().tolist()

    return save_and_load


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAME)
def test_a_resaved_file_gives_the_clean_result(load, name):
    assert load(SAME[name]) == EXPECTED


def test_dataframes_with_dates_text_and_empty_rows():
    times = pd.Timestamp("2024-05-12", tz="Europe/Paris") + pd.to_timedelta(FRAME["arrived_at"], unit="s")
    frame = pd.DataFrame(
        {"TIMESTAMP": times, "ContextTokens": ["1,024", 374, 12.0], "GeneratedTokens": [10, 2000, 7]}
    )
    for table in (frame, frame.reindex([0, 9, 1, 2]), frame.set_index("TIMESTAMP"), FRAME):
        before = table.copy()
        assert load_trace(table).to_numpy().tolist() == EXPECTED
        assert table.equals(before)


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (
            dated("01/02/2024 09:00:00", "01/02/2024 09:00:01.5", "02/02/2024 09:00:02.25"),
            "day_first=True",
            {"day_first": True},
        ),
        (
            CSV.replace(HEADER, "t,in,out\n"),
            "columns=",
            {"columns": {"arrival": "t", "prompt_tokens": "in", "response_tokens": "out"}, "time_unit": "s"},
        ),
        (CSV.replace(HEADER, "TIMESTAMP,ContextTokens,GeneratedTokens\n"), "time_unit=", {"time_unit": "s"}),
        (
            CSV.replace(HEADER, "timestamp,input_length,output_length\n"),
            "look like another unit",
            {"time_unit": "s"},
        ),
        (
            HEADER + "1700000000000,1024,10\n1700000001500,374,2000\n1700086402250,12,7\n",
            "look like another unit",
            {"time_unit": "ms"},
        ),
        (
            HEADER.replace(",", ";")
            + "0;1024;10\n1.500;374;2000\n86.402.250;12;7\n".replace("86.402.250", "86.402"),
            "decimal=",
            None,
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(load, content, message, options):
    with pytest.raises(TraceError, match=message):
        load(content)
    if options:
        assert load(content, **options) == EXPECTED
    else:
        assert [load(content, decimal=mark)[1][0] for mark in ".,"] == [1.5, 1500]


def test_a_named_time_column_needs_its_unit(load):
    content = CSV.replace("arrived_at", "sent")
    with pytest.raises(TraceError, match="time_unit="):
        load(content, columns={"arrival": "sent"})
    assert load(content, columns={"sent": "arrival"}, time_unit="s") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CSV.replace("374", "many"),
            "log: line 3, column 'num_prefill_tokens': 'many' should be a whole number",
        ),
        ("title\n\n" + CSV.replace("374", "-374"), "line 5, column 'num_prefill_tokens': -374"),
        (CSV.replace("374", "3.745"), "line 3, column 'num_prefill_tokens': '3.745'"),
        (CSV.replace("374", "1e30"), "line 3"),
        (CSV.replace("1.5", "nan"), "line 3, column 'arrived_at'"),
        (CSV.replace("1.5", ""), "line 3, column 'arrived_at': an empty cell"),
        (CSV.replace("1.5", "#DIV/0!"), "line 3, column 'arrived_at': '#DIV/0!'"),
        (CSV[:-3], "line 4 has 2 values"),
        (CSV.replace("\n", ",9\n").replace("1.5,", ""), "line 3 has 3 values"),
        (CSV.replace("\n", ",\n").replace("374", "1,374"), "line 3 has 5 values"),
        (dated("23-11-16 23:59:59", "23-11-17 00:00:01"), "two-digit year"),
        (CSV.replace("1024", "1,024"), "line 2 has 4 values"),
        (CSV.replace("\n", ",x\n").replace("10,x", '10,"x'), "line 2 is not valid CSV"),
        (CSV.replace("1.5", "1700000000"), "line 3, column 'arrived_at': this time is over a year"),
        (CSV.replace("\n", ",arrived_at\n", 1), "two columns named"),
        (dated("2024-05-12 00:00:00", "2024-05-12 00:00:01+02:00"), "line 3.*time zone"),
        (dated("2024-05-12 00:00:00", "00:01.5"), "line 3.*should be a date"),
        (dated("2024-05-12 00:00:00", "2024-13-05 00:00:00"), "line 3.*should be a date"),
        (JSONL.replace("374", "null"), "line 2, column 'input_length': an empty cell"),
        (JSONL.replace("374", "true"), "line 2, column 'input_length'"),
        (JSONL[:-9], "line 3 is not valid JSON"),
        (gzipped(CSV.encode())[:-12], "damaged"),
        (FRAME.to_parquet()[:-20], "damaged"),
        (b"PK\x03\x04", "Excel workbook"),
        ("", "empty"),
        (HEADER, "no requests"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(load, content, message):
    with pytest.raises(TraceError, match=message):
        load(content)


def test_lines_are_counted_across_the_fast_and_the_careful_reader(load, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK", 64)
    rows = [f"{index if index < 30 else index + 0.5},5,{index + 1}\n" for index in range(100)]
    assert [row[2] for row in load(HEADER + "".join([*rows[:60], "\n", *rows[60:]]))] == list(range(1, 101))
    with pytest.raises(TraceError, match="line 93,"):
        load(HEADER + "".join([*rows[:60], "\n", *rows[60:90], "91,x,5\n"]))


def test_failed_requests_are_dropped_with_one_warning_and_duplicates_are_kept(load):
    benchmark = {
        "start_times": [7, 8, 8, 9, 9],
        "input_lens": [5] * 5,
        "output_lens": [0, 3, 3, 4, 4],
        "errors": ["", "", "", "timeout", None],
    }
    with pytest.warns(UserWarning, match="dropped 2 of 5") as caught:
        assert load(json.dumps(benchmark)) == [[0, 5, 3], [0, 5, 3], [1, 5, 4]]
    assert len(caught) == 1


def test_any_log_may_mark_its_failures(load):
    failed = {"timestamp": 7, "input_length": 5, "output_length": None, "error": "timeout"}
    with pytest.warns(UserWarning, match="dropped 1 of 4"):
        assert load(JSONL + json.dumps(failed)) == EXPECTED


def test_a_rate_does_not_silently_replace_unrecognised_times(load):
    with pytest.warns(UserWarning, match="'created_at' is not read"):
        load(CSV.replace("arrived_at", "created_at"), rate=1)


def test_close_arrivals_stay_apart_and_rounded_dates_are_pointed_out(load):
    rows = [
        {"arrival_time_ns": 1_700_000_000_000_000_000 + late, "input_toks": 5, "output_toks": 5}
        for late in (0, 1)
    ]
    assert [row[0] for row in load(json.dumps(rows))] == [0, 1e-9]
    with pytest.warns(UserWarning, match="bursts are false"):
        load(dated(*["5/13/2024 9:00"] * 3))


def test_a_higher_rate_compresses_time(load):
    assert [load(CSV, rate=rate)[-1][0] for rate in (1, 10)] == pytest.approx([3, 0.3])


@pytest.mark.parametrize(
    ("piece", "megabytes", "message"),
    [(b"1,1,1\n", 320, "over 50,000,000 rows"), (b"1", 1000, "over the limit of 16 MB")],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_bomb_is_refused_in_little_memory(tmp_path, piece, megabytes, message):
    (tmp_path / "bomb.gz").write_bytes(
        gzipped(HEADER.encode()) + gzipped(piece * (2**20 // len(piece))) * megabytes
    )
    code = (
        "import qba_gym\ntry: qba_gym.load_trace('bomb.gz')\nexcept qba_gym.TraceError as e: "
        "print(e, open('/proc/self/status').read())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert message in printed
    assert int(printed.split("VmHWM:")[1].split()[0]) < 400_000


def test_the_size_limits(load, monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT_BYTES", 100)
    with pytest.raises(TraceError, match="unpacks to over"):
        load(SAME["json list"])
    monkeypatch.setattr(files, "MAX_ROWS", 2)
    with pytest.raises(TraceError, match="over 2 rows"):
        load(SAME["parquet"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", SAME)
def test_a_mangled_file_gives_a_sound_trace_or_our_own_error(load, name):
    original = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    pieces = [
        b"",
        b",",
        b";",
        b'"',
        b"\n",
        b"\r",
        b"\0",
        b"-",
        b".",
        b"e999",
        b"9" * 25,
        b"{",
        b"[",
        b"]",
        b"null",
        b"\xff",
        b"\\ud800",
        b" ",
        b"/",
    ]
    rng = random.Random(name)
    for _ in range(60):
        content = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(content))
            content[at : at + rng.choice([0, 1, 1, 5])] = rng.choice([*pieces, rng.randbytes(1)])
        with contextlib.suppress(TraceError):
            rows = np.array(load(bytes(content)))
            assert rows[0, 0] == 0
            assert np.isfinite(rows).all()
            assert (np.diff(rows[:, 0]) >= 0).all()
            assert (rows[:, 1:] >= 1).all()
