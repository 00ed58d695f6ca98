"""A trace of the requests that leave the server, written by its own thread, without text or tokens."""

import contextlib
import hashlib
import json
import secrets
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic, sleep
from typing import Any

from qba_gym._files import as_path
from qba_gym.vllm.plan import log
from qba_gym.vllm.predictions import Passage
from qba_gym.vllm.recording_file import RecordingFile

# Seconds: between rounds of writing, until the writer counts as late, and until the disk counts as hung.
_PAUSE, _LATE, _HUNG = 0.25, 0.4, 10.0
_TURN, _BETWEEN_TURNS = 1e-4, 0.02  # seconds, for which and after which the engine lets a late writer run
# Bytes of memory: of a row, of each block's hash, of the rows in one write, and of all that wait.
_ROW, _HASH, _BATCH, _MOST_UNWRITTEN = 700, 80, 4e6, 64e6
_ID_BYTES = 6  # so that any JSON reader keeps an id whole


class Recording:
    """The engine's thread calls the public methods, and only `close` waits for the disk."""

    def __init__(
        self, path: str, megabytes: float, server: Mapping[str, int], show: Callable[[bool], None]
    ) -> None:
        """`server` has the settings that each row repeats. `show` is told whether rows reach the file."""
        self.file, self._server, self._show = RecordingFile(as_path(path), megabytes), server, show
        self._hasher = hashlib.blake2s(digest_size=_ID_BYTES, key=secrets.token_bytes(32))
        self._rows = deque[tuple[dict[str, Any], Sequence[bytes]]]()
        self._bytes_added = self._bytes_taken = 0  # apart, so that each has one thread that changes it
        self._most_present = 0
        self._last_write = self._last_turn = monotonic()
        self._is_at_disk, self._is_hung, self._stopped = False, False, threading.Event()
        show(True)
        self._thread = threading.Thread(target=self._write, name="qba-gym recording", daemon=True)
        self._thread.start()
        log.info("qba-gym: recording to %s", self.file.path)

    def add(self, request: Any, passage: Passage, outcome: str, now: float, present: int) -> None:
        """`present` counts the requests in the server. All may leave at once, which takes no new memory."""
        self._most_present = max(self._most_present, present)
        is_burst = len(self._rows) <= 2 * self._most_present
        if self._bytes_added - self._bytes_taken > _MOST_UNWRITTEN and not is_burst:
            laggard = "the disk" if self._is_at_disk else "its thread, which lacks processor time,"
            self.stop(f"{laggard} does not keep up")  # for good, since a trace with gaps would mislead
        self._append(request, passage, outcome, now)
        self.tick()

    def tick(self) -> None:
        """A busy engine can keep the GIL from the writer, so it lets go for a moment when that is late."""
        now = monotonic()
        if now - self._last_write < _LATE or now - self._last_turn < _BETWEEN_TURNS:
            return
        self._last_turn = now
        if self._thread.is_alive():
            sleep(_TURN)
        if self._is_at_disk and now - self._last_write > _HUNG and not self._is_hung:
            self._is_hung = True
            self._show(False)
            log.warning("qba-gym: the disk of %s does not answer, so rows wait in memory", self.file.path)

    def stop(self, reason: str) -> None:
        """The rows that it already has are still written."""
        if not self._stopped.is_set():
            self._stopped.set()
            self._report(reason)

    def close(self, unfinished: Mapping[Any, Passage], now: float) -> None:
        """The requests that are still in the server were traffic too."""
        for request, passage in unfinished.items():
            self._append(request, passage, "aborted", now)
        self._stopped.set()
        while self._thread.is_alive():
            before = self._last_write
            self._thread.join(_HUNG)
            if self._thread.is_alive() and self._last_write == before:
                self._report("the disk does not answer, and its last rows are lost")
                return

    def _append(self, request: Any, passage: Passage, outcome: str, now: float) -> None:
        if self._stopped.is_set():
            return
        hints, tokens = passage.prediction.hints, request.num_output_tokens
        row = {
            "arrival": request.arrival_time,
            "prompt_tokens": request.num_prompt_tokens,
            "response_tokens": tokens,
            "start": passage.start,
            "first_token": passage.first_token or (now if tokens else None),
            "finish": now,
            "outcome": outcome,
            "priority": passage.priority,
            "cached_tokens": passage.cached_tokens,
            "predicted_tokens": hints.tokens,
            "predicted_long": None if hints.is_long is None else int(hints.is_long),
        }
        blocks = request.block_hashes[: request.num_prompt_tokens // self._server["block_size"]]
        self._bytes_added += _memory_of(blocks)
        self._rows.append((row, blocks))

    def _write(self) -> None:
        try:
            with contextlib.closing(self.file):
                while not self._stopped.wait(_PAUSE):
                    self._write_round()
                self._write_round()
        except Exception as error:
            self._stopped.set()
            self._is_at_disk = False
            self._rows.clear()
            self._report(f"it can write no more ({error})")

    def _write_round(self) -> None:
        """Many rows to a write, since after each the thread must wait for the GIL again."""
        has_more = True
        while has_more:
            lines, end = [], self._bytes_taken + _BATCH
            while (has_more := bool(self._rows)) and self._bytes_taken < end:
                row, blocks = self._rows.popleft()
                self._bytes_taken += _memory_of(blocks)
                lines.append(self._line_of(row, blocks))
            if lines:
                self._is_at_disk = True
                self.file.append(lines)
            self._is_at_disk, self._is_hung, self._last_write = False, False, monotonic()
            self._show(not self._stopped.is_set())

    def _line_of(self, row: dict[str, Any], blocks: Sequence[bytes]) -> bytes:
        whole = {**row, **self._server, "hash_ids": [*map(self._id_of, blocks)]}
        return json.dumps(whole, separators=(",", ":")).encode() + b"\n"

    def _id_of(self, block_hash: bytes) -> int:
        """The key dies with the process, so nobody can test a guess at a prompt against the file."""
        hasher = self._hasher.copy()
        hasher.update(block_hash)
        return int.from_bytes(hasher.digest())

    def _report(self, reason: str) -> None:
        self._show(False)
        log.warning(
            "qba-gym: the recording in %s has stopped, since %s; serving goes on", self.file.path, reason
        )


def _memory_of(blocks: Sequence[bytes]) -> int:
    return _ROW + _HASH * len(blocks)
