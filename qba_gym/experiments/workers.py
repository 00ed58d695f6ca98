"""Running tasks in this process, on local cores or on a Dask cluster."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import joblib

from qba_gym._checks import InputError, MissingExtraError, whole_number

_ATTEMPTS = 3
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60

Tasks = Mapping[int, Callable[[], Any]]


class _Done(NamedTuple):
    key: int
    result: Any
    raised: list[tuple[str, type[Warning]]]


def run_tasks(tasks: Tasks, jobs: int | None, cluster: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each task's key and result as it finishes. The tasks of a worker that dies run again."""
    if cluster is not None:
        if jobs is not None:
            warnings.warn("jobs has no effect on a cluster, whose workers all take part", stacklevel=3)
        return map(_warned_here, _on_cluster(tasks, cluster))
    jobs = joblib.cpu_count() if jobs in (None, -1) else whole_number("jobs", jobs, 1, 1024)
    return map(_warned_here, _on_cores(tasks, jobs if len(tasks) > 1 else 1))


def _run(key: int, task: Callable[[], Any], caller: int) -> _Done:
    """Another process hands its warnings back, so that they meet the caller's filters and are seen."""
    if os.getpid() == caller:
        return _Done(key, task(), [])
    with warnings.catch_warnings(record=True) as caught:
        result = task()
    return _Done(key, result, [(str(each.message), each.category) for each in caught])


def _warned_here(done: _Done) -> tuple[int, Any]:
    for message, category in done.raised:
        warnings.warn(message, category, stacklevel=1)
    return done.key, done.result


def _on_cores(tasks: Tasks, jobs: int) -> Iterator[_Done]:
    remaining = dict(tasks)
    # A backend such as "multiprocessing" holds results back to the end, so a stop would lose them all.
    backend = None if joblib.parallel.get_active_backend()[0].supports_return_generator else "loky"
    for _ in range(_ATTEMPTS):
        parallel = joblib.Parallel(
            jobs, backend, return_as="generator_unordered", batch_size=1, max_nbytes=None
        )
        try:
            for done in parallel([joblib.delayed(_run)(*item, os.getpid()) for item in remaining.items()]):
                del remaining[done.key]
                yield done
            return
        except BrokenProcessPool:
            continue
    raise OSError(f"worker processes died {_ATTEMPTS} times, perhaps for lack of memory; use fewer jobs")


def _on_cluster(tasks: Tasks, address: str) -> Iterator[_Done]:
    if not importlib.util.find_spec("distributed"):
        raise MissingExtraError("a cluster needs Dask; in the qba-gym folder, run: pip install '.[cluster]'")
    if not isinstance(address, str) or not address.strip():
        raise InputError(
            f"cluster must be a Dask scheduler's address, such as 'tcp://host:8786', not {address!r}"
        )
    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except OSError:
        raise OSError(
            f"no Dask scheduler answers at {address}; start `dask scheduler`, or check the address"
        ) from None
    except ValueError as error:
        raise InputError(
            f"cannot read the address {address!r} ({error}); write it like tcp://host:8786"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            raise OSError(f"the cluster at {address} has no workers; start `dask worker {address}`") from None
        futures = [client.submit(_run, *item, os.getpid(), pure=False) for item in tasks.items()]
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except (distributed.KilledWorker, CancelledError) as error:
                lost = (
                    "workers, perhaps for lack of memory"
                    if isinstance(error, distributed.KilledWorker)
                    else "tasks"
                )
                raise OSError(
                    f"the cluster lost its {lost}; mend that and run the sweep again, which resumes if it "
                    "has an out file"
                ) from None
