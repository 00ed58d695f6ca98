"""What the benchmark scripts share."""

import sys
import warnings
from pathlib import Path

import typer

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests_vllm")]  # some scripts borrow the tests' helpers

VALIDATION_SEEDS, REPORTING_SEEDS = range(1000, 1100), range(42, 142)
# For timing the engine alone, without the predictor's work.
TRUE_CLASSES = {"long_by": "response"}


def run(usage, *commands):
    """Each function is a sub-command under its own name."""
    warnings.simplefilter("ignore", UserWarning)  # that a preset's cache is assumed, or its fit extrapolated
    sys.stdout.reconfigure(line_buffering=True)
    unwrapped = usage.replace("\n\n", "\n\n\b\n")  # Click's mark for a paragraph that keeps its lines
    app = typer.Typer(help=unwrapped, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    for command in commands:
        app.command()(command)
    app()
