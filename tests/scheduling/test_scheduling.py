"""The queue on its own, with no simulator, against the rules stated over plain lists."""

import math
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
from oracle import quantile

from qba_gym.scheduling import rules
from qba_gym.scheduling.online import OnlineQueue
from qba_gym.scheduling.rules import Setting
from qba_gym.scheduling.state import CURRENT_WAITS, RECENT_WAITS, Aging, Terms


@dataclass(eq=False)
class Request:
    arrival: float
    prompt: int
    is_long: bool
    predicted: float
    handle: int = -1
    has_output: bool = False


class PlainQueue:
    def __init__(self, setting, aging, terms):
        self.setting, self.aging, self.terms = setting, aging, terms
        self.waiting, self.prefilling, self.decoding, self.waits = [], [], [], []
        self.quota, self.debt = 0, False

    def begin_batch(self, now):
        self.now, self.debt = now, self.debt or self.quota >= self.setting.k
        if self.aging.kind == RECENT_WAITS:
            waits = self.waits[-self.aging.window :]
        else:
            waits = [now - request.arrival for request in self.waiting + self.prefilling]
        self.threshold = quantile(waits, self.setting.gamma)

    def is_promoted(self, request):
        promotes = self.setting.rule == rules.AA or (self.setting.rule == rules.QBA and self.debt)
        return promotes and request.is_long and self.now - request.arrival > self.threshold

    def work_ratio(self, request):
        work = request.predicted * (request.prompt + request.predicted / 2)
        return (self.now - request.arrival + 0.5) / (work**0.5 * request.prompt)

    def is_in_time(self, request):
        return self.now <= request.arrival + 20 - request.prompt * 0.1

    def peek(self):
        if self.now - self.waiting[0].arrival >= self.terms.max_wait:
            return self.waiting[0]
        order = {
            rules.LEAST_WORK: lambda request: -self.work_ratio(request),
            rules.DEADLINE: lambda request: request.prompt if self.is_in_time(request) else math.inf,
            rules.FCFS: lambda request: 0,
            rules.HRRN: lambda request: -(self.now - request.arrival) / request.prompt,
            rules.SHORTEST_PROMPT: lambda request: request.prompt,
            rules.SHORTEST_PREDICTED: lambda request: request.predicted,
        }.get(self.setting.rule, lambda request: -1 if self.is_promoted(request) else request.is_long)
        return min(self.waiting, key=order)

    def start(self, request):
        self.prefilling.append(self.waiting.pop(self.waiting.index(request)))
        self.waits.append(self.now - request.arrival)
        if (is_promotion := self.is_promoted(request)) and self.setting.rule == rules.QBA:
            self.quota, self.debt = 0, False
        return is_promotion


def take(stream, requests):
    return requests.pop(stream.randrange(len(requests)))


def drive(setting, aging, batches, crowd, max_wait=math.inf):
    """Random events, in waves that fill the queue to about `crowd` and drain it. Returns the queue."""
    terms = Terms(max_wait, ttft_limit=20, time_per_prompt_token=0.1)
    stream, queue, plain, now = (
        random.Random(0),
        OnlineQueue(setting, aging, terms),
        PlainQueue(setting, aging, terms),
        0.0,
    )
    for batch in range(batches):
        now += stream.choice([0, stream.random()])
        for _ in range(stream.randrange(8 if batch // crowd % 2 == 0 else 2)):
            request = Request(now, stream.randint(1, 50), stream.random() < 0.3, stream.randint(1, 50))
            request.handle = queue.arrive(
                now, request.prompt, request.is_long, request.predicted, ttft_limit=20
            )
            plain.waiting.append(request)
        if plain.decoding and stream.random() < 0.2:
            plain.prefilling.append(take(stream, plain.decoding))
            queue.preempt(plain.prefilling[-1].handle)
        queue.begin_batch(now)
        plain.begin_batch(now)
        for _ in range(min(stream.randrange(6), len(plain.waiting))):
            request = plain.peek()
            assert queue.peek() == queue.peek() == request.handle
            assert queue.start(request.handle) == plain.start(request)
        while plain.prefilling and stream.random() < 0.8:
            plain.decoding.append(request := take(stream, plain.prefilling))
            queue.prompt_done(request.handle)
            plain.quota += not (request.is_long or request.has_output or plain.debt)
            request.has_output = True
        for requests, chance in ((plain.waiting, 0.1), (plain.prefilling, 0.1), (plain.decoding, 0.8)):
            while requests and stream.random() < chance:
                request = take(stream, requests)
                if requests is plain.decoding and request.prompt % 4:
                    queue.finish(request.handle, request.predicted)
                else:
                    queue.abort(request.handle)
        assert (queue.peek() is None) == (not plain.waiting)
    return queue


@pytest.mark.parametrize("rule", [rules.FCFS, rules.PSF, *range(rules.HRRN, rules.DEADLINE + 1)])
def test_each_rule_orders_a_queue_that_requests_also_leave(rule):
    setting = Setting(rule, work_exponent=0.5, head_start=0.5 * (rule == rules.LEAST_WORK))
    drive(setting, Aging(RECENT_WAITS, 10), 1000, 150)
    drive(setting, Aging(RECENT_WAITS, 10), 600, 150, max_wait=15)


@pytest.mark.parametrize("rule", rules.AGING_RULES)
@pytest.mark.parametrize(
    "aging",
    [Aging(RECENT_WAITS, 1), Aging(RECENT_WAITS, 40), Aging(RECENT_WAITS, 1500), Aging(CURRENT_WAITS)],
)
def test_aging_follows_a_sample_that_grows_and_shrinks(rule, aging):
    drive(Setting(rule, 2, 0.6), aging, 3000, 1000)


@pytest.mark.parametrize("setting", [Setting(rules.QBA), Setting(rules.HRRN)])
def test_memory_follows_the_requests_present_and_not_all_there_were(setting):
    early, late = (drive(setting, Aging(RECENT_WAITS, 100), batches, 10).arrays for batches in (2000, 20_000))
    assert late.state["arrived"] > 30_000
    assert [array.nbytes for array in late] == [array.nbytes for array in early]


def test_a_queue_loads_no_simulator():
    code = (
        "import sys, qba_gym.scheduling.online, qba_gym.scheduling.candidates; "
        "print({name.split('.')[1] for name in sys.modules if name.startswith('qba_gym.')}"
        " - {'_compile', '_checks', 'stored'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'scheduling'}"
