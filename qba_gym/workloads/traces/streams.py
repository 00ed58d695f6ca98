"""A trace file's bytes and lines, and the limits on them."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np

from qba_gym._files import encoding_of
from qba_gym.workloads.traces.errors import TraceError

MAX_ROWS = 50_000_000
MAX_LINE_BYTES = 16 << 20
MAX_BYTES = 4 << 30
MAX_DOCUMENT_BYTES = 256 << 20

_BLOCK = 1 << 18


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


def head_of(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(_BLOCK)


def open_text(path: Path) -> IO[str]:
    # Only digits and column names matter, so another encoding's accents elsewhere do no harm.
    return io.TextIOWrapper(open_bytes(path), encoding_of(head_of(path)), errors="replace", newline="")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        yield from enumerate(file, 1)


def check_limits(path: Path, max_line_bytes: int = MAX_LINE_BYTES, max_bytes: int = MAX_BYTES) -> None:
    """One pass in constant memory, so that an oversized file is refused before any of it is kept."""
    head = head_of(path)
    newline = b"\r" if b"\r" in head and b"\n" not in head else b"\n"
    size = lines = line_bytes = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            size += len(block)
            first_end = block.find(newline)
            if size > max_bytes:
                raise TraceError(
                    f"it unpacks to over {max_bytes >> 20:,} MB, the limit for its kind; split "
                    "it, or save it as Parquet"
                )
            if line_bytes + (len(block) if first_end < 0 else first_end) > max_line_bytes:
                raise TraceError(
                    f"line {lines + 1:,} is over the limit of {max_line_bytes >> 20} MB; write "
                    "one request a line"
                )
            line_bytes = line_bytes + len(block) if first_end < 0 else len(block) - block.rfind(newline)
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(newline)))
            check_rows(lines - 1)


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise TraceError(f"it has over {MAX_ROWS:,} rows, the limit; split it")
