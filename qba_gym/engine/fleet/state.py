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
    """What Python holds. Fleet f has row f of the first eight, and its replicas are consecutive `sims`."""

    state: Array
    clients: Clients
    requests: Array
    tickets: Array
    heard: Array
    due: Array  # for each replica, a time before which it has nothing to tell the router
    sieve: Array
    router: Router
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
    sims: Sim
    first_row: int
    sim: Sim  # the replica that was last turned to


@spliced
def fleet_in(fleets: Fleets, row: int) -> Fleet:
    sims, first = replicas_of(fleets), row * fleets.due.shape[1]
    own = fleets.requests[row], fleets.tickets[row], fleets.heard[row], fleets.due[row], fleets.sieve[row]
    clients, router = clients_row(fleets.clients, row), row_of(fleets.router, row)
    return by_reference(Fleet(fleets.state[row], clients, *own, router, sims, first, sim_row(sims, first)))


@spliced
def replicas_of(fleets: Fleets) -> Sim:
    """With the rows as the first axis of every array that `sim_row` takes so."""
    config, prefixes, ends, clients, traffic, requests, order, preemptions, replicas, queues, servers = (
        fleets.sims
    )
    by_row = requests.T, order.T, preemptions.T
    return Sim(config, prefixes, ends, clients, traffic, *by_row, replicas, queues, servers)


@rarely_called
def turn_to(fleet: Fleet, replica: int) -> None:
    repoint(fleet.sim, sim_row(by_value(fleet.sims), fleet.first_row + replica))


@inlined
def prompt_of(fleet: Fleet, request: Record) -> Prompt:
    sim, named, first = fleet.sim, min(request.prefix_tokens, request.prompt), request.first_prefix
    end = first + (run_with(sim, request, named - 1)[0] + 1 if named else 0)
    names, ends = sim.prefixes[first:end], sim.run_ends[first:end]
    return Prompt(int(request.prompt), int(named), names, request.predicted_tokens, ends)
