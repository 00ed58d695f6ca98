"""What a trace holds, and how it would load an engine."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from qba_gym._checks import InputError
from qba_gym._display import number
from qba_gym.baselines import FCFS
from qba_gym.engine.requests import largest_scale
from qba_gym.experiments.evaluation import simulate
from qba_gym.experiments.plots import STYLES, new_figure
from qba_gym.scenario import Scenario, resolve
from qba_gym.traffic.source import Source
from qba_gym.traffic.traces.collecting import Options, Trace
from qba_gym.traffic.traces.errors import TraceError, UntimedSessionsError
from qba_gym.traffic.traces.formats import CORE, LABELS, NO_START_TIMES
from qba_gym.traffic.traces.reading import read_trace
from qba_gym.traffic.traces.timings import as_measured

TARGET_LOAD = 0.9
_SAMPLE = 5000
_LEVELS = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_PREDICTED, _LEARNING = 10_000, 1000  # requests
_PLOTTED = 1_000_000
_MIN_QUARTER = 5  # requests
_FALLING_BEHIND = 0.05  # seconds of extra wait for each second of the log


def read_with_timings(file: str, how: Options) -> tuple[Trace, dict[str, Any] | None]:
    """The trace, and how its server fared if it tells."""
    read = measured = None
    try:
        read = read_trace(file, how, timings=True, hashes=True)
        if not {"ttft", "first_token"}.isdisjoint(read.columns) and read.format != NO_START_TIMES:
            run = as_measured(read)
            read, measured = read._replace(notes=run.notes), _describe_server(run)
    except UntimedSessionsError:
        read = read_trace(file, how)
    except TraceError as error:  # bad timings leave the rest worth describing
        read = read or read_trace(file, how)
        read.notes.append(
            f"its timings and hash ids are not used ({str(error).removeprefix(f'{read.name}: ')})"
        )
    if read.notes:
        warnings.warn(f"{read.name}: {'; '.join(read.notes)}", stacklevel=1)
    return read, measured


def describe(trace: Trace, scenario: Scenario) -> dict[str, Any]:
    columns = trace.columns
    count = len(columns["prompt_tokens"])
    report: dict[str, Any] = {"format": trace.format, "time_unit": trace.unit, "requests": count}
    report["clients"] = trace.clients
    if "arrival" in columns:
        gaps, span = np.diff(columns["arrival"]), float(columns["arrival"][-1])
        report |= {"span": span, "tied_share": float((gaps == 0).sum() / max(len(gaps), 1))}
        if span > 0:
            report |= {"rate": count / span, "arrival_cv2": float(gaps.var() / gaps.mean() ** 2)}
    for name in CORE[1:]:
        report[name] = _spread(columns[name])

    scale = _suitable_scale(trace, scenario)
    saturation = _sample_saturation(trace, scenario, scale, scenario.workload.max_tokens)
    report["suggested"] = {"token_scale": scale, "rate": saturation and _two_digits(TARGET_LOAD * saturation)}
    as_it_is = _sample_saturation(trace, scenario, 1.0, None)
    report["offered_load"] = report["rate"] / as_it_is if as_it_is and "rate" in report else None
    return report | {"predictions": _predictions(trace)}


def _spread(values: np.ndarray) -> dict[str, float]:
    levels = dict(zip(_LEVELS, np.quantile(values, [*_LEVELS.values()]), strict=True))
    return {"sum": values.sum().item(), "mean": float(values.mean()), **levels}


def describe_sessions(trace: Trace) -> dict[str, Any]:
    columns = trace.columns
    sizes, thinks = np.bincount(columns["session"]), columns["think"][columns["turn"] > 0]
    # Each line of turns ends in one that no other follows, and one line of each session is the parent's.
    followed = np.unique((np.arange(sizes.sum()) - columns["after"])[columns["after"] > 0])
    report: dict[str, Any] = {
        "format": trace.format,
        "time_unit": trace.unit,
        "sessions": len(sizes),
        "sub_agents": int(sizes.sum()) - len(followed) - len(sizes),
        "turns": _spread(sizes),
        "think": _spread(thinks) if len(thinks) else None,
        **{name: _spread(columns[name]) for name in CORE[1:]},
        "shared_share": float(columns["shared_tokens"].sum() / columns["prompt_tokens"].sum()),
    }
    if "arrival" in columns and (span := float(columns["arrival"][-1])):
        report |= {"span": span, "rate": len(sizes) / span}
    return report


def _predictions(trace: Trace) -> dict[str, dict[str, float]]:
    """The quality of the trace's own predictions, and of the learned ones on a server with no queue."""
    columns = {
        name: column[:_PREDICTED] for name, column in trace.columns.items() if name in (*CORE, *LABELS)
    }
    count = len(columns["prompt_tokens"])
    rows = pd.DataFrame(columns).assign(arrival=0.0)
    if trace.hashes:
        starts = trace.hashes.offsets
        rows["hash_ids"] = [trace.hashes.ids[starts[row] : starts[row + 1]][:2] for row in range(count)]
    longest = int((rows["prompt_tokens"] + rows["response_tokens"]).max())
    # Large blocks keep the cache's index small, whatever the lengths.
    block = max(longest // 100, 16)
    engine = {
        "server": "vllm",
        "base_time": 0.003,
        "block_size": block,
        "kv_capacity": 2 * longest + 4 * block,
        "token_budget": 10**6,
    }
    workload = {
        "trace": rows,
        "max_tokens": None,
        "concurrency": 1,
        "hash_tokens": 1 if trace.hashes else None,
    }
    kinds = {"learned": ({"learned": True, "long_by": "response"}, min(count // 5, _LEARNING))}
    if {"predicted_tokens", "predicted_long"} & {*columns}:
        kinds["logged"] = {"long_by": "response"}, 0
    try:
        with warnings.catch_warnings(action="ignore"):
            return {
                name: simulate(
                    FCFS(), engine=engine, predictor=predictor, workload=workload | {"warmup": warmup}
                ).prediction_quality
                for name, (predictor, warmup) in kinds.items()
            }
    except InputError:  # lengths that no server could hold
        return {}


def _describe_server(run: Trace) -> dict[str, Any]:
    """How the server of a measured run fared. It was overloaded if TTFT kept growing."""
    sent, first, finish = (run.columns[name] for name in ("arrival", "first_token", "finish"))
    arrival, ttft = sent[~np.isnan(first)], (first - sent)[~np.isnan(first)]
    quarter = max(len(arrival) // 4, 1)
    early, late = (float(np.median(part)) for part in (ttft[:quarter], ttft[-quarter:]))
    elapsed = float(np.median(arrival[-quarter:]) - np.median(arrival[:quarter]))
    can_tell = run.clients is None and quarter >= _MIN_QUARTER and elapsed > 0
    return {
        "finished_rate": len(sent) / float(finish.max()),
        "mean_ttft": float(ttft.mean()),
        "mean_latency": float((finish - sent).mean()),
        "early_ttft": early,
        "late_ttft": late,
        "overloaded": late > 2 * early and late - early > _FALLING_BEHIND * elapsed if can_tell else None,
    }


def _suitable_scale(trace: Trace, scenario: Scenario) -> float:
    """The largest scale, up to 1, at which every request fits and under 1% of them are clipped."""
    engine, longest = scenario.engine, scenario.workload.max_tokens or math.inf
    prompt, response = (trace.columns[name] for name in CORE[1:])
    mostly_unclipped = longest / np.quantile(np.maximum(prompt, response), 0.99)
    return _two_digits(
        max(min(1.0, mostly_unclipped, largest_scale(engine, prompt, response, longest)), 1e-9)
    )


def _sample_saturation(
    trace: Trace, scenario: Scenario, scale: float, max_tokens: int | None
) -> float | None:
    """Requests a second that FCFS can sustain on an even sample of them. None if some cannot fit."""
    count = len(trace.columns["prompt_tokens"])
    rows = np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int)
    rows = np.resize(np.random.default_rng(0).permutation(rows), _SAMPLE)
    sample = pd.DataFrame({"arrival": 0.0, **{name: trace.columns[name][rows] for name in CORE[1:]}})
    workload = {"trace": sample, "token_scale": scale, "max_tokens": max_tokens}
    try:
        with warnings.catch_warnings(action="ignore"):
            return Source(resolve(workload=workload, engine=dict(scenario.engine))).saturation(0)
    except InputError:
        return None


def _two_digits(value: float) -> float:
    """Rounded down."""
    places = 1 - math.floor(math.log10(value))
    return round(math.floor(value * 10**places) / 10**places, places)


def in_words(report: dict[str, Any]) -> list[tuple[str, str]]:
    unit = {None: "no times", "dates": "times as dates"}.get(
        report["time_unit"], f"times in {report['time_unit']}"
    )
    span = f" over {report['span']:,.1f} s" if "span" in report else ""
    rows = [("format", f"{report['format']}, {unit}"), ("requests", f"{report['requests']:,}{span}")]
    if "rate" in report:
        rows.append(("rate", f"{number(report['rate'])} requests/s"))
        rows.append(("burstiness", f"c² = {number(report['arrival_cv2'])} (Poisson is 1)"))
    if report.get("tied_share", 0) > 0.01:
        ties = f"{report['tied_share']:.0%} share a time with the request before"
        rows.append(("ties", f"{ties}; rounded times make false bursts"))
    for name in ("prompt_tokens", "response_tokens"):
        rows.append(
            (name.replace("_", " "), "  ".join(f"{key} {value:,.0f}" for key, value in report[name].items()))
        )
    rows += [
        (f"{name} lengths", _quality(figures)) for name, figures in report["predictions"].items() if figures
    ]
    if report["clients"]:
        rows.append(("closed loop", f"at most {report['clients']} in flight, so the server set the pace"))
    if measured := report["measured"]:
        rows += _server_rows(measured)
    advice = " (assumed; give yours with --scenario, which calibrate --out writes)"
    rows.append(("engine", report["engine"] + advice * report["engine_is_assumed"]))
    # Beside a real server's timings, the load on an engine that nobody chose would mislead.
    if "rate" in report and not (measured and report["engine_is_assumed"]):
        load = report["offered_load"]
        share = f"{load:.1%} of what that engine can serve" if load else None
        rows.append(("offered load", share or "some requests can never fit as they are"))
    rate, scale = report["suggested"]["rate"], report["suggested"]["token_scale"]
    if rate:
        options = f"--rate {rate:g}" + f" --workload token_scale={scale:g}" * (scale != 1)
        rows.append(("suggested", f"{options}  (about {TARGET_LOAD:.0%} load on it)"))
    return rows + ([("credit", report["credit"])] if "credit" in report else [])


def sessions_in_words(report: dict[str, Any]) -> list[tuple[str, str]]:
    def levels(name: str, show: Callable[[float], str] = "{:,.0f}".format) -> str:
        return "  ".join(f"{key} {show(value)}" for key, value in report[name].items() if key != "sum")

    if "rate" in report:
        starts = f"{number(report['rate'])} sessions/s over {report['span']:,.1f} s"
    elif report["time_unit"]:
        starts = "all at once"
    else:
        starts = "not in the file; run it with --rate (sessions/s) or --workload concurrency=N (in flight)"
    counts = f"{report['turns']['sum']:,} turns and {report['sub_agents']:,} sub-agents"
    return [
        ("format", report["format"]),
        ("sessions", f"{report['sessions']:,}, with {counts}"),
        ("starts", starts),
        ("turns a session", levels("turns")),
        *([("think time (s)", levels("think", number))] if report["think"] else []),
        *((name.replace("_", " "), levels(name)) for name in CORE[1:]),
        ("shared", f"{report['shared_share']:.1%} of prompt tokens were in an earlier turn"),
    ]


def _quality(figures: dict[str, float]) -> str:
    words = {
        "kendall_tau": "Kendall's τ {:.2f}",
        "log_error": "log_error {:.2f}",
        "short_to_long": "short_to_long {:.2f}",
        "long_to_short": "long_to_short {:.2f}",
    }
    return ", ".join(text.format(figures[name]) for name, text in words.items() if name in figures)


def _server_rows(measured: dict[str, Any]) -> list[tuple[str, str]]:
    shown = {name: number(value) for name, value in measured.items() if name != "overloaded"}
    means = "finished {finished_rate} requests/s; mean TTFT {mean_ttft} s, mean latency {mean_latency} s"
    trend = "median TTFT went from {early_ttft} s in the first quarter to {late_ttft} s in the last"
    verdict = {True: "overloaded: ", False: "no growing backlog: ", None: ""}[measured["overloaded"]]
    return [("measured", means.format(**shown)), ("logged server", verdict + trend.format(**shown))]


def sessions_figure(trace: Trace) -> Figure:
    columns = trace.columns
    figure, (turns, thinks, lengths) = new_figure(3)
    turns.ecdf(np.bincount(columns["session"]), color=STYLES["QBA"].color)
    turns.set(xlabel="Turns in a session", ylabel="Share of sessions at or below", xlim=0)
    if len(waits := columns["think"][columns["turn"] > 0]):
        thinks.ecdf(waits, color=STYLES["QBA"].color)
    thinks.set_xscale("symlog", linthresh=1, linscale=0.5)
    thinks.set(xlabel="Think time (s)", ylabel="Share of later turns at or below", xlim=0)
    for label, tokens, style in (
        ("prompt", columns["prompt_tokens"], STYLES["QBA"]),
        ("new in prompt", np.maximum(columns["prompt_tokens"] - columns["shared_tokens"], 1), STYLES["FCFS"]),
        ("response", columns["response_tokens"], STYLES["PSF"]),
    ):
        lengths.ecdf(tokens, label=label, color=style.color, linestyle=style.linestyle)
    lengths.set(xscale="log", xlabel="Length (tokens)", ylabel="Share of turns at or below")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def trace_figure(trace: Trace) -> Figure:
    columns = trace.columns
    span = columns["arrival"][-1] if "arrival" in columns else 0
    figure, axes = new_figure(3 if span else 2)
    if span:
        counts, edges = np.histogram(columns["arrival"], min(120, len(columns["arrival"])))
        axes[0].stairs(counts / np.diff(edges), edges, color=STYLES["QBA"].color)
        axes[0].set(xlabel="Time (s)", ylabel="Arrival rate (requests/s)", ylim=0)
    stride = max(1, len(columns["prompt_tokens"]) // _PLOTTED)
    prompt, response = (columns[name][::stride] for name in CORE[1:])
    for label, lengths, style in (("prompt", prompt, STYLES["QBA"]), ("response", response, STYLES["PSF"])):
        axes[-2].ecdf(lengths, label=label, color=style.color, linestyle=style.linestyle)
    axes[-2].set(xscale="log", xlabel="Length (tokens)", ylabel="Share of requests at or below")
    axes[-2].legend(frameon=False)
    shown = slice(None, None, max(1, len(prompt) // _SAMPLE))
    axes[-1].scatter(prompt[shown], response[shown], s=5, alpha=0.3, linewidths=0, color=STYLES["QBA"].color)
    axes[-1].set(xscale="log", yscale="log", xlabel="Prompt (tokens)", ylabel="Response (tokens)")
    return figure
