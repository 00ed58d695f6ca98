"""Arrow reads a CSV file only where it gives what Python's csv and the cell parsers would."""

from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from qba_gym import TraceError
from qba_gym.traffic.traces import tables
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.reading import read_trace

TIMES = [
    ["0", "750", "1.500", "2.250", "12.000"],
    ["0", "1.5", "1,5", "1,500", ".5", "5.", "1e3", "+7", "-2", " 3 ", "0x10", "inf", "", "1_000"],
    ["1700000000", "1700000000.25", "1.70E+09", "01700000001"],
    ["2024-05-12 09:30:00", "2024-05-12T09:30:00.1234567", "2024-05-12", "2024-05-12 09:31", "2024-05-12T09"],
    [
        "2024-05-12T09:30:00Z",
        "2024-05-12 09:30:00+02:00",
        "2024-05-12 09:30:00-0130",
        "2024-05-12 09:30:00+01",
    ],
    ["1800-05-12 09:30:00", "2250-05-12 09:30:00"],
]
LENGTHS = ["5", "1024", "374", "007"] * 8 + [
    "0",
    "-1",
    "+5",
    " 5",
    "5 ",
    "0x1F",
    "1.024",
    "5.0",
    "",
    "3000000000",
]
NOTES = ["a", "", "é"] * 6 + ["# remark", " # remark", "#12", "```", '"q"']
ROWS = st.sampled_from(TIMES).flatmap(
    lambda times: st.lists(
        st.tuples(*map(st.sampled_from, (NOTES, times, LENGTHS, ["", "", "200", "bad"]))),
        min_size=1,
        max_size=4,
    )
)


def outcome(path, options):
    try:
        trace = read_trace(path, options)
    except TraceError as error:
        return type(error)
    return trace._replace(columns={name: column.tolist() for name, column in trace.columns.items()})


@settings(max_examples=120)
@given(
    ROWS,
    st.sampled_from(",;\t|"),
    st.sampled_from([None, ".", ","]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["error", "error", ""]),
)
@example([("a", "750", "5", ""), ("a", "1.500", "5", "")], "\t", ",", "\n", "error")
@example([("a", "750", "5", ""), ("a", "1.500", "5", "")], ",", ",", "\n", "error")
@example([("a", "0", "0x1F", "")], ",", None, "\n", "error")
@example([("a", "0", "5", ""), ("# remark", "1", "5", "")], ",", None, "\n", "error")
@example([("a", "0", "5", "bad")], ",", None, "\n", "")
@example([("a", "1800-05-12 09:30:00", "5", "")], ",", None, "\n", "error")
def test_both_readers_give_one_answer(tmp_path, rows, delimiter, decimal, ending, last_name):
    lines = [("note", "arrival", "prompt_tokens", "response_tokens", last_name)]
    lines += [(note, time, length, "7", last) for note, time, length, last in rows]
    path, options = tmp_path / "log.csv", Options(decimal=decimal)
    path.write_bytes("".join(delimiter.join(line) + ending for line in lines).encode())
    fast = outcome(path, options)
    with mock.patch.object(tables._CsvReader, "_parse", return_value=None):
        assert outcome(path, options) == fast
