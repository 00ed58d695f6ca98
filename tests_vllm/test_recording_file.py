"""The recording under bursts, on bad disks, and while operators move its file."""

import errno
import itertools
import json
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from real_scheduler import Request, RequestStatus, SamplingParams, scheduler_for
from test_plug_in_operations import ENGINE, _metrics_of_this_test_alone, sample  # noqa: F401

from qba_gym.scenario import Engine
from qba_gym.vllm import recording


class Server:
    """Its requests are numbered by their arrival times. Its writer runs only when the test says so."""

    def __init__(self, folder, **options):
        folder.mkdir()
        self.path, self.numbers = folder / "trace.jsonl", itertools.count(1)
        self.scheduler = scheduler_for(
            Engine(**ENGINE), {"policy": "hrrn", "record": str(self.path), **options}
        )
        self.recording = self.scheduler._follower.recording
        self.write = self.recording._write_round

    def abort(self, count):
        for number in itertools.islice(self.numbers, count):
            self.scheduler.add_request(Request(str(number), [5], SamplingParams(), None, arrival_time=number))
        self.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)

    def write_with(self, write):
        """`write` stands in for the disk, and is also given the real file."""
        real = self.recording.file._file
        others = {name: getattr(real, name) for name in ("tell", "truncate", "close")}
        self.recording.file._file = SimpleNamespace(write=lambda data: write(real, data), **others)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_PAUSE", None)
    return lambda **options: Server(tmp_path / "logs", **options)


@pytest.fixture
def hung(start):
    """A server whose first write does not return until `answers` is set."""
    server, asked = start(), threading.Event()
    server.answers = threading.Event()
    server.write_with(lambda file, data: asked.set() or (server.answers.wait() and file.write(data)))
    server.abort(1)
    server.writer = threading.Thread(target=server.write)
    server.writer.start()
    asked.wait()
    server.recording._write_round = lambda: server.writer.join() or server.write()
    yield server
    server.answers.set()


def numbers_in(*paths):
    return [json.loads(line)["arrival"] for path in paths for line in path.read_text().splitlines()]


def test_a_burst_of_any_size_is_written_whole_in_a_few_writes(start, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_UNWRITTEN", 1)
    server, writes = start(), []
    server.write_with(lambda file, data: writes.append(None) or file.write(data))
    for count in (150, 12_000, 150):
        server.abort(count)
    server.write()
    assert (numbers_in(server.path), sample("recording")) == ([*range(1, 12_301)], 1)
    assert len(writes) < 5


def test_rows_reach_the_file_with_no_further_step(tmp_path, monkeypatch):
    server, written = Server(tmp_path / "logs"), threading.Event()
    server.write_with(lambda file, data: (file.write(data), written.set())[0])
    server.abort(1)
    assert written.wait(60)
    assert numbers_in(server.path) == [1]


def test_the_engine_gives_turns_only_to_a_late_writer_and_not_in_every_step(start, monkeypatch):
    clock, turns = SimpleNamespace(now=0), []
    monkeypatch.setattr(recording, "monotonic", lambda: clock.now)
    monkeypatch.setattr(recording, "sleep", lambda _: turns.append(clock.now))
    server = start()
    for clock.now in (0.1, 0.3, 0.5, 0.501, 0.6):
        server.scheduler.schedule()
    server.write()
    clock.now = 0.7
    server.scheduler.schedule()
    assert turns == [0.5, 0.6]


def test_a_hung_disk_takes_bounded_memory_and_the_blame(hung, logged, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_UNWRITTEN", 20 * recording._ROW)
    for _ in range(100):
        hung.abort(1)
    assert (len(hung.recording._rows), logged("the disk does not keep up"), sample("recording")) == (21, 1, 0)
    hung.answers.set()
    hung.recording.close({}, 0)
    assert (numbers_in(hung.path), sample("recording")) == ([*range(1, 23)], 0)


def test_the_gauge_is_off_for_as_long_as_the_disk_hangs(hung, logged, monkeypatch):
    monkeypatch.setattr(recording, "monotonic", itertools.count(recording.monotonic() + 60).__next__)
    hung.abort(3)
    assert (sample("recording"), logged("does not answer")) == (0, 1)
    hung.answers.set()
    hung.recording._write_round()
    assert (sample("recording"), numbers_in(hung.path)) == (1, [1, 2, 3, 4])


def test_a_hung_disk_does_not_hold_up_the_shutdown(hung, logged, monkeypatch):
    monkeypatch.setattr(recording, "_HUNG", 0)
    hung.scheduler.shutdown()
    assert logged("its last rows are lost") == 1


def test_a_writer_that_never_runs_does_not_blame_the_disk(start, logged, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_UNWRITTEN", 1)
    server = start()
    for _ in range(5):
        server.abort(1)
    assert (logged("lacks processor time"), logged("the disk")) == (1, 0)


def fills_up(file, data):
    if file.tell() == 5000:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return file.write(data[: min(5000 - file.tell(), 999)])


@pytest.mark.parametrize("cause", ["reached record_megabytes", "No space left"])
def test_only_the_recording_stops_and_its_lines_are_whole(cause, start, logged):
    server = start(record_megabytes=0.005 if "mega" in cause else 1)
    if "space" in cause:
        server.write_with(fills_up)
    server.abort(100)
    server.recording.close({}, 0)
    server.abort(1)
    assert 4500 < server.path.stat().st_size <= 5000
    assert numbers_in(server.path) == [*range(1, server.path.read_text().count("\n") + 1)]
    assert (server.scheduler._follower.has_failed, logged(cause), sample("recording")) == (False, 1, 0)


MOVES = {
    "deleted": lambda path: path.unlink(),
    "folder deleted": lambda path: shutil.rmtree(path.parent),
    "folder renamed": lambda path: path.parent.rename(path.parent.with_name("old")),
    "renamed": lambda path: path.rename(f"{path}.1"),
    "renamed and created": lambda path: (path.rename(f"{path}.1"), path.touch()),
    "truncated": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize("move", MOVES)
def test_it_goes_on_under_its_name_and_the_limit_is_on_each_file(move, start):
    server = start(record_megabytes=0.005)
    for first in (1, 11, 21):
        server.abort(10)
        server.write()
        assert (numbers_in(server.path), sample("recording")) == ([*range(first, first + 10)], 1)
        shutil.rmtree(server.path.parent.with_name("old"), ignore_errors=True)
        MOVES[move](server.path)


def test_another_file_that_took_its_name_is_left_alone(start):
    server = start()
    server.path.unlink()
    server.path.write_text("theirs")
    server.abort(2)
    server.write()
    assert (server.path.read_text(), numbers_in(server.path.with_stem("trace-2"))) == ("theirs", [1, 2])


def test_it_says_that_it_stopped_if_its_folder_cannot_be_made_again(start, logged):
    server = start()
    shutil.rmtree(server.path.parent)
    server.path.parent.touch()
    server.abort(2)
    server.recording.close({}, 0)
    assert (logged("Not a directory"), sample("recording")) == (1, 0)


def test_the_rows_from_before_a_policys_failure_are_kept(start):
    server = start()
    server.abort(2)
    server.scheduler._follower.fail()
    server.abort(2)
    server.recording._thread.join()
    assert (numbers_in(server.path), sample("recording")) == ([1, 2], 0)
