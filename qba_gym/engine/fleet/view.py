"""Read-only pictures of a fleet, holding only what its router would know."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.recfunctions import append_fields

from qba_gym.engine.clients import LOST
from qba_gym.engine.fleet.simulator import FleetSimulator
from qba_gym.engine.view import FINISHED_COLUMNS, table_of

# Column: field of the router's load.
_REPLICAS = {
    **{"in_flight": "in_flight", "prefill_tokens": "prefill", "held_tokens": "held"},
    **{"cached_tokens": "cached", "waiting": "waiting", "running": "running", "kv_share": "kv_share"},
}
_REQUEST = {"id": "id", "arrival": "arrival", "prompt_tokens": "prompt"}
_REQUEST |= {"predicted_tokens": "predicted_tokens", "priority": "priority"}


@dataclass(frozen=True)
class FleetView:
    time: float
    request: np.record | None
    """The one to route: `id`, `arrival`, `prompt_tokens`, `predicted_tokens` and `priority`."""
    replicas: np.recarray
    """Each one's `in_flight`, `prefill_tokens` and `held_tokens` by the router's own count, the request's
    `cached_tokens` there, and the `waiting`, `running` and `kv_share` of its last report."""
    finished: np.recarray
    """The requests that left during the last step, as in a server's view, with their `replica`."""


def view_of(simulator: FleetSimulator, row: int, finished_before: int) -> FleetView:
    request = None if simulator.is_over(row) else request_of(simulator, row)
    finished = finished_table(simulator, row, finished_before)
    return FleetView(simulator.progress["now"].item(row), request, replicas_table(simulator, row), finished)


def events_of(simulator: FleetSimulator, rows: range, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The requests that were routed and those that have left, since `simulator.progress` was as `before`."""
    routed, finished = [], []
    for row in rows:
        sent = simulator.requests(row)[before["routed"][row] : simulator.routed(row)]
        routed.append(_renamed(sent[sent["role"] != LOST], _REQUEST | {"replica": "replica"}))
        finished.append(finished_table(simulator, row, before["finished"][row]))
    return _joined(routed, rows), _joined(finished, rows)


def _joined(tables: list[np.recarray], rows: range) -> np.ndarray:
    envs = np.repeat(rows, [*map(len, tables)])
    return append_fields(np.concatenate(tables), "env", envs, usemask=False)


def request_of(simulator: FleetSimulator, row: int) -> np.record:
    return _renamed(simulator.requests(row)[simulator.routed(row) :][:1], _REQUEST)[0]


def replicas_table(simulator: FleetSimulator, row: int) -> np.recarray:
    return _renamed(simulator.loads(row), _REPLICAS)


def finished_table(simulator: FleetSimulator, row: int, since: int) -> np.recarray:
    ids = simulator.finished(row, since)
    requests = simulator.requests(row).take(ids)
    gone = requests["arrival"] + (simulator.scenario.workload.timeout or 0)
    waits = np.where(np.isnan(requests["start"]), gone, requests["start"]) - requests["arrival"]
    return table_of(
        requests, ids, waits, requests["priority"], FINISHED_COLUMNS | {"replica": ("replica", "i8")}
    )


def _renamed(records: np.ndarray, columns: dict[str, str]) -> np.recarray:
    kinds = [(name, "f8" if records.dtype[field].kind == "f" else "i8") for name, field in columns.items()]
    table = records[[*columns.values()]].astype(kinds)
    table.flags.writeable = False
    return table.view(np.recarray)
