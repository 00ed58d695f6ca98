"""What the driver asks of a server: batch formation and KV accounting. Each server registers its own.

A server reports what happens to its requests through `lifecycle.py`. It has an array `active`, with a record
for each request that it has started and not finished.
"""

from qba_gym._compile import generic
from qba_gym.engine.state import Sim, Stop
from qba_gym.scheduling.status import Status

_of_each_server = generic("server")


@_of_each_server
def open_server(sim: Sim) -> None:
    """Begin an episode, after `state` has been reset."""


@_of_each_server
def skip_batches(sim: Sim, stop: Stop, until: float) -> bool:
    """Run batches in which nothing is decided, if there are any. Returns whether some ran.

    It stops once the clock reaches `until`, or the next arrival if that could be admitted. It passes no
    boundary at which `stop` could hold.
    """


@_of_each_server
def open_batch(sim: Sim) -> bool:
    """Schedule the running requests, preempting as needed, and call `lifecycle.begin_batch`.

    Returns whether anything may be admitted.
    """


@_of_each_server
def has_room(sim: Sim) -> bool:
    """Whether the open batch can try one more request."""


@_of_each_server
def next_interrupted(sim: Sim) -> int:
    """The started request that must be admitted before any waiting one, or NO_REQUEST."""


@_of_each_server
def next_waiting(sim: Sim) -> int:
    """The handle of the waiting request to try next, or NOBODY if all must wait."""


@_of_each_server
def might_admit(sim: Sim, shortest_prompt: int) -> bool:
    """False if no waiting request could fit in the open batch."""


@_of_each_server
def admit(sim: Sim, index: int) -> bool:
    """Give a request its next chunk in the open batch, if that fits."""


@_of_each_server
def run_batch(sim: Sim) -> None:
    """Advance the clock over the open batch, and retire the requests that it completes."""


@_of_each_server
def abort(sim: Sim, index: int) -> int:
    """Between batches, forget a started request and free its KV. Returns the tokens that were to come."""


@_of_each_server
def find_cached(sim: Sim, index: int) -> tuple[int, int]:
    """The tokens of a waiting request's prompt in the prefix cache, and how many of those are in use."""


@_of_each_server
def age_overwritten(sim: Sim, tokens: int) -> float:
    """How long ago the last block that so many new tokens would take was freed, up to `protect_cache`."""


@_of_each_server
def quiet_until(sim: Sim) -> float:
    """Without an arrival or a time-out, running requests will only decode until at least this time."""


@_of_each_server
def admission_possible(sim: Sim) -> bool:
    """False if, until a request finishes or is preempted, no order of the queue could admit anything."""


@_of_each_server
def status(sim: Sim) -> Status:
    """What the server tells its scheduler."""


@_of_each_server
def started_request(sim: Sim, position: int) -> tuple[int, int]:
    """A started and unfinished request by its place in the order of admission, and its tokens to come."""


@_of_each_server
def change_response(sim: Sim, position: int, tokens: int) -> None:
    """Give a started request another length, with several tokens still to come, if this server can."""


@_of_each_server
def copy_server(sims: Sim, row: int, copies: Sim, to: int) -> None:
    """Copy one row of the server's arrays, as far as they are in use, except `active`."""
