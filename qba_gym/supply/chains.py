"""Short episodes joined into long ones, which show whether a rate can last."""

import math
from collections.abc import Sequence

from qba_gym.supply.source import Source
from qba_gym.workloads.requests import Requests, end_to_end, rows_of

LONG_EPISODE = 5000  # requests
_LINKS, _MOST_REQUESTS = 10, 200_000


class Chains(Source):
    """Each of its `seeds` gives several of the source's episodes end to end, repeated if they are few."""

    def __init__(self, source: Source, linked: Sequence[int]) -> None:
        vars(self).update(vars(source), windows=None, _all_fit=True)
        if source.windows:
            linked = sorted(linked, key=source.windows.first_row)
        parts = [source.draw(seed) for seed in linked[: _MOST_REQUESTS // source.episode_length]]
        links = max(_LINKS, math.ceil(LONG_EPISODE / source.episode_length))
        self.seeds = range(max(len(parts) // links, 1))
        laps = math.ceil(links / len(parts))
        self.episode_length = laps * (len(parts) // len(self.seeds)) * source.episode_length
        self._whole = end_to_end(parts, len(self.seeds) * self.episode_length, laps)
        self.prefixes = self._whole.prefixes

    def draw(self, seed: int) -> Requests:
        chain = rows_of(self._whole, slice(seed * self.episode_length, (seed + 1) * self.episode_length))
        return chain._replace(arrival=chain.arrival - chain.arrival[0], seed=seed)
