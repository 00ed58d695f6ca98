"""CSV and its relatives. Arrow reads while the rows are clean; then Python's csv takes over."""

import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qba_gym._files import encoding_of
from qba_gym.traffic.traces import files
from qba_gym.traffic.traces.cells import YEARS
from qba_gym.traffic.traces.errors import NoRequestsError, TraceError
from qba_gym.traffic.traces.formats import find_layout, plain, unrecognised
from qba_gym.traffic.traces.tables import CHUNK_ROWS, Chunk, Table

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # lines
_PADDING_AFTER_QUOTE = re.compile(rf'" +(?=[{_DELIMITERS}\r\n]|$)')
_BLOCK = 16 << 20
_TIME_TYPES = (pa.timestamp("ns", "UTC"), pa.timestamp("ns"), pa.int64())
# Arrow would split a quoted cell, take a comment for a row, and read hexadecimal.
_NOT_CLEAN = (b'"', b"# ", b"0x", b"0X")


def from_delimited(path: Path, columns: Mapping[str, str], decimal: str | None) -> Table:
    files.check_limits(path)
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE_BYTES))
    widest: list[str] = []
    for number, line in itertools.islice(files.numbered_lines(path), _HEADER_WITHIN):
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line[: 1 << 16]], delimiter=delimiter, skipinitialspace=True), [])
            if layout := find_layout(header, columns):
                reader = _Reader(path, delimiter, header, number, layout.positions, decimal)
                return Table(header, layout, reader.chunks, "line", delimiter)
            if sum(map(bool, header)) > sum(map(bool, widest)):
                widest = header
    if not any(name.strip() for name in widest):
        raise NoRequestsError("it is empty")
    raise unrecognised(widest, columns)


class _Reader:
    def __init__(
        self,
        path: Path,
        delimiter: str,
        header: list[str],
        header_line: int,
        positions: dict[str, int],
        decimal: str | None,
    ) -> None:
        self._path, self._delimiter, self._header = path, delimiter, header
        self._lines_read, self._positions = header_line, positions
        # Arrow takes 1.500 for one and a half. Where it need not be, the cell parsers get the text.
        has_points = decimal == "." or (decimal is None and delimiter == ",")
        self._time_types = (*_TIME_TYPES, pa.float64() if has_points else pa.string())

    def chunks(self, roles: Iterable[str]) -> Iterator[Chunk]:
        positions = {role: self._positions[role] for role in roles}
        head = files.head_of(self._path)
        is_plain = (
            encoding_of(head) != "utf-16"
            and self._header[-1].strip()  # values under no name mean that a row has shifted
            and b"\r" not in head[:-1].replace(b"\r\n", b"")
        )
        if not is_plain or not (yield from self._clean_chunks(positions)):
            yield from self._careful_chunks(positions)

    def _clean_chunks(self, positions: dict[str, int]) -> Generator[Chunk, None, bool]:
        """Returns whether it reached the end of the file."""
        time_types = list(self._time_types)
        with files.open_bytes(self._path) as file:
            for _ in range(self._lines_read):
                file.readline()
            buffer = bytearray(_BLOCK)
            while size := file.readinto(buffer):  # type: ignore[attr-defined]
                buffer[size:] = file.readline()
                if any(_contains(buffer, mark) for mark in _NOT_CLEAN):
                    return False
                while (table := self._parse(buffer, positions, time_types[0])) is None:
                    del time_types[0]
                    if not time_types:
                        return False
                first = self._lines_read + 1
                self._lines_read += len(table)
                yield Chunk(
                    {role: table[str(at)] for role, at in positions.items()}, range(first, first + len(table))
                )
                buffer = bytearray(_BLOCK)
        return True

    def _parse(self, block: bytearray, positions: dict[str, int], time_type: Any) -> Any:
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

    def _careful_chunks(self, positions: dict[str, int]) -> Iterator[Chunk]:
        rows = self._rows(list(positions.values()))
        while batch := list(itertools.islice(rows, CHUNK_ROWS)):
            lines, *cells = zip(*batch, strict=True)
            yield Chunk(
                {role: pa.array(column, pa.string()) for role, column in zip(positions, cells, strict=True)},
                lines,
            )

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


def _is_remark(row: list[str], width: int) -> bool:
    """A comment or a Markdown fence. A full row that begins with #N/A or an id such as #12 is neither."""
    return row[0].startswith("# ") or (len(row) < width and row[0].startswith(("#", "```")))


def _unpadded(line: str) -> str:
    """Strict CSV, which reports an unclosed quote, allows no spaces after a closing one."""
    return _PADDING_AFTER_QUOTE.sub('"', line) if '" ' in line else line
