"""A fleet's memory."""

from typing import NamedTuple

from qba_gym._compile import (
    Array,
    Record,
    by_reference,
    by_value,
    inlined,
    rarely_called,
    record,
    repoint,
    row_of,
    spliced,
)
from qba_gym.engine.clients import Clients, clients_row
from qba_gym.engine.fleet import pages
from qba_gym.engine.state import Sim, run_with, sim_row
from qba_gym.scheduling.ledger import Prompt, Router

STATE = record(
    now="f8",  # of the arrival that is being routed, or at the end the last event
    next_arrival="f8",
    reports="i8",  # the number of the last one, counted in intervals
    length="i8",
    routed="i8",
    finished="i8",  # as far as the router has heard
    oldest="i8",  # every request before this one has left
    is_choosing="?",  # the router has considered the next request
    advice="i8",  # its rule's choice for that one
    work="i8",  # batches and reports, by which a kernel knows when to return
    pages_used="i8",
    aging_window="i8",  # which a replica's ring of waits grows to
    # Of the requests that the router has heard about.
    cost="f8",
    highest_cost="f8",
    rejections="i8",
)

# What the router's side keeps of each request. `finished` lists the requests in the order in which they left.
TICKET = record(charged="f8", uncached="i4", finished="u4", is_prefilling="?", has_left="?")
# How many of a replica's events the router has heard.
HEARD = record(first_tokens="i4", finished="i4")


class Fleets(NamedTuple):
    """What Python holds. Fleet f has row f of the first ten, and its replicas are consecutive `sims`."""

    state: Array
    clients: Clients
    requests: Array
    tickets: Array
    heard: Array
    due: Array  # for each replica, a time before which it has nothing to tell the router
    sieve: Array
    router: Router
    spans: Array
    pool: pages.Pool
    sims: Sim


class Fleet(NamedTuple):
    state: Record
    clients: Clients
    requests: Array
    tickets: Array
    heard: Array
    due: Array
    sieve: Array
    router: Router
    spans: Array
    pool: pages.Pool
    sims: Sim
    first_row: int
    sim: Sim  # the replica that was last turned to; `turn_to` must come before any use of its requests


@spliced
def fleet_in(fleets: Fleets, row: int) -> Fleet:
    sims, first = fleets.sims, row * fleets.due.shape[1]
    own = fleets.requests[row], fleets.tickets[row], fleets.heard[row], fleets.due[row], fleets.sieve[row]
    clients, router = clients_row(fleets.clients, row), row_of(fleets.router, row)
    room = fleets.spans[row], row_of(fleets.pool, row)
    return by_reference(
        Fleet(fleets.state[row], clients, *own, router, *room, sims, first, sim_row(sims, first))
    )


@rarely_called
def turn_to(fleet: Fleet, replica: int) -> None:
    own = sim_row(by_value(fleet.sims), fleet.first_row + replica)
    repoint(fleet.sim, own)
    pages.point_at(fleet.sim, own, fleet.pool, fleet.spans[replica], fleet.state.aging_window)


@rarely_called
def make_room(fleet: Fleet, replica: int) -> None:
    """For the replica that was last turned to."""
    old, span = by_value(fleet.sim), fleet.spans[replica]
    span.first, span.pages = fleet.state.pages_used, 2 * max(span.pages, 1)
    fleet.state.pages_used += span.pages
    turn_to(fleet, replica)
    pages.move_in(fleet.sim, old)


@inlined
def prompt_of(fleet: Fleet, request: Record) -> Prompt:
    sim, named, first = fleet.sim, min(request.prefix_tokens, request.prompt), request.first_prefix
    end = first + (run_with(sim, request, named - 1)[0] + 1 if named else 0)
    names, ends = sim.prefixes[first:end], sim.run_ends[first:end]
    return Prompt(int(request.prompt), int(named), names, request.predicted_tokens, ends)
