"""The engine's rules in plain Python, written for clarity alone. The property tests hold the engine to it."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Request:
    id: int
    arrival: float
    prompt: int
    response: int
    true_long: bool
    predicted_long: bool
    predicted_tokens: float = math.nan
    start: float | None = None
    first_token: float | None = None
    finish: float | None = None
    generated: int = 0
    prefilled: int = 0
    kv: int = 0
    first_admitted: int = -1
    admitted: int = -1
    evicted_at: float | None = None
    time_evicted: float = 0.0


def quantile(sample, level):
    if not sample:
        return 0.0
    ordered = sorted(sample)
    position = (len(ordered) - 1) * level
    low, high = ordered[int(position)], ordered[min(int(position) + 1, len(ordered) - 1)]
    return low + (high - low) * (position - int(position))


def jitter_normal(seed, batch):
    def uniform(counter):
        bits = ((seed << 32) + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return ((bits ^ bits >> 31) >> 11) / 2**53

    return math.sqrt(-2 * math.log(1 - uniform(2 * batch))) * math.cos(2 * math.pi * uniform(2 * batch + 1))


def step_time(engine, tokens, kv, pairs):
    if engine.timing == "roofline":
        time = sum(part * math.sqrt(part) for part in (engine.base_time, engine.time_per_token * tokens)) ** (
            2 / 3
        )
    else:
        time = engine.base_time + engine.time_per_token * max(0, tokens - engine.knee_tokens)
    time += engine.lone_token_time if tokens == 1 else 0
    return time + (engine.time_per_kv_token * kv + engine.time_per_pair * pairs)


@dataclass
class Picker:
    """A rule under which `choose()` names each next request, as an agent of QBAAdmission-v0 does."""

    choose: object


class Oracle:
    def __init__(self, table, engine, tail_power=2, seed=42, timeout=math.inf):
        self.tail_power, self.timeout = tail_power, timeout
        columns = ["arrival", "prompt_tokens", "response_tokens", "true_long", "predicted_long"]
        columns += ["predicted_tokens"] * ("predicted_tokens" in table)
        self.requests = [Request(i, *row) for i, row in enumerate(table[columns].itertuples(index=False))]
        self.engine, self.seed, self.preempts = engine, seed, engine.kv_overflow == "preempt"
        self.safe = engine.kv_safety * engine.kv_capacity
        self.limit = engine.max_running or engine.token_budget // engine.decode_block
        self.future, self.queue, self.running, self.history = list(self.requests), [], [], []
        self.clock, self.counter, self.debt, self.admissions = 0.0, 0, False, 0
        self.batches = self.overflows = self.kv_peak = self.promotions = self.preemptions = self.charged = 0
        self._arrive()

    @property
    def done(self):
        return not (self.future or self.queue or self.running)

    @property
    def kv(self):
        return sum(request.kv for request in self.running + self.queue)

    def run(self, rule, k=5, gamma=0.8):
        while not self.done:
            self.batch(rule, k, gamma)
        return self

    def batch(self, rule, k=5, gamma=0.8):
        """`rule` is a paper rule's name, a `Picker`, or a score of (request, now); the highest goes first."""
        engine = self.engine
        evicted = False
        while self.preempts and self.kv + sum(map(self._block, self.running)) > engine.kv_capacity:
            self._evict()
            evicted = True
        kv, decoding = self.kv, list(self.running)
        decode = sum(map(self._block, decoding))
        charged = min(decode, engine.token_budget)
        self.debt = self.debt or self.counter >= k
        gated = evicted if self.preempts else kv >= self.safe or len(decoding) >= self.limit
        order, promoted = (
            ([], []) if gated or decode >= engine.token_budget else self._order(rule, self.threshold(gamma))
        )
        order = iter(order)

        self.kv_at_opening, self.pairs = kv, 0
        self.budget = engine.token_budget - charged
        self.planned = kv + (decode if self.preempts else charged)
        while not gated and self.budget > 0 and not (self.preempts and len(self.running) >= self.limit):
            if (request := next(order, None)) is None:
                break
            budget, planned = self.budget, self.planned
            left = request.prompt + request.generated - request.prefilled
            chunk = min(left, budget)
            growth = chunk + (self._block(request) if chunk == left else 0)
            if self.preempts:
                if planned + left + self._block(request) > (
                    self.safe if request.start is None else engine.kv_capacity
                ):
                    break
            elif planned + growth > self.safe:
                break
            self.budget, self.planned = budget - chunk, planned + growth
            self._admit(request, chunk, chunk == left, rule, request in promoted)

        tokens = engine.token_budget - self.budget
        self.clock += self._batch_time(tokens, len(decoding), kv)
        self._generate()
        self.charged += tokens
        self.batches += 1
        self._arrive()

    def threshold(self, gamma):
        history = self.history[-(self.engine.aging_window or len(self.history)) :]
        by_history = self.engine.aging_reference == "history"
        return quantile(history if by_history else [self.clock - r.arrival for r in self.queue], gamma)

    def _picks(self, started, picker):
        """A pick is asked for only while the shortest waiting prompt might fit."""
        yield from started
        while prompts := [r.prompt for r in self.queue if r.start is None]:
            if self.planned + min(prompts if self.preempts else [*prompts, self.budget]) > self.safe:
                return
            yield picker.choose()

    def _block(self, request):
        return min(self.engine.decode_block, request.response - request.generated)

    def _order(self, rule, threshold):
        started = sorted(
            (r for r in self.queue if r.start is not None), key=lambda r: (r.prefilled == 0, r.first_admitted)
        )
        fresh = [r for r in self.queue if r.start is None]
        if isinstance(rule, Picker):
            return self._picks(started, rule), []
        if callable(rule):
            return started + sorted(fresh, key=lambda r: -rule(r, self.clock)), []
        if rule == "FCFS":
            return started + fresh, []
        aged = [r for r in fresh if r.predicted_long and self.clock - r.arrival > threshold]
        promoted = {"PSF": [], "AA": aged, "QBA": aged[:1] if self.debt else []}[rule]
        ahead = set(map(id, promoted))
        rest = sorted((r for r in fresh if id(r) not in ahead), key=lambda r: r.predicted_long)
        return started + promoted + rest, promoted

    def _admit(self, request, chunk, is_last, rule, is_promoted):
        if request.prefilled == 0:
            self.admissions += 1
            request.admitted = self.admissions
        if request.start is None:
            request.start, request.first_admitted = self.clock, self.admissions
            self.history.append(self.clock - request.arrival)
            self.promotions += is_promoted
            if is_promoted and rule == "QBA":
                self.counter, self.debt = 0, False
        if request.evicted_at is not None:
            request.time_evicted += self.clock - request.evicted_at
            request.evicted_at = None
        self.pairs += chunk * (request.prefilled + chunk / 2)
        request.prefilled += chunk
        request.kv += chunk
        if is_last:
            self.queue.remove(request)
            self.running.append(request)
            request.prefilled = 0
            self.counter += not request.predicted_long and not self.debt and request.generated == 0

    def _evict(self):
        continuation = [r for r in self.queue if r.prefilled]
        victim = continuation[0] if continuation else max(self.running, key=lambda r: r.admitted)
        if not continuation:
            self.running.remove(victim)
            self.queue.append(victim)
        victim.kv = victim.prefilled = 0
        victim.evicted_at = self.clock
        self.preemptions += 1

    def _batch_time(self, tokens, decoding, kv):
        engine = self.engine
        time = step_time(engine, tokens, kv, self.pairs) * (1 + engine.concurrency_slowdown * decoding)
        return (
            time * max(0.7, 1 + engine.jitter * jitter_normal(self.seed, self.batches))
            if engine.jitter
            else time
        )

    def _generate(self):
        for request in self.running:
            tokens = self._block(request)
            request.generated += tokens
            request.kv += tokens
            if request.first_token is None:
                request.first_token = self.clock
        self.kv_peak = max(self.kv_peak, self.kv)
        self.overflows += self.kv >= self.engine.kv_capacity
        for request in [r for r in self.running if r.generated == r.response]:
            assert request.kv == request.prompt + request.response, "tokens are conserved"
            request.finish = self.clock
            self.running.remove(request)

    def _arrive(self):
        if self.future and not self.queue and not self.running:
            self.clock = max(self.clock, self.future[0].arrival + self.engine.request_overhead)
        while self.future and self.future[0].arrival + self.engine.request_overhead <= self.clock:
            self.queue.append(self.future.pop(0))
        for requests in (self.queue, self.running):
            requests[:] = [r for r in requests if r.arrival + self.timeout > self.clock]
        if self.future and not self.queue and not self.running:
            self._arrive()
