"""A log as a header and chunks of Arrow columns, from a DataFrame, Parquet or CSV."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from qba_gym.traffic.traces import files
from qba_gym.traffic.traces.cells import YEARS
from qba_gym.traffic.traces.errors import NoRequestsError, TraceError
from qba_gym.traffic.traces.formats import plain
from qba_gym.traffic.traces.layouts import Layout, find_layout, model_positions, unrecognised

Positions = Mapping[str, int]  # of roles in a header

_CHUNK_ROWS = 1 << 17
# Benchmarks save the gaps between a request's tokens, or each token's time.
_OF_TOKENS: dict[str, Callable[[Iterable[float]], float]] = {"decode_time": sum, "first_token": min}

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # lines
_PADDING_AFTER_QUOTE = re.compile(rf'" +(?=[{_DELIMITERS}\r\n]|$)')
_BLOCK = 16 << 20
_TIME_TYPES = (pa.timestamp("ns", "UTC"), pa.timestamp("ns"), pa.int64())
# Arrow would split a quoted cell, take a comment for a row, read hexadecimal, and take UTF-16 for UTF-8.
_NOT_CLEAN = (b'"', b"# ", b"0x", b"0X", b"\0")
_TOTALS = r'"?(?i:(grand )?totals?):?"?'  # the label of a spreadsheet's last row


class Chunk(NamedTuple):
    columns: dict[str, Any]  # an Arrow array for each role
    places: Sequence[int]  # each row's line or row number

    def keep(self, is_kept: np.ndarray) -> "Chunk":
        columns = {role: cells.filter(pa.array(is_kept, pa.bool_())) for role, cells in self.columns.items()}
        return Chunk(columns, np.asarray(self.places)[is_kept])


class Table(NamedTuple):
    header: Sequence[Any]
    layout: Layout
    chunks: Callable[[Positions], Iterable[Chunk]]
    place: str = "row"
    delimiter: str = ","
    settings: Mapping[str, Any] = {}  # of a benchmark's run, by dotted path
    is_one_of_runs: bool = False  # its file has several
    notes: Sequence[str] = ()

    def name_of(self, role: str) -> Any:
        return self.header[self.layout.positions[role]]

    @property
    def model(self) -> str:
        """The one that a benchmark names for its whole run."""
        names = [name for name, value in self.settings.items() if isinstance(value, str)]
        position = model_positions(names).get("model")
        return "" if position is None else self.settings[names[position]]


def layout_of(header: Sequence[Any], columns: Mapping[str, str]) -> Layout:
    layout = find_layout(header, columns)
    if layout is None:
        raise unrecognised(header, columns)
    return layout


def as_arrow(values: Any, role: str) -> Any:
    """Values of one type keep it. A mixture becomes text, which the cell parsers sort out."""
    try:
        array = _id_lists(values) if role == "hash_ids" else pa.array(values, from_pandas=True)
        if pa.types.is_list(array.type) and role in _OF_TOKENS:
            return pa.array(
                [_OF_TOKENS[role](map(float, times)) if times else None for times in array.to_pylist()],
                pa.float64(),
            )
        if role == "hash_ids" or not pa.types.is_nested(array.type):
            return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    except (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError):
        if role == "hash_ids":
            raise TraceError(
                "its hash_ids should all be lists of 64-bit whole numbers; correct them"
            ) from None
    return pa.array(
        [None if value is None else str(value)[:200].encode(errors="replace") for value in values],
        pa.string(),
    )


def _id_lists(values: Any) -> Any:
    """An id of 2^63 or more is kept as the signed one with the same bits."""
    with contextlib.suppress(OverflowError, pa.ArrowInvalid):
        return pa.array(values, from_pandas=True)

    def signed(ids: Any) -> list[Any]:
        return [each - 2**64 if isinstance(each, int) and 2**63 <= each < 2**64 else each for each in ids]

    return pa.array([signed(ids) if isinstance(ids, list) else ids for ids in values], from_pandas=True)


def chunks_of(rows: Iterator[tuple[Any, ...]], roles: Iterable[str]) -> Iterator[Chunk]:
    """Each row is its place, and then a value for each role."""
    while batch := list(itertools.islice(rows, _CHUNK_ROWS)):
        places, *cells = zip(*batch, strict=True)
        yield Chunk({role: as_arrow(column, role) for role, column in zip(roles, cells, strict=True)}, places)


def from_columns(
    header: Sequence[Any], layout: Layout, column_at: Callable[[int], Any], places: Sequence[int], place: str
) -> Table:
    """A table that is already in memory."""
    files.check_rows(len(places))

    def chunks(positions: Positions) -> Iterator[Chunk]:
        yield Chunk({role: as_arrow(column_at(at), role) for role, at in positions.items()}, places)

    return Table(header, layout, chunks, place)


def from_frame(frame: Any, columns: Mapping[str, str]) -> Table:
    if frame.index.name is not None and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    header, layout = list(frame.columns), layout_of(list(frame.columns), columns)
    places: Sequence[int] = range(1, len(frame) + 1)
    if frame.iloc[:, layout.positions["prompt_tokens"]].hasnans:  # as in a spreadsheet's empty rows
        is_filled = frame.notna().any(axis=1).to_numpy()
        frame, places = frame[is_filled], (is_filled.nonzero()[0] + 1).tolist()
    return from_columns(header, layout, lambda at: frame.iloc[:, at], places, "row")


def from_parquet(path: Path, columns: Mapping[str, str]) -> Table:
    file = pq.ParquetFile(path)
    files.check_rows(file.metadata.num_rows)
    header = _flattened(file.schema_arrow.empty_table()).column_names

    def chunks(positions: Positions) -> Iterator[Chunk]:
        names, first = {role: header[at] for role, at in positions.items()}, 1
        with file:
            for batch in file.iter_batches(_CHUNK_ROWS, columns=list(set(names.values()))):
                files.check_rows(first + len(batch) - 1)
                leaves = _flattened(pa.table(batch))
                cells = {role: as_arrow(leaves[name].combine_chunks(), role) for role, name in names.items()}
                yield Chunk(cells, range(first, first + len(batch)))
                first += len(batch)

    return Table(header, layout_of(header, columns), chunks)


def _flattened(table: Any) -> Any:
    """With each field of a struct as a column, named by its dotted path."""
    return _flattened(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def from_delimited(path: Path, columns: Mapping[str, str], decimal: str | None) -> Table:
    files.check_limits(path)
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_BYTES))
    widest: list[str] = []
    with files.open_text(path) as file:
        lines = [line[: 1 << 16] for line in itertools.islice(file, _HEADER_WITHIN)]
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if layout := find_layout(header, columns):
                reader = _CsvReader(path, delimiter, header, number, decimal)
                return Table(header, layout, reader.chunks, "line", delimiter)
            if sum(map(bool, header)) > sum(map(bool, widest)):
                widest = header
    if not any(name.strip() for name in widest):
        raise NoRequestsError("it is empty")
    raise unrecognised(widest, columns)


class _CsvReader:
    """Arrow reads while the rows are clean; then Python's csv takes over."""

    def __init__(self, path: Path, delimiter: str, header: list[str], line: int, decimal: str | None) -> None:
        self._path, self._delimiter, self._header, self._lines_read = path, delimiter, header, line
        # Arrow takes 1.500 for one and a half. Where it need not be, the cell parsers get the text.
        has_points = decimal == "." or (decimal is None and delimiter == ",")
        self._time_types = (*_TIME_TYPES, pa.float64() if has_points else pa.string())

    def chunks(self, positions: Positions) -> Iterator[Chunk]:
        is_named = self._header[-1].strip()  # values under no name mean that a row has shifted
        has_lone_returns = b"\r" in files.head_of(self._path)[:-1].replace(b"\r\n", b"")
        if not is_named or has_lone_returns or not (yield from self._clean_chunks(positions)):
            yield from chunks_of(self._rows(list(positions.values())), positions)

    def _clean_chunks(self, positions: Positions) -> Generator[Chunk, None, bool]:
        """Returns whether it reached the end of the file."""
        time_types = list(self._time_types)
        with files.open_bytes(self._path) as file:
            for _ in range(self._lines_read):
                file.readline()
            buffer = bytearray(_BLOCK)
            while size := file.readinto(buffer):  # type: ignore[attr-defined]
                buffer[size:] = file.readline()
                if any(_contains(buffer, mark) for mark in _NOT_CLEAN) or _ends_in_totals(buffer):
                    return False
                while (table := self._parse(buffer, positions, time_types[0])) is None:
                    del time_types[0]
                    if not time_types:
                        return False
                lines = range(self._lines_read + 1, self._lines_read + 1 + len(table))
                self._lines_read += len(table)
                yield Chunk({role: table[str(at)] for role, at in positions.items()}, lines)
                buffer = bytearray(_BLOCK)
        return True

    def _parse(self, block: bytearray, positions: Positions, time_type: Any) -> Any:
        kinds = {"arrival": time_type, "prompt_tokens": pa.int32(), "response_tokens": pa.int32()}
        types = {str(at): kinds.get(role, pa.string()) for role, at in positions.items()}
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block),
                pyarrow.csv.ReadOptions(column_names=[str(at) for at in range(len(self._header))]),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
            )
        except pa.ArrowInvalid:
            return None
        if "arrival" in positions and pa.types.is_timestamp(time_type):
            extremes = pc.min_max(table[str(positions["arrival"])]).as_py().values()
            if not all(YEARS[0] <= time.year <= YEARS[1] for time in extremes):
                return None
        return table

    def _rows(self, positions: list[int]) -> Iterator[tuple[Any, ...]]:
        width = max(at for at, name in enumerate(self._header) if name.strip()) + 1
        names = [plain(self._header[at]) for at in positions]
        with files.open_text(self._path) as file:
            lines = itertools.islice(file, self._lines_read, None)
            reader = csv.reader(
                map(_unpadded, lines), delimiter=self._delimiter, skipinitialspace=True, strict=True
            )
            line, usual, ends_in_number = self._lines_read + 1, 0, False
            try:
                for row in reader:
                    start, line = line, self._lines_read + reader.line_num + 1
                    if not "".join(row).strip(" \t\xa0\x1a") or _is_remark(row, width):
                        continue
                    if not row[0][:1].isdigit() and re.fullmatch(_TOTALS, row[0].strip()):
                        raise TraceError(f"line {start:,} is a row of totals ({row[0]!r}); remove it")
                    cells = [row[at][:200] if at < len(row) else "" for at in positions]
                    if not cells[0][:1].isdigit() and list(map(plain, cells)) == names:
                        continue  # joined files repeat the header
                    usual = usual or len(row)
                    # A row may leave off a last column of text, but otherwise its values have shifted.
                    ends_in_number |= len(row) >= width and row[width - 1][:1].isdigit()
                    is_short = len(row) < width and ends_in_number
                    if is_short or len(row) > max(width, usual) or "".join(row[width:]).strip():
                        raise TraceError(
                            f"line {start:,} has {len(row)} values, but the header names {width}; give each "
                            f"column one, and quote any that holds {self._delimiter!r}"
                        )
                    yield start, *cells
            except csv.Error as error:
                raise TraceError(
                    f"line {line:,} is not valid CSV ({error}); look for a stray quote"
                ) from None


def _contains(block: bytearray, mark: bytes) -> bool:
    """Looks for its single bytes first, which is many times faster and usually settles it."""
    return all(byte in block for byte in mark) and mark in block


def _ends_in_totals(block: bytearray) -> bool:
    return bool(re.search(f"\n{_TOTALS}[{_DELIMITERS}]".encode(), block[-4096:]))


def _is_remark(row: list[str], width: int) -> bool:
    """A comment or a Markdown fence. A full row that begins with #N/A or an id such as #12 is neither."""
    return row[0].startswith("# ") or (len(row) < width and row[0].startswith(("#", "```")))


def _unpadded(line: str) -> str:
    """Strict CSV, which reports an unclosed quote, allows no spaces after a closing one."""
    return _PADDING_AFTER_QUOTE.sub('"', line) if '" ' in line else line
