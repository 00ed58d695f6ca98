"""Whatever would stop a run part of the way through, found before its first episode."""

from collections.abc import Iterable, Sequence

from qba_gym.baselines.base import Baseline
from qba_gym.evaluation.repeats import one_seed_per_episode
from qba_gym.policies.agent import Policy
from qba_gym.workloads.source import Source


def check_runnable(policies: Iterable[Policy], source: Source, seeds: Sequence[int]) -> None:
    source.check(one_seed_per_episode(source, seeds))
    baselines = [policy for policy in policies if isinstance(policy, Baseline)]
    for baseline in baselines:
        baseline._check_scenario(source.scenario)
    needy = [baseline for baseline in baselines if type(baseline)._check is not Baseline._check]
    # A predictor function always gives lengths, and one more call could change what it gives later.
    if needy and source.scenario.predictor.function is None:
        requests = source.draw(seeds[0])
        for baseline in needy:
            baseline._check(requests)
