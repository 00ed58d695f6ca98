"""The file that a recording is in, which operators may rotate, truncate or delete as it is written."""

import bisect
import contextlib
import io
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from qba_gym._checks import InputError
from qba_gym.vllm.plan import log


class RecordingFile:
    def __init__(self, wanted: Path, megabytes: float) -> None:
        if wanted.suffix != ".jsonl":
            raise InputError(f"record writes JSON Lines, so its path must end in .jsonl, not {wanted.name!r}")
        self._wanted, self._limit = wanted.absolute(), megabytes * 1e6
        try:
            self._folder_mode = wanted.parent.stat().st_mode
            self._open(_new_file(self._wanted))
        except OSError as error:
            raise InputError(
                f"cannot record to {wanted} ({error.strerror}); choose a folder that can be written"
            ) from None

    def append(self, lines: Sequence[bytes]) -> None:
        """Raises OSError unless all were written. The file then still ends with a whole line."""
        room = self._limit - self._follow_path()
        fitting = bisect.bisect(list(itertools.accumulate(map(len, lines))), room)
        data, written = b"".join(lines[:fitting]), 0
        try:
            while written < len(data):  # after a short write, the next one gives the cause
                written += self._file.write(data[written:])
        except OSError:
            if cut_short := written - data.rfind(b"\n", 0, written) - 1:
                self._file.truncate(self._file.tell() - cut_short)
            raise
        if fitting < len(lines):
            raise OSError("the file has reached record_megabytes")

    def close(self) -> None:
        self._file.close()

    def _follow_path(self) -> int:
        """Goes on in a new file if this one has lost its name. Returns the size of the one to write to."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            found = None
        if found and os.path.samestat(found, self._identity):
            return found.st_size
        self.close()
        self.path.parent.mkdir(self._folder_mode, parents=True, exist_ok=True)
        is_free = not (found and found.st_size)  # logrotate leaves an empty file
        self._open(self.path if is_free else _new_file(self._wanted))
        log.warning("qba-gym: the recording's file was moved or deleted, so it goes on in %s", self.path)
        return 0

    def _open(self, path: Path) -> None:
        """To append, or else a write after the file was truncated would leave a hole."""
        self.path, self._file = path, io.FileIO(path, "a")
        self._identity = os.fstat(self._file.fileno())


def _new_file(wanted: Path) -> Path:
    """An earlier run, or another engine process, may have the name already."""
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
    raise AssertionError
