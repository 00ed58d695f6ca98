"""Training windows with other mixes of prompts, so that a learner cannot get a short trace by heart."""

import numpy as np

from qba_gym.supply.source import Source
from qba_gym.workloads.requests import TRAINING_SEEDS, side_stream

_TILT = 0.4  # a request's chance of being drawn goes with its prompt to a power of up to this, either way
_DONORS = 3  # windows


class Resampled(Source):
    """A training seed keeps its window's times, and draws the requests for them from a few others.

    That needs `workload.load` to keep the server as busy, and would break shared prefixes. Otherwise, and
    for other seeds, it is the plain source.
    """

    def __init__(self, source: Source) -> None:
        vars(self).update(vars(source), _saturations={})

    def _resamples(self, seed: int) -> bool:
        can = self.windows and self.scenario.workload.load and not self.windows.prefixes
        return bool(can) and seed in TRAINING_SEEDS

    def _requests_key(self, seed: int) -> int:
        return seed if self._resamples(seed) else super()._requests_key(seed)

    def _columns(self, seed: int, rate: float | None) -> tuple[dict[str, np.ndarray], np.ndarray]:
        columns, uniforms = super()._columns(seed, rate)
        if not (self.windows and self._resamples(seed)):
            return columns, uniforms
        random = side_stream(seed, "resampling")
        seeds = random.randint(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, _DONORS, np.int64).tolist()
        donors = [self.windows.take(each, None) for each in seeds]
        pool = {name: np.concatenate([donor[name] for donor in donors]) for name in columns}
        weights = pool["prompt_tokens"] ** random.uniform(-_TILT, _TILT)
        rows = random.choice(len(weights), self.episode_length, p=weights / weights.sum())
        return {name: column[rows] for name, column in pool.items()} | {
            "arrival": columns["arrival"]
        }, uniforms
