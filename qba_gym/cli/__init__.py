"""The `qba-gym` command. A command's module is loaded only once it is called, so that `--help` is instant."""

import importlib
import io
import sys
import warnings
from typing import Annotated, Any

import typer
import typer.core

import qba_gym
from qba_gym._checks import CompileError, InputError, MissingExtraError
from qba_gym.traffic.traces.errors import OptionNeededError

_READING_OPTIONS = (
    ". On the command line, write that as in --workload columns.arrival=NAME,time_unit=ms; trace and "
    "calibrate have --columns arrival=NAME, --time-unit, --day-first and --decimal"
)

# Each command's module, and the first sentence of its help. Its docstring has any more.
_COMMANDS = {
    "evaluate": ("policies", "Compare policies on the same workloads."),
    "score": ("experiments", "Score policies on the benchmark's tasks, against the best tuned rule of each."),
    "task": (
        "experiments",
        "Show a task's windows: how fast each arrives, how hard that loads the server and what the bar pays.",
    ),
    "timeline": ("policies", "Draw each request's wait, prefill and decode."),
    "tune": ("policies", "Find the best fixed k, or other baseline settings."),
    "train": ("policies", "Train an agent, and keep its best checkpoint."),
    "sweep": ("experiments", "Run policies over a grid of scenario or policy settings."),
    "paper": ("experiments", "Reproduce the paper: the surrogate, Figures 2–5 and Table II."),
    "bench": ("experiments", "Measure speed on one core, against CartPole-v1 in the same run."),
    "trace": ("sizing", "Describe a request log, and suggest a load to suit an engine."),
    "estimate": ("sizing", "Estimate a vLLM server that has not been measured."),
    "calibrate": ("sizing", "Fit the simulated vLLM server to measured runs."),
    "capacity": ("planning", "Find the highest rate at which a policy attains an SLO."),
    "recommend": ("planning", "Find the best order, batch limits and number of replicas, and their flags."),
    "plan": ("planning", "Find the cheapest GPUs, replicas and flags that meet an SLO."),
}
_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


class _LazyGroup(typer.core.TyperGroup):
    """It lists empty commands, and puts the real one in the place of the one that is called."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, arguments = super().resolve_command(ctx, args)
        module, summary = _COMMANDS[str(name)]
        function = getattr(importlib.import_module(f"qba_gym.cli.{module}"), str(name))
        alone = typer.Typer(**_PLAIN)
        alone.command(help=f"{summary}\n\n{function.__doc__ or ''}")(function)
        return name, typer.main.get_command(alone), arguments


app = typer.Typer(
    cls=_LazyGroup,
    help="Simulate, compare and learn request schedulers for LLM serving.",
    no_args_is_help=True,
    **_PLAIN,
)
for _name, (_, _summary) in _COMMANDS.items():
    app.command(_name, help=_summary)(lambda: None)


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
