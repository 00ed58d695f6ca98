"""A scenario's supply of workloads, one for each seed."""

import copy
from collections.abc import Hashable, Iterable
from typing import Any

from qba_gym._errors import InputError
from qba_gym.scenario import Scenario, resolve
from qba_gym.workloads import synthetic
from qba_gym.workloads.labels import label
from qba_gym.workloads.requests import Requests, check_seed, side_stream
from qba_gym.workloads.servable import longest_servable


class Source:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        workload = scenario.workload
        self.windows = None
        if workload.trace is not None:
            from qba_gym.workloads.windows import Windows  # pandas and Arrow are slow to import

            self.windows = Windows(workload)
        self.episode_length = (
            self.windows.episode_length if self.windows else workload.requests or synthetic.DEFAULT_REQUESTS
        )
        if workload.warmup >= self.episode_length:
            raise InputError(
                f"workload.warmup ({workload.warmup:,}) leaves none of the {self.episode_length:,} "
                "requests to measure; lower it"
            )

    def draw(self, seed: int) -> Requests:
        seed = check_seed(seed)
        workload, predictor = self.scenario.workload, self.scenario.predictor
        flips = self.episode_length if predictor.short_to_long or predictor.long_to_short else 0
        if self.windows:
            columns, uniforms = self.windows.take(seed), side_stream(seed, "labels").random_sample(flips)
        else:  # the generator's tail has no end, so without a limit it stops at what the engine can hold
            longest = (
                [workload.max_tokens] * 2 if workload.max_tokens else longest_servable(self.scenario.engine)
            )
            columns, uniforms = synthetic.generate(workload, seed, flips, *longest)
        return label(self.scenario, seed, columns, uniforms)

    def narrowed_to(self, seeds: Iterable[int]) -> "Source":
        """A source for these seeds alone, which a worker can use without the whole trace or its file."""
        narrow = copy.copy(self)
        if self.windows:
            workload = self.scenario.workload.model_copy(update={"trace": self.windows.trace.name})
            narrow.scenario = self.scenario.model_copy(update={"workload": workload})
            narrow.windows = self.windows.narrowed_to(seeds, workload)
        return narrow

    def at_rate(self, rate: Any) -> "Source":
        """The same supply, with another `workload.rate`."""
        changed = copy.copy(self)
        changed.scenario = resolve(self.scenario, workload={"rate": rate})
        changed.windows = self.windows and self.windows.under(changed.scenario.workload)
        return changed

    def episode_key(self, seed: int) -> Hashable:
        """Equal for seeds that give exactly the same episode."""
        workload, predictor = self.scenario.workload, self.scenario.predictor
        noise = (predictor.short_to_long, predictor.long_to_short, predictor.log_error, predictor.function)
        if (
            self.windows is None
            or any(noise)
            or self.scenario.engine.jitter
            or isinstance(workload.rate, tuple)
        ):
            return seed
        return self.windows.first_row(seed)
