"""The cheapest GPUs, tensor parallelism, replicas, flags and policy that meet an SLO."""

import contextlib
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from qba_gym._checks import InputError, real_number
from qba_gym._display import figure, progress_bar
from qba_gym._files import PathLike
from qba_gym.baselines.base import Baseline
from qba_gym.baselines.names import has_name, text_of
from qba_gym.experiments.playing import check_runnable
from qba_gym.experiments.plots import STYLES, literal, new_figure
from qba_gym.experiments.workers import run_tasks
from qba_gym.scenario import Scenario, given_settings, resolve
from qba_gym.scenario.timing import COEFFICIENTS
from qba_gym.sizing.advice import count_of, how_to_run, on_layouts, on_too_long, on_traffic, paragraph
from qba_gym.sizing.capacity import check_target, has_sessions, with_slo
from qba_gym.sizing.estimating import estimate
from qba_gym.sizing.fleets import Layout, Outlook, Sizing, at_own_pace, outlook_of, rate_of, size_fleet
from qba_gym.sizing.gpus import gpu_of
from qba_gym.sizing.models import model_of
from qba_gym.sizing.setups import as_served, default_policies, limits_to_try, named_policies, orders_to_try
from qba_gym.traffic.source import Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GPU_COUNTS = (1, 2, 4, 8)  # in a replica, which stays within one machine
_WINDOW = 2000  # the requests in the busiest stretch
_COLUMNS = (
    *("gpu", "gpus", "replicas", "policy", "price", "attainment", "price_per_million_tokens"),
    *("replicas_low", "replicas_high", "max_ttft", "token_budget", "long_prefill_tokens", "router"),
)
_ESTIMATED = (
    "Every server here is an estimate from its specification. Before you commit to a layout, start one "
    "replica, calibrate on it, and give that scenario to recommend."
)


class _Server(NamedTuple):
    gpu: str
    gpus: int
    price: float  # of a replica, an hour

    def __str__(self) -> str:
        return f"{self.gpus} × {self.gpu}"


class _Row(NamedTuple):
    server: _Server
    sizing: Sizing
    layout: Layout

    @property
    def price(self) -> float:
        return self.server.price * self.layout.replicas

    @property
    def has_plug_in(self) -> bool:
        return self.layout is self.sizing.plug_in

    def rank(self) -> tuple[float, ...]:
        """At one price, the simpler to run comes first, and then the one with more to spare."""
        return round(self.price, 9), self.has_plug_in, -self.layout.attainment

    def cells(self) -> tuple[Any, ...]:
        layout, setup = self.layout, self.layout.setup
        return (
            *(self.server.gpu, self.server.gpus, layout.replicas, setup.name, self.price, layout.attainment),
            *(1e6 * self.price / self.sizing.tokens_per_hour, *map(float, layout.spread), layout.max_ttft),
            *(setup.token_budget, setup.long_prefill_tokens, text_of(layout.router)),
        )


@dataclass(frozen=True)
class Plan:
    """`table` has a row for each layout that meets the SLO, cheapest first. Print the plan for advice.

    `scenario` and `policy` simulate the first row, and `commands` start it.
    """

    left_out: dict[str, str]
    """The servers that have no row, each with the reason."""
    _rows: tuple[_Row, ...] = field(repr=False)
    _outlook: Outlook | None = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame([row.cells() for row in self._rows], columns=[*_COLUMNS])

    @property
    def scenario(self) -> Scenario:
        return self._first.layout.scenario

    @property
    def policy(self) -> Baseline:
        policy = self._first.layout.setup.policy
        assert isinstance(policy, Baseline)
        return policy

    @property
    def commands(self) -> tuple[str, ...]:
        """The one that starts each of the replicas, and then any that starts their router."""
        return self._rows[0].layout.commands if self._rows else ()

    @property
    def _first(self) -> _Row:
        if not self._rows:
            raise InputError(" ".join(str(self).split()))
        return self._rows[0]

    def __str__(self) -> str:
        by_reason = itertools.groupby(self.left_out, self.left_out.__getitem__)
        reasons = [f"Left out {', '.join(names)}: {reason}." for reason, names in by_reason]
        if not self._rows:
            return paragraph("No layout meets the SLO; relax its limits, or give other GPUs.", *reasons)
        first = self._first
        words = [f"{on_traffic(first.sizing)}, the traffic is cheapest on {_in_words(first)}."]
        plain = next((row for row in self._rows if not row.has_plug_in), None)
        if plain and plain.server != first.server:
            words.append(f"The cheapest without the plug-in is {_in_words(plain)}.")
        on_it = paragraph(f"Each replica is {first.server}.", *on_layouts(first.sizing))
        parts = [paragraph(*words, on_too_long(first.sizing)), on_it]
        parts += how_to_run(first.sizing, self._outlook)
        return "\n\n".join(filter(None, [*parts, paragraph(*reasons), paragraph(_ESTIMATED)]))

    def plot(self) -> "Figure":
        """Draw each server's price an hour, with and without the plug-in, and its doubt."""
        from matplotlib.ticker import LogLocator

        servers = list(dict.fromkeys(row.server for row in (self._first, *self._rows)))
        drawn, [axis] = new_figure(width=6.4, height=1.3 + 0.5 * len(servers))
        ends = (row.server.price * count for row in self._rows for count in row.layout.spread)
        edge = 1.05 * max(*(row.price for row in self._rows), *filter(math.isfinite, ends))
        for has_plug_in, colour in ((False, "#999999"), (True, STYLES["QBA"].color)):
            if not (rows := [row for row in self._rows if row.has_plug_in == has_plug_in]):
                continue
            places = [servers.index(row.server) + (0.19 if has_plug_in else -0.19) for row in rows]
            label = "with it, unless one replica does without" if has_plug_in else "without the plug-in"
            axis.scatter([row.price for row in rows], places, color=colour, label=label, zorder=3)
            for place, row in zip(places, rows, strict=True):
                low, high = (min(row.server.price * count, edge) for count in row.layout.spread)
                axis.plot([low, high], [place, place], color=colour, linewidth=1)
                doubt = "; may fail" * (high == edge)
                words = f"  {count_of(row.layout.replicas)}, {figure(row.price)}{doubt}"
                axis.text(high, place, words, va="center", fontsize=8)
        axis.set_yticks(range(len(servers)), [literal(str(server)) for server in servers])
        # Prices differ a hundredfold, and the cheap ones matter most.
        axis.set(xscale="log", ylim=(len(servers) - 0.5, -0.5), ylabel="GPUs in a replica")
        axis.set_xlim(right=edge * (edge / axis.get_xlim()[0]) ** 0.3)
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.xaxis.set_major_formatter("{x:g}")
        axis.minorticks_off()
        axis.set_xlabel("Price an hour (lines span the doubt in the estimate)")
        axis.grid(axis="y", visible=False)
        drawn.legend(loc="outside upper center", ncols=2, frameon=False)
        return drawn


def _in_words(row: _Row) -> str:
    return f"{count_of(row.layout.replicas)} of {row.server}, at {figure(row.price)} an hour"


def plan(
    model: PathLike | Mapping[str, Any],
    prices: Mapping[str, float],
    *,
    policies: Any = None,
    target: float = 0.9,
    kv_dtype: str = "auto",
    jobs: int | None = None,
    progress: bool = True,
    **scenario: Any,
) -> Plan:
    """The layouts on which a `target` share of the `workload` meets `objective.slo`, cheapest first.

    `prices` has the price of one GPU for an hour, by its name. `model` and `kv_dtype` are as in `estimate`,
    and `policies` are the rules to try beside FCFS, as in `recommend`. The traffic comes at `workload.rate`,
    or else at the trace's own pace. What `engine` sets holds on every server. `jobs` processes share the
    servers, by default one for each core.
    """
    target, engine = check_target(target), given_settings("engine", scenario.get("engine"))
    if scenario.pop("scenario", None) is not None or engine.keys() & {"server", "timing", *COEFFICIENTS}:
        raise InputError(
            "plan estimates each server itself, so it takes no scenario and no timing; for a server that you "
            "have, use recommend"
        )
    estimates, left_out = _estimates(model, prices, kv_dtype)
    servers = {server: resolve(each, **scenario) for server, each in estimates.items()}
    given = next(iter(servers.values()))
    if has_sessions(given):
        raise InputError(
            "plan sizes a fleet for requests, and these turns wait for one another; use estimate and then "
            "recommend, which finds how many sessions in flight a server carries"
        )
    named, rate = named_policies(policies, default_policies(with_slo(given))), rate_of(given.workload)
    if others := [name for name, policy in named.items() if not has_name(policy)]:
        raise InputError(f"a fleet is simulated only with built-in rules; to try {others[0]}, use recommend")
    if given.workload.concurrency or not (rate or given.workload.trace is not None):
        raise InputError("plan needs requests at a rate; give workload.rate, or a trace with times")

    def paced_on(server: Scenario) -> Source:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this server is an estimate")  # the plan says so
            served = as_served(server).scenario
            return Source(at_own_pace(served, server.workload.split, named.values(), rate))

    first = paced_on(given)
    check_runnable(named.values(), first, [0])
    if not first.draw(0).arrival[-1]:
        raise InputError("these requests all arrive at once, so they have no rate; give a longer trace")
    cutoff = {"long_tokens": round(first.typical_cutoff())}
    searches = {}
    for server, each in servers.items():
        with warnings.catch_warnings(action="ignore"):  # the first has given them
            source = paced_on(each)
        limits = [*itertools.chain(*limits_to_try(each.engine, engine))]
        orders = orders_to_try(named, source, with_all_labels=False)
        paced = resolve(source.scenario, workload=cutoff)
        searches[server] = functools.partial(size_fleet, paced, limits, orders, target)

    rows = []
    for server, sizing in _run(searches, jobs, progress).items():
        rows += [_Row(server, sizing, layout) for layout in (sizing.plain, sizing.plug_in) if layout]
        if not sizing.best:
            too_long = f", and {sizing.too_long:,} requests are too long for it" * bool(sizing.too_long)
            left_out[str(server)] = f"no fleet of up to {sizing.most} meets the SLO{too_long}"
    rows.sort(key=_Row.rank)
    return Plan(left_out, tuple(rows), outlook_of(rows[0].sizing, _WINDOW) if rows else None)


def _run(
    searches: Mapping[_Server, Callable[[], Sizing]], jobs: int | None, progress: bool
) -> dict[_Server, Sizing]:
    servers, found = list(searches), dict[_Server, Sizing]()
    place = Path.cwd(), {name: value for name, value in os.environ.items() if name == "QBA_GYM_CACHE"}
    tasks = {at: functools.partial(_from, *place, searches[server]) for at, server in enumerate(servers)}
    with progress_bar("planning", len(servers), progress) as bar:
        for at, sizing in run_tasks(tasks, jobs, None):
            found[servers[at]] = sizing
            if progress:  # a bar shows only on a terminal
                outcome = count_of(sizing.best.replicas) if sizing.best else "no fleet meets the SLO"
                bar.say(f"[{len(found)}/{len(servers)}] {servers[at]}: {outcome}")
            bar.advance()
    return {server: found[server] for server in servers}


def _from(folder: Path, variables: Mapping[str, str], search: Callable[[], Sizing]) -> Sizing:
    """A worker opens the trace itself, and may have been started in another folder or with another cache."""
    os.environ.update(variables)
    with contextlib.chdir(folder):
        return search()


def _estimates(model: Any, prices: Any, kv_dtype: str) -> tuple[dict[_Server, Scenario], dict[str, str]]:
    """Each server that can hold the model, and the reason for each that cannot."""
    if not (isinstance(prices, Mapping) and prices and all(isinstance(gpu, str) for gpu in prices)):
        raise InputError(
            f"prices must give each named GPU's price an hour, as in {{'h100': 3.0}}, not {prices!r:.80}"
        )
    model_of(model)  # an unknown model or GPU is a mistake, and not a server to leave out
    estimates, refused = {}, {}
    for gpu, given in prices.items():
        price = real_number(f"the price of {gpu}", given, 1e-9, 1e9)
        gpu_of(gpu)
        for gpus in _GPU_COUNTS:
            server = _Server(gpu, gpus, price * gpus)
            try:
                estimates[server] = estimate(gpu, model, gpus, kv_dtype)
            except InputError as error:
                refused[str(server)] = str(error).partition("; ")[0]  # its remedy is what a plan does
    if not estimates:
        server_name, reason = refused.popitem()
        raise InputError(f"none of these GPUs can serve the model. On {server_name}, {reason}")
    return estimates, refused
