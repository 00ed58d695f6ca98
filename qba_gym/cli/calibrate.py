"""The command that fits the engine to measured runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qba_gym._checks import InputError, assignments
from qba_gym.cli import options, output
from qba_gym.cli.options import Columns, DayFirst, Decimal, Json, Overwrite, Plot, TimeUnit

if TYPE_CHECKING:
    from qba_gym.calibration.measured_run import Calibration


def calibrate(
    logs: Annotated[
        list[Path], typer.Argument(help="Per-request logs of one server, with first-token and finish times.")
    ],
    token_budget: Annotated[int, typer.Option(help="vLLM's --max-num-batched-tokens.")],
    max_running: Annotated[int, typer.Option(help="vLLM's --max-num-seqs.")],
    kv_capacity: Annotated[
        int | None, typer.Option(help="The GPU KV cache size in tokens.  [default: no limit]")
    ] = None,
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
        typer.Option(
            help="The clients of a closed loop, or 0 for an open one: once, or once for each log and then "
            "each --check.  [default: read from the log]"
        ),
    ] = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Set what you know, as in block_size=32. Repeatable."),
    ] = None,
    columns: Columns = None,
    time_unit: TimeUnit = None,
    day_first: DayFirst = None,
    decimal: Decimal = None,
    out: Annotated[Path | None, typer.Option(help="Save the fitted scenario (.toml).")] = None,
    plot: Plot = None,
    as_json: Json = False,
    overwrite: Overwrite = False,
) -> None:
    """Fit the simulated vLLM server to measured runs."""
    from qba_gym._files import check_new
    from qba_gym.calibration import measured_run, scores
    from qba_gym.calibration.logs import each_log, read_log
    from qba_gym.evaluation import plots
    from qba_gym.workloads.traces.reading import Options

    out, plot = out and check_new(out, overwrite), plot and plots.check_plot_path(plot, overwrite)
    logs, check = each_log(logs), each_log(check or [])
    clients = _one_for_each(concurrency or [], len(logs) + len(check))
    how = Options(assignments(columns) or None, time_unit, day_first, decimal)
    unfitted = [read_log(log, how, count) for log, count in zip(check, clients[len(logs) :], strict=True)]
    fit = measured_run.calibrate(
        logs,
        token_budget=token_budget,
        max_running=max_running,
        kv_capacity=kv_capacity,
        base_time=base_time,
        holdout=holdout,
        concurrency=clients[: len(logs)],
        engine=options.parse_settings(engine or ()),
        **how._asdict(),
    )
    replays = measured_run.replays_of(fit, unfitted)
    rows = [
        {"log": replay.log.name, "clients": replay.log.clients, "scored_on": replay.role}
        | {"errors": scores.score([replay]).errors}
        for replay in replays
    ]
    if as_json:
        figures = {name: getattr(fit, name) for name in ("errors", "measured", "simulated", "intervals")}
        output.print_json({"engine": fit.engine.model_dump(), **figures, "logs": rows})
    else:
        _print_coefficients(fit)
        _print_errors(rows)
    if out:
        fit.scenario.save(out, overwrite=overwrite)
        output.say_saved(out)
    if plot:
        plots.save_figure(scores.draw(replays), plot)
        output.say_saved(plot)


def _one_for_each(concurrency: list[int], logs: int) -> list[int | None]:
    if len(concurrency) not in (0, 1, logs):
        raise InputError(f"give --concurrency once, or once for each of the {logs} logs, --check's included")
    return [*concurrency] if len(concurrency) == logs else [concurrency[0] if concurrency else None] * logs


def _print_coefficients(fit: "Calibration") -> None:
    undetermined = fit.engine.fit.undetermined if fit.engine.fit else ()
    rows = [
        [
            name,
            f"{getattr(fit.engine, name):.4g}",
            f"{low:.3g} to {high:.3g}" + " (undetermined)" * (name in undetermined),
        ]
        for name, (low, high) in fit.intervals.items()
    ]
    output.print_table(["coefficient", "fitted", "95% interval"], rows)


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
    output.print_table(["log", "scored on", "TTFT", "time per token", "latency"], rows, note)
