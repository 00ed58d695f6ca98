"""Commands about a real server: describing it and its logs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import InputError, assignments
from qba_gym._display import print_statements, print_table
from qba_gym._files import PLOTS, check_new
from qba_gym.cli import options, output
from qba_gym.cli.options import Json, Overwrite, Plot
from qba_gym.experiments import trace_report
from qba_gym.experiments.differences import server_of
from qba_gym.scenario import resolve
from qba_gym.scenario.timing import alternatives_of
from qba_gym.sizing import calibrating, estimating
from qba_gym.sizing.logs import read_logs, with_settings
from qba_gym.sizing.replay import draw, score
from qba_gym.traffic.traces.collecting import Options
from qba_gym.traffic.traces.files import PUBLIC

_EACH = ": once, or once for each log and then each --check."
_GPU = "A name such as h100, or figures as in tflops=165,bandwidth=1008,memory=24 (GB/s and GiB)."
_MODEL = "The model's config.json, or its folder."
Columns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OURS=THEIRS", help="Name the log's columns, as in arrival=ts,prompt_tokens=in. Repeatable."
    ),
]
TimeUnit = Annotated[str | None, typer.Option(help="The unit of the log's times: s, ms, us or ns.")]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="How to read dates such as 01/02/2024.")
]
Decimal = Annotated[str | None, typer.Option(help="The log's decimal mark: . or ,")]
Gpus = Annotated[int, typer.Option(help="vLLM's --tensor-parallel-size.")]
KvDtype = Annotated[str, typer.Option(help="vLLM's --kv-cache-dtype: auto or fp8.")]
Out = Annotated[Path | None, typer.Option(help="Save the scenario (.toml).")]


def trace(
    file: Annotated[
        str,
        typer.Argument(
            help="A request log, a folder or glob of them, or azure2023-conv or azure2023-code. LOG#NAME "
            "keeps one model's requests."
        ),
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
    plot = plot and check_new(plot, overwrite, PLOTS)
    resolved = resolve(scenario, workload={"trace": file}, engine=options.parse_settings(engine or ()))
    how = Options(assignments(columns) or None, time_unit, day_first, decimal)
    read, measured = trace_report.read_with_timings(file, how)
    if read.sessions is not None:
        report = trace_report.describe_sessions(read)
        if as_json:
            output.print_json(report)
        else:
            print_statements(trace_report.sessions_in_words(report))
        return output.save_plot(lambda: trace_report.sessions_figure(read), plot)
    report = trace_report.describe(read, resolved) | {
        "measured": measured,
        "engine": " with ".join([scenario, *([", ".join(engine)] if engine else [])])
        if scenario
        else server_of([resolved]),
        "engine_is_assumed": not (scenario or engine),
    }
    report |= {"credit": PUBLIC[file].credit} if file in PUBLIC else {}
    output.print_json(report) if as_json else print_statements(trace_report.in_words(report))
    output.save_plot(lambda: trace_report.trace_figure(read), plot)


def estimate(
    gpu: Annotated[str, typer.Option(help=_GPU)],
    model: Annotated[Path, typer.Option(help=_MODEL)],
    gpus: Gpus = 1,
    kv_dtype: KvDtype = "auto",
    out: Out = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    out = out and check_new(out, overwrite)
    machine = estimating.machine_of(_gpu_from(gpu), model, gpus, kv_dtype)
    scenario = estimating.estimated_server(machine)
    engine, others = scenario.engine, alternatives_of(scenario.engine.fit)
    names = ("kv_capacity", *machine.floors)
    ranges = {
        name: (min(each[name] for each in others), max(each[name] for each in others)) for name in names
    }
    note = (
        "This is an estimate from the specification, and not a measurement. The limits are vLLM's defaults "
        "for this GPU, and times are in seconds. Measure the server and use calibrate before you rely on it."
    )
    notes = [note, *(f"{each[0].upper()}{each[1:]}." for each in estimating.assumptions_of(machine))]
    if as_json:
        output.print_json({"engine": engine.model_dump(), "intervals": ranges, "warnings": notes})
    else:
        limits = ("token_budget", "max_running", "block_size", "max_model_len")
        rows = [[name, _figure(getattr(engine, name)), ""] for name in limits if getattr(engine, name)]
        rows += [
            [name, _figure(getattr(engine, name)), " to ".join(map(_figure, ranges[name]))] for name in names
        ]
        print_table(["setting", "estimate", "range"], rows, " ".join(notes))
    if out:
        scenario.save(out, overwrite=overwrite)
        output.say_saved(out)


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def _gpu_from(text: Any) -> Any:
    return options.parse_settings([text]) if text and "=" in text else text and options.parse_value(text)


def calibrate(
    logs: Annotated[
        list[Path],
        typer.Argument(
            help="Per-request logs of one server, with first-token and finish times. LOG#NAME keeps one "
            "model's requests."
        ),
    ],
    token_budget: Annotated[
        list[int] | None,
        typer.Option(help=f"vLLM's --max-num-batched-tokens{_EACH} Only a recording has its own."),
    ] = None,
    max_running: Annotated[
        list[int] | None, typer.Option(help=f"vLLM's --max-num-seqs{_EACH}  [default: 256]")
    ] = None,
    kv_capacity: Annotated[
        list[int] | None, typer.Option(help=f"The GPU KV cache size in tokens{_EACH}  [default: no limit]")
    ] = None,
    shared_prefix: Annotated[
        int | None, typer.Option(help="The tokens with which every prompt began, such as a system prompt.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help=f"{_GPU} With --model, it gives the fit floors.")] = None,
    model: Annotated[Path | None, typer.Option(help=_MODEL)] = None,
    gpus: Gpus = 1,
    kv_dtype: KvDtype = "auto",
    base_time: Annotated[
        float | None, typer.Option(help="A lone request's seconds per output token.  [default: fitted]")
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(help="The last share of each log, left out of the fit.  [default: 0.5 of a single log]"),
    ] = None,
    check: Annotated[
        list[Path] | None, typer.Option(help="Give the errors on a log that is not fitted. Repeatable.")
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(help=f"The clients of a closed loop, or 0 for an open one{_EACH}  [default: the log's]"),
    ] = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Set what you know, as in block_size=32. Repeatable."),
    ] = None,
    columns: Columns = None,
    time_unit: TimeUnit = None,
    day_first: DayFirst = None,
    decimal: Decimal = None,
    out: Out = None,
    plot: Plot = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    out, plot = out and check_new(out, overwrite), plot and check_new(plot, overwrite, PLOTS)
    how = Options(assignments(columns) or None, time_unit, day_first, decimal)
    known = options.parse_settings(engine or ())
    premises = calibrating.premises_of(known, base_time, shared_prefix, _gpu_from(gpu), model, gpus, kv_dtype)
    by_log = {"token_budget": token_budget, "max_running": max_running, "kv_capacity": kv_capacity}
    with output.noting_warnings() as warned:
        groups = [read_logs(path, how) for path in (*logs, *(check or ()))]
        given = (by_log | {"concurrency": concurrency}).items()
        read = with_settings(groups, {name: _once_or_each(name, values, groups) for name, values in given})
        fitted = sum(map(len, groups[: len(logs)]))
        fit = calibrating.fit_logs(read[:fitted], premises, holdout, how)
        replays = calibrating.replays_of(fit, read[fitted:])
    rows = [
        {"log": replay.log.name, "clients": replay.log.clients, "scored_on": replay.role}
        | {"errors": score([replay]).errors}
        for replay in replays
    ]
    if as_json:
        figures = {name: getattr(fit, name) for name in ("errors", "measured", "simulated", "intervals")}
        output.print_json({"engine": fit.engine.model_dump(), **figures, "logs": rows, "warnings": warned})
    else:
        _print_coefficients(fit)
        _print_errors(rows)
    if out:
        fit.scenario.save(out, overwrite=overwrite)
        output.say_saved(out)
    output.save_plot(lambda: draw(replays), plot)


def _once_or_each(name: str, values: list[int] | None, groups: list[Any]) -> Any:
    logs, flag = sum(map(len, groups)), name.replace("_", "-")
    if values and len(values) not in (1, len(groups), logs):
        raise InputError(f"give --{flag} once, or once for each of the {logs} logs, --check's included")
    return values[0] if values and len(values) == 1 else values or None


def _print_coefficients(fit: calibrating.Calibration) -> None:
    undetermined = fit.engine.fit.undetermined if fit.engine.fit else ()
    rows = [
        [
            name,
            f"{getattr(fit.engine, name):.4g}",
            f"{low:.3g} to {high:.3g}" + " (undetermined)" * (name in undetermined),
        ]
        for name, (low, high) in fit.intervals.items()
    ]
    print_table(["coefficient", "fitted", "range of good fits"], rows)


def _print_errors(logs: list[dict[str, Any]]) -> None:
    def cell(errors: dict[str, float], time: str) -> str:
        both = [errors.get(f"{kind}_{time}") for kind in ("mean", "p99")]
        return " ".join("–" if error is None else f"{error:+.1%}" for error in both)

    rows = [
        [
            Path(log["log"]).name,
            log["scored_on"],
            *(cell(log["errors"], t) for t in ("ttft", "tpot", "latency")),
        ]
        for log in logs
    ]
    note = "Each cell is the error of the simulated mean, and then of the simulated P99."
    print_table(["log", "scored on", "TTFT", "time per token", "latency"], rows, note)
