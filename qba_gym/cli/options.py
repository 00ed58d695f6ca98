"""Options that several commands share, and the parsing of their values."""

import functools
import inspect
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from qba_gym._checks import InputError, assignments
from qba_gym.experiments.evaluation import check_seeds

SEEDS_HELP = (
    "Workload seeds: ranges with both ends, or single seeds, separated by commas.  [default: 42-141, or to "
    "tune 1000-1099, without those that repeat an episode]"
)
POLICIES_HELP = (
    "Rules or routers such as fcfs, qba, least-work or cache-aware, with settings as in qba:k=3,gamma=0.9, "
    "or qba:tuned for the best on the validation seeds; bar, the best of all rules; shipped agents such as "
    "ppo-k; a training run's folder; or a folder of runs of one recipe. An unknown name lists all the known "
    "ones.  [default: fcfs psf aa qba]"
)
PLOTTED_HELP = "[default: mean_wait,long_p99_wait, or on sessions turns_per_hour,max_ttft]"
_MAX_LISTED = 1_000_000

Policies = Annotated[list[str] | None, typer.Argument(help=POLICIES_HELP, show_default=False)]
Seeds = Annotated[str | None, typer.Option(help=SEEDS_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]
Jobs = Annotated[int | None, typer.Option(help="Worker processes.  [default: all cores]", show_default=False)]
Plot = Annotated[Path | None, typer.Option(help="Save a plot (.png, .pdf or .svg).")]
SubjectTo = Annotated[
    list[str] | None,
    typer.Option(
        metavar="METRIC=LIMIT",
        help="A limit to meet on the validation seeds, as in max_wait=30. It is a floor where more is "
        "better, as in slo_attainment=0.95. Repeatable.",
    ),
]


def _section(name: str, example: str) -> Any:
    return Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help=f"Set the {name}, as in {example}. Repeatable."),
    ]


_SCENARIO_OPTIONS = {
    "scenario": Annotated[
        str | None,
        typer.Option(help="A preset's name or a TOML file.  [default: the agents' own, or paper-hard]"),
    ],
    "trace": Annotated[
        str | None, typer.Option(help="Replay a request log, or a public one such as azure2023-conv.")
    ],
    "rate": Annotated[
        float | None,
        typer.Option(help="Requests a second, or sessions if turns wait.  [default: 32, or the trace's own]"),
    ],
    "requests": Annotated[
        int | None, typer.Option(help="Requests an episode.  [default: 5000, or the whole trace]")
    ],
    "workload": _section("workload", "concurrency=16, token_scale=0.44, split=0.7,1 or columns.arrival=sent"),
    "predictor": _section("predictor", "long_to_short=0.2"),
    "engine": _section("engine", "token_budget=512"),
    "objective": _section("objective", "measure=slo,slo.ttft=2"),
    "fleet": _section("fleet", "replicas=8,router=lmetric,scheduler=hrrn"),
}


def with_scenario(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the scenario's options. It receives them as the library's keywords, in `keywords`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in _SCENARIO_OPTIONS if (value := arguments.pop(name)) is not None}
        shortcuts = {name: given.pop(name) for name in ("trace", "rate", "requests") if name in given}
        parsers: dict[str, Any] = {"scenario": str, "fleet": _parse_fleet}
        keywords = {name: parsers.get(name, parse_settings)(value) for name, value in given.items()}
        if twice := set(shortcuts) & set(keywords.get("workload", ())):
            raise InputError(f"--{min(twice)} is also set through --workload; keep one")
        if shortcuts:
            keywords["workload"] = keywords.get("workload", {}) | shortcuts
        command(**arguments, keywords=keywords)

    own = [
        parameter for name, parameter in inspect.signature(command).parameters.items() if name != "keywords"
    ]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _SCENARIO_OPTIONS.items()
    ]
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return run


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, text in assignments(texts).items():
        outer, dot, inner = key.partition(".")
        value = text if dot and outer == "columns" else parse_value(text)
        for part in reversed((inner.split(".") if outer == "tiers" else [inner]) if dot else []):
            value = {part: value}
        settings = merged(settings, {outer: value})
    return settings


def parse_limits(texts: Iterable[str] | None) -> dict[str, Any] | None:
    if any(re.search("[<>≤≥]", text) for text in texts or ()):
        raise InputError("write a limit as in max_wait=30; it is a ceiling, or a floor where more is better")
    return {name: parse_value(text) for name, text in assignments(texts).items()} or None


def _parse_fleet(texts: Iterable[str]) -> dict[str, Any]:
    """A router or a scheduler may have settings of its own, which are separated by commas too."""
    settings: dict[str, Any] = {}
    for part in (
        part for text in texts for part in re.split(r",\s*(?=(?:replicas|router|scheduler)=)", text)
    ):
        key, _, named = part.partition("=")
        has_own = key.strip() in ("router", "scheduler") and ":" in named
        settings = merged(settings, {key.strip(): named.strip()} if has_own else parse_settings([part]))
    return settings


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The settings of two options, neither of which may undo the other."""
    both = first | second
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            both[key] = merged(first[key], second[key])
        elif first[key] != second[key]:
            raise InputError(f"{key} is given twice; keep one")
    return both


def parse_value(text: str) -> Any:
    """A TOML value, a Python spelling of one, or else the text itself."""
    spelled = {"none": "none", "true": True, "false": False}
    if text.lower() in spelled:
        return spelled[text.lower()]
    tidied = re.sub(r"(?<![\d\w])\.(?=\d)", "0.", text)
    for candidate in (tidied, f"[{tidied.strip('()')}]" if re.search(r"\d\s*,\s*\d", text) else text):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except ValueError:  # not TOML, or more digits than Python reads
            continue
    return text


def parse_grid(texts: Iterable[str] | None) -> dict[str, list[Any]]:
    """KEY=a,b,c, where an item may be a range with both ends, FIRST:LAST or FIRST:LAST:STEP."""
    grid = {}
    for key, listed in assignments(texts).items():
        grid[key] = [value for item in listed.strip("[]").split(",") for value in _expand(item.strip())]
    return grid


def _expand(item: str) -> list[Any]:
    parts = [parse_value(part) for part in item.split(":")]
    if len(parts) not in (2, 3) or not all(isinstance(part, int | float) for part in parts):
        return [parse_value(item)]
    first, last, step = [*parts, 1][:3]
    if step > 0 and last - first >= step * _MAX_LISTED:
        raise InputError(f"the range {item!r} has over {_MAX_LISTED:,} values; use a smaller grid")
    if not (step > 0 and last >= first):
        raise InputError(f"cannot read the range {item!r}; write FIRST:LAST or FIRST:LAST:STEP, rising")
    return [round(first + index * step, 12) for index in range(int((last - first) / step + 1e-9) + 1)]


def parse_seeds(text: str | None) -> list[int] | None:

    if text is None:
        return None
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,10})(?:\s*(?:[-–:]|\.\.)\s*(\d{1,10}))?\s*", part)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < _MAX_LISTED:
            raise InputError(
                f"cannot read the seeds {text!r}; write a range such as 42-141, or a list such as 1,2,3"
            )
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)
    return check_seeds(seeds)
