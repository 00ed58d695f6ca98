"""A task's windows, with the load and a rule's cost in each."""

import numpy as np
import pandas as pd

from qba_gym.baselines.base import Baseline
from qba_gym.evaluation.playing import check_runnable, measure
from qba_gym.supply.source import Source
from qba_gym.workloads.requests import REPORTING_SEEDS, VALIDATION_SEEDS

HEADINGS = {
    **{"part": "part", "first": "first row\nor seed", "mean_prompt": "mean\nprompt", "rate": "rate"},
    **{"saturation": "saturation", "load": "load", "cost": "cost", "share": "share\nof cost"},
}


def windows_of(source: Source, rule: Baseline) -> pd.DataFrame:
    """Means over the seeds that share a window. Generated traffic has a row for each seed."""
    rows = []
    for part, seeds in (("validation", VALIDATION_SEEDS), ("test", REPORTING_SEEDS)):
        check_runnable([rule], source, seeds)
        for seed, metrics in zip(seeds, measure(rule, source, seeds), strict=True):
            requests, first = source.draw(seed), source.windows.first_row(seed) if source.windows else seed
            rate = len(requests.arrival) / (requests.arrival[-1] or np.nan)
            rows.append(
                (
                    part,
                    first,
                    requests.prompt_tokens.mean(),
                    rate,
                    source.saturation(seed),
                    np.nan,
                    metrics["cost"],
                )
            )
    table = pd.DataFrame(rows, columns=list(HEADINGS)[:-1]).groupby(["part", "first"], as_index=False).mean()
    table["load"] = table["rate"] / table["saturation"]
    table["share"] = table["cost"] / table.groupby("part")["cost"].transform("sum")
    return table.sort_values(["part", "first"], ascending=[False, True], ignore_index=True)
