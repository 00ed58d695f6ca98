"""A trace of the requests that leave the server, written by its own thread, without text or tokens."""

import contextlib
import hashlib
import itertools
import json
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from qba_gym._checks import InputError
from qba_gym._files import as_path
from qba_gym.vllm.plan import log
from qba_gym.vllm.predictions import Passage

_MOST_UNWRITTEN, _PAUSE = 10_000, 0.25  # requests, and seconds
_ID_BYTES = 6  # so that any JSON reader keeps an id whole


class Recording:
    def __init__(
        self, path: str, megabytes: float, server: Mapping[str, int], on_change: Callable[[bool], None]
    ) -> None:
        """`server` has the settings that each row repeats."""
        self.path, self._file = _new_file(as_path(path))
        self._limit, self._server, self._on_change = megabytes * 1e6, server, on_change
        self._hasher = hashlib.blake2s(digest_size=_ID_BYTES, key=secrets.token_bytes(32))
        self._rows = deque[tuple[dict[str, Any], Sequence[bytes]]]()
        self._is_on, self._closing = True, threading.Event()
        on_change(True)
        self._thread = threading.Thread(target=self._write, name="qba-gym recording", daemon=True)
        self._thread.start()
        log.info("qba-gym: recording to %s", self.path)

    def add(self, request: Any, passage: Passage, outcome: str, now: float) -> None:
        if len(self._rows) > _MOST_UNWRITTEN:
            self._stop("the disk does not keep up")  # a trace with gaps would mislead
        if self._is_on:
            self._append(request, passage, outcome, now)

    def _append(self, request: Any, passage: Passage, outcome: str, now: float) -> None:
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
        self._rows.append(
            (row, request.block_hashes[: request.num_prompt_tokens // self._server["block_size"]])
        )

    def close(self, unfinished: Mapping[Any, Passage], now: float) -> None:
        """The requests that are still in the server were traffic too."""
        for request, passage in unfinished.items() if self._is_on else ():
            self._append(request, passage, "aborted", now)
        self._closing.set()
        self._thread.join(timeout=10)

    def _write(self) -> None:
        size = 0
        with contextlib.suppress(OSError), self._file as file:
            for row, blocks in self._unwritten():
                line = json.dumps(
                    {**row, **self._server, "hash_ids": [*map(self._id_of, blocks)]}, separators=(",", ":")
                )
                data = line.encode() + b"\n"
                if size + len(data) > self._limit:
                    return self._stop("it has reached record_megabytes")
                try:
                    if file.write(data) < len(data):
                        raise OSError("the disk is full")
                except OSError as error:
                    self._stop(str(error))
                    file.truncate(size)  # to whole lines
                    return None
                size += len(data)
        return None

    def _unwritten(self) -> Iterator[tuple[dict[str, Any], Sequence[bytes]]]:
        """In bursts, since waking for each row would cost more than writing it."""
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_PAUSE)
            while self._rows:
                yield self._rows.popleft()

    def _id_of(self, block_hash: bytes) -> int:
        """The key dies with the process, so nobody can test a guess at a prompt against the file."""
        hasher = self._hasher.copy()
        hasher.update(block_hash)
        return int.from_bytes(hasher.digest())

    def _stop(self, reason: str) -> None:
        if self._is_on:
            self._is_on = False
            self._on_change(False)
            log.warning(
                "qba-gym: the recording in %s has stopped, since %s; serving goes on", self.path, reason
            )


def _new_file(wanted: Path) -> tuple[Path, IO[bytes]]:
    """An earlier run, or another engine process, may have the name already."""
    if wanted.suffix != ".jsonl":
        raise InputError(f"record writes JSON Lines, so its path must end in .jsonl, not {wanted.name!r}")
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
        try:
            return path, path.open("xb", buffering=0)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(
                f"cannot record to {path} ({error.strerror}); choose a folder that can be written"
            ) from None
    raise AssertionError
