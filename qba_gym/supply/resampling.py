"""Training windows with other mixes of lengths, so that a learner cannot get a short trace by heart."""

import numpy as np

from qba_gym.supply.source import Source
from qba_gym.workloads.requests import TRAINING_SEEDS, side_stream

# A request's chance of being drawn goes with each length to a power from this range. They lean towards large
# prompts with short responses, which cost the most and of which a short trace may have few.
_TILTS = {"prompt_tokens": (-0.5, 1.0), "response_tokens": (-0.8, 0.3)}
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
        weights = np.prod([pool[name] ** random.uniform(*tilts) for name, tilts in _TILTS.items()], axis=0)
        rows = random.choice(len(weights), self.episode_length, p=weights / weights.sum())
        return {name: column[rows] for name, column in pool.items()} | {
            "arrival": columns["arrival"]
        }, uniforms
