"""The command that describes a request log."""

import warnings
from typing import Annotated, Any

import typer

from qba_gym._checks import assignments
from qba_gym.cli import options, output
from qba_gym.cli.options import (
    Columns,
    DayFirst,
    Decimal,
    Json,
    Overwrite,
    Plot,
    TimeUnit,
)


def trace(
    file: Annotated[
        str,
        typer.Argument(help="A request log, a folder or glob of them, or azure2023-conv or azure2023-code."),
    ],
    columns: Columns = None,
    time_unit: TimeUnit = None,
    day_first: DayFirst = None,
    decimal: Decimal = None,
    scenario: Annotated[
        str | None,
        typer.Option(help="The preset or TOML file whose engine to compare with.  [default: a measured one]"),
    ] = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Set the engine, as in kv_capacity=40000. Repeatable."),
    ] = None,
    plot: Plot = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Describe a request log, and suggest a load to suit an engine."""
    from qba_gym.experiments import plots, trace_report
    from qba_gym.experiments.differences import server_of
    from qba_gym.scenario import resolve
    from qba_gym.traffic.traces import collecting, errors, files, formats, reading, timings

    plot = plot and plots.check_plot_path(plot, overwrite)
    resolved = resolve(scenario, workload={"trace": file}, engine=options.parse_settings(engine or ()))
    how = collecting.Options(assignments(columns) or None, time_unit, day_first, decimal)
    read = measured = None
    try:
        read = reading.read_trace(file, how, timings=True, hashes=True)
        if not {"ttft", "first_token"}.isdisjoint(read.columns) and read.format != formats.NO_START_TIMES:
            measured = trace_report.describe_server(timings.as_measured(read))
    except errors.TraceError as error:  # bad timings leave the rest worth describing
        read = read or reading.read_trace(file, how)
        read.notes.append(
            f"its timings and hash ids are not used ({str(error).removeprefix(f'{read.name}: ')})"
        )
    if read.notes:
        warnings.warn(f"{read.name}: {'; '.join(read.notes)}", stacklevel=1)
    report = trace_report.describe(read, resolved) | {
        "measured": measured,
        "engine": " with ".join([scenario, *([", ".join(engine)] if engine else [])])
        if scenario
        else server_of([resolved]),
        "engine_is_assumed": not (scenario or engine),
    }
    report |= {"credit": files.PUBLIC[file].credit} if file in files.PUBLIC else {}
    output.print_json(report) if as_json else output.print_statements(
        _trace_rows(report, trace_report.TARGET_LOAD)
    )
    if plot:
        plots.save_figure(trace_report.trace_figure(read), plot)
        output.say_saved(plot)


def _trace_rows(report: dict[str, Any], target_load: float) -> list[tuple[str, str]]:
    unit = {None: "no times", "dates": "times as dates"}.get(
        report["time_unit"], f"times in {report['time_unit']}"
    )
    span = f" over {report['span']:,.1f} s" if "span" in report else ""
    rows = [("format", f"{report['format']}, {unit}"), ("requests", f"{report['requests']:,}{span}")]
    if "rate" in report:
        rows.append(("rate", f"{output.number(report['rate'])} requests/s"))
        rows.append(("burstiness", f"c² = {output.number(report['arrival_cv2'])} (Poisson is 1)"))
    if report.get("tied_share", 0) > 0.01:
        rows.append(
            (
                "ties",
                f"{report['tied_share']:.0%} share a time with the request before; rounded times "
                "make false bursts",
            )
        )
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
        rows.append(
            (
                "offered load",
                f"{load:.1%} of what that engine can serve"
                if load
                else "some requests can never fit as they are",
            )
        )
    rate, scale = report["suggested"]["rate"], report["suggested"]["token_scale"]
    if rate:
        options = f"--rate {rate:g}" + f" --workload token_scale={scale:g}" * (scale != 1)
        rows.append(("suggested", f"{options}  (about {target_load:.0%} load on it)"))
    return rows + ([("credit", report["credit"])] if "credit" in report else [])


def _quality(figures: dict[str, float]) -> str:
    words = {
        "kendall_tau": "Kendall's τ {:.2f}",
        "log_error": "log_error {:.2f}",
        "short_to_long": "short_to_long {:.2f}",
        "long_to_short": "long_to_short {:.2f}",
    }
    return ", ".join(text.format(figures[name]) for name, text in words.items() if name in figures)


def _server_rows(measured: dict[str, Any]) -> list[tuple[str, str]]:
    shown = {name: output.number(value) for name, value in measured.items() if name != "overloaded"}
    means = "finished {finished_rate} requests/s; mean TTFT {mean_ttft} s, mean latency {mean_latency} s"
    trend = "median TTFT went from {early_ttft} s in the first quarter to {late_ttft} s in the last"
    verdict = {True: "overloaded: ", False: "no growing backlog: ", None: ""}[measured["overloaded"]]
    return [("measured", means.format(**shown)), ("logged server", verdict + trend.format(**shown))]
