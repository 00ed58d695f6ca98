"""The `qba-gym` command. Each command imports what it needs, so that `--help` is instant."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import qba_gym
from qba_gym._checks import CompileError, InputError, MissingExtraError
from qba_gym.cli import experiments, policies, sizing, traffic
from qba_gym.traffic.traces.errors import OptionNeededError

_READING_OPTIONS = (
    ". On the command line, write that as in --workload columns.arrival=NAME,time_unit=ms; trace and "
    "calibrate have --columns arrival=NAME, --time-unit, --day-first and --decimal"
)

app = typer.Typer(
    help="Simulate, compare and learn request schedulers for LLM serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    *(
        policies.evaluate,
        experiments.score,
        experiments.task,
        policies.timeline,
        policies.tune,
        policies.train,
    ),
    *(experiments.sweep, experiments.paper, experiments.bench),
    *(traffic.trace, sizing.estimate, sizing.calibrate, sizing.capacity, sizing.recommend),
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(qba_gym.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """A user's mistake, or the machine's, gets one line. Anything else is a bug, and shows its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every name
    shown: set[str] = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app()
        except OptionNeededError as error:
            sys.exit(f"error: {error}{_READING_OPTIONS}")
        except (CompileError, InputError, MissingExtraError) as error:
            sys.exit(f"error: {error}")
        except OSError as error:
            sys.exit(f"error: {str(error).removeprefix(f'[Errno {error.errno}] ')}")
        except MemoryError:
            sys.exit("error: out of memory; use fewer requests, seeds or envs")
