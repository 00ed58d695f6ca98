"""On a trace, several seeds can give one window, or the very same episode. Neither may count twice."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from qba_gym.workloads.requests import REPORTING_SEEDS, VALIDATION_SEEDS
from qba_gym.workloads.source import Source

Result = TypeVar("Result")


def one_seed_per_episode(source: Source, seeds: Sequence[int]) -> list[int]:
    first: dict[Hashable, int] = {}
    for seed in seeds:
        first.setdefault(source.episode_key(seed), seed)
    return list(first.values())


def skipping_repeats(
    run: Callable[[Sequence[int]], Iterator[Result]], source: Source, seeds: Sequence[int]
) -> Iterator[Result]:
    """What `run(seeds)` would yield, with each distinct episode run once."""
    results = run(one_seed_per_episode(source, seeds))
    known: dict[Hashable, Result] = {}
    for seed in seeds:
        if (key := source.episode_key(seed)) not in known:
            known[key] = next(results)
        yield known[key]


def samples_of(source: Source, seeds: Sequence[int]) -> list[int]:
    """The independent sample that each seed belongs to: its window on a trace, and otherwise itself."""
    return [source.windows.index(seed) if source.windows else seed for seed in seeds]


def one_seed_per_sample(source: Source, seeds: Sequence[int]) -> list[int]:
    return list(dict(zip(samples_of(source, seeds), seeds, strict=True)).values())


def warn_of_repeats(source: Source, seeds: Sequence[int]) -> None:
    if source.scenario.workload.parts and seeds in (list(REPORTING_SEEDS), list(VALIDATION_SEEDS)):
        return  # that is how one asks for a whole part
    if source.windows and (windows := len(one_seed_per_sample(source, seeds))) < len(seeds):
        warnings.warn(
            f"{len(seeds)} seeds repeat the same {windows} window(s) of the trace, so they are {windows} "
            "independent sample(s); a lower workload.requests gives more windows",
            stacklevel=4,
        )
