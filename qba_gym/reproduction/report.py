"""The whole reproduction, written into one folder."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qba_gym._files import check_new, write_each
from qba_gym.baselines.names import PAPER_RULES
from qba_gym.evaluation.plots import save_figure
from qba_gym.evaluation.tables import marked, write_table
from qba_gym.reproduction import experiments, figures
from qba_gym.sweeps.grid import sweep
from qba_gym.workloads.traces.errors import TraceError
from qba_gym.workloads.traces.public import PUBLIC


def reproduce(
    folder: Path,
    extra: Mapping[str, Any],
    seeds: Sequence[int],
    requests: int,
    trace: str | None,
    jobs: int | None,
    cluster: str | None,
    overwrite: bool,
) -> list[Path]:
    """Returns the files written. Every path, and the trace, is checked before the first episode."""
    files = [
        "curves.csv",
        "surrogate.csv",
        *(f"{name}.{kind}" for name in figures.PANELS for kind in ("png", "pdf")),
    ]
    try:
        protocol = trace and experiments.trace_protocol(trace, seeds, requests)
    except TraceError as error:
        if trace not in PUBLIC:
            raise
        warnings.warn(f"Table II is left out: {error}", stacklevel=2)
        protocol = None
    paths = {
        name: check_new(folder / name, overwrite) for name in (*files, *(["table2.csv"] if protocol else []))
    }
    policies = _with_paper_rules(extra)
    if not protocol and (folder / "table2.csv").exists():
        warnings.warn(f"{folder / 'table2.csv'} is from an earlier run, and is left as it is", stacklevel=2)
    run = functools.partial(sweep, scenario="paper", jobs=jobs, cluster=cluster)

    tables = {
        "curves.csv": experiments.curves(run, policies, seeds, requests),
        "surrogate.csv": experiments.formula_waits(),
    }
    if protocol:
        tables["table2.csv"] = experiments.trace_table(run, policies, *protocol).assign(
            trace=Path(str(trace)).name
        )
    writes = [functools.partial(write_table, table, paths[name], "%.6g") for name, table in tables.items()]
    write_each(itertools.chain(writes, _figure_writes(tables, paths)))
    return list(paths.values())


def _with_paper_rules(extra: Mapping[str, Any]) -> dict[str, Any]:
    policies: dict[str, Any] = dict(PAPER_RULES)
    for name, policy in extra.items():
        label = marked(name, getattr(policy, "oracle", False))
        while policies.setdefault(label, policy) != policy:  # a run's folder may have a rule's name
            label = f"agent {label}"
    return policies


def _figure_writes(tables: Mapping[str, Any], paths: Mapping[str, Path]) -> Iterator[Callable[[], None]]:
    for name in figures.PANELS:
        figure = figures.draw(name, tables["curves.csv"], tables["surrogate.csv"])
        for kind in ("png", "pdf"):
            yield functools.partial(save_figure, figure, paths[f"{name}.{kind}"])
            figure.set_layout_engine("none")  # the first file has settled the layout
