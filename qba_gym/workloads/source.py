"""A scenario's supply of workloads, one for each seed."""

import copy
from collections.abc import Hashable, Iterable

from qba_gym._errors import InputError
from qba_gym.scenario import Engine, Scenario
from qba_gym.workloads import synthetic
from qba_gym.workloads.labels import label
from qba_gym.workloads.requests import MAX_TOKENS, Requests, check_seed, side_stream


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
        workload = self.scenario.workload
        if self.windows:
            columns, uniforms = (
                self.windows.take(seed),
                side_stream(seed, "labels").random_sample(self.episode_length),
            )
        elif workload.max_tokens:
            columns, uniforms = synthetic.generate(workload, seed, workload.max_tokens, workload.max_tokens)
        else:
            columns, uniforms = synthetic.generate(workload, seed, *_longest_servable(self.scenario.engine))
        return label(self.scenario, seed, columns, uniforms)

    def narrowed_to(self, seeds: Iterable[int]) -> "Source":
        """A source for these seeds alone, which a worker can use without the whole trace or its file."""
        narrow = copy.copy(self)
        if self.windows:
            workload = self.scenario.workload.model_copy(update={"trace": self.windows.trace.name})
            narrow.scenario = self.scenario.model_copy(update={"workload": workload})
            narrow.windows = self.windows.narrowed_to(seeds, workload)
        return narrow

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


def _longest_servable(engine: Engine) -> tuple[int, int]:
    """The generator's tail has no end, so without `max_tokens` it stops at what the engine can hold."""
    prompt, response = int(engine._kv_safe) - engine.decode_block, MAX_TOKENS
    if engine.kv_overflow == "preempt":
        prompt = min(prompt, engine._kv_limit // 2)
        response = engine._kv_limit - prompt
    return min(max(prompt, 1), MAX_TOKENS), min(response, MAX_TOKENS)
