"""The plug-in beside vLLM's other features."""

import os
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import real_scheduler
import torch
from real_scheduler import (
    ModelRunnerOutput,
    RealServer,
    Request,
    RequestStatus,
    SamplingParams,
    hasher_for,
    kv,
    scheduler_for,
)
from scenarios import PICKER, trace_of
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.outputs import DraftTokenIds

from qba_gym.scenario import Engine, resolve

CASES = int(os.environ.get("VLLM_CASES", 120)) // 2
ENGINE = {
    "server": "vllm",
    "max_running": 4,
    "kv_capacity": 65_536,
    "base_time": 0.01,
    "time_per_token": 1e-4,
}
FEATURES = ("lora", "look-up", "grammar", "drafts", "images", "streaming", "samples", "pipeline", "priority")


def longest(waiting, now):
    return waiting.prompt_tokens


class AnyText:
    def is_terminated(self):
        return False

    def accept_tokens(self, *_):
        return True

    def validate_tokens(self, tokens):
        return tokens


def with_one_lora_slot(scheduler):
    scheduler.lora_config = SimpleNamespace(max_loras=1)


def with_slow_look_ups(scheduler):
    """A KV connector that answers a step later, as LMCache's does."""
    asked = {}
    connector = scheduler.connector = MagicMock(supports_divergent_local_hybrid_hits=False)
    connector.get_num_new_matched_tokens = lambda request, _: (
        0 if asked.setdefault(request.request_id, scheduler.current_step) < scheduler.current_step else None,
        False,
    )
    connector.request_finished, connector.take_events = lambda *_: (False, None), tuple
    connector.has_pending_push_work = connector.has_pending_block_frees = lambda: False
    for name in (
        "get_kv_connector_stats",
        "update_state_after_alloc",
        "build_connector_meta",
        "on_new_request",
    ):
        setattr(connector, name, lambda *_: None)


class Mixed:
    """A seeded stream of requests that use these features, and a model that answers at random."""

    def __init__(self, seed, features, plug_in):
        self.random, self.features = np.random.default_rng(seed), features
        self.engine = Engine(
            **{"server": "vllm", "token_budget": 64, "max_running": 6, "block_size": 4, "kv_capacity": 200},
            async_scheduling=bool(seed % 2),
            scheduling_policy="priority" if "priority" in features else "fcfs",
        )
        scheduler = self.scheduler = scheduler_for(self.engine, plug_in)
        self.now, self.flight, self.compiling, self.sessions = 0, [], [], []
        scheduler.clock = lambda: self.now
        for name, change in (("lora", with_one_lora_slot), ("look-up", with_slow_look_ups)):
            if name in features:
                change(scheduler)
        scheduler.num_spec_tokens = 2 * ("drafts" in features)
        scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager = 8, EncoderCacheManager(16)
        if "pipeline" in features:
            scheduler.use_pp, scheduler.decode_stagger = True, 2

    def uses(self, feature):
        return self.random.random() < 0.35 and feature in self.features

    def send(self):
        random, name = self.random, f"{self.now:04}"
        tokens, keywords = random.integers(3, 6, random.integers(10, 50)).tolist(), {}
        grammar = StructuredOutputsParams(regex=".*") if self.uses("grammar") else None
        if self.uses("lora"):
            keywords["lora_request"] = LoRARequest(
                f"adapter{(adapter := 1 + self.now % 2)}", adapter, "folder"
            )
        if self.uses("images"):
            where = PlaceholderRange(offset=0, length=8)
            keywords["mm_features"] = [
                MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", name, where)
            ]
        is_session = not grammar and self.uses("streaming")
        if is_session and self.sessions:
            name, tokens, keywords = self.sessions.pop(), tokens[:9], {}
        elif is_session:
            self.sessions.append(name)
        priority = int(random.integers(3 if self.now < 60 else 10**13)) * ("priority" in self.features)
        for sample in range(1 + 2 * (not is_session and self.uses("samples"))):
            sampling = SamplingParams(max_tokens=int(random.integers(1, 25)), structured_outputs=grammar)
            request = Request(
                name + "_" * sample,
                list(tokens),
                sampling,
                None,
                arrival_time=self.now - 3 * random.random(),
                priority=priority,
                block_hasher=hasher_for(self.engine),
                resumable=is_session,
                **keywords,
            )
            self.compiling += [request] * bool(grammar)
            self.scheduler.add_request(request)

    def step(self):
        """Returns all that the model runner and the clients were told."""
        scheduler, random, self.now = self.scheduler, self.random, self.now + 1
        if random.random() < 0.35:
            self.send()
        if self.compiling and random.random() < 0.3:
            self.compiling.pop(0).structured_output_request.grammar = AnyText()
        if scheduler.requests and random.random() < 0.08:
            scheduler.finish_requests(min(scheduler.requests), RequestStatus.FINISHED_ABORTED)

        output = scheduler.schedule()
        names, drafts = list(output.num_scheduled_tokens), output.scheduled_spec_decode_tokens
        counts = [
            0
            if scheduler.requests[name].is_prefill_chunk
            else 1 + random.integers(len(drafts.get(name, ())) + 1)
            for name in names
        ]
        self.flight.append(
            (output, ModelRunnerOutput(req_ids=names, sampled_token_ids=[[7] * count for count in counts]))
        )
        told = [
            [*output.num_scheduled_tokens.items()],
            drafts,
            output.preempted_req_ids,
            output.scheduled_encoder_inputs,
        ]
        if len(self.flight) > self.engine.async_scheduling:
            for batch in scheduler.update_from_output(*self.flight.pop(0)).values():
                told += [
                    (each.request_id, list(each.new_token_ids), each.finish_reason) for each in batch.outputs
                ]
            if "drafts" in self.features and not self.engine.async_scheduling:
                scheduler.update_draft_token_ids(DraftTokenIds(names, [[7, 7] for _ in names]))
        return told, [request.request_id for request in scheduler.waiting]


def features_of(seed):
    return {name for name in FEATURES if np.random.default_rng([seed, *name.encode()]).random() < 0.5}


def test_under_fcfs_every_step_is_vllms_own(tmp_path):
    seen, options = (
        Counter(),
        {"policy": "fcfs", "fallback": "learned", "record": str(tmp_path / "trace.jsonl")},
    )
    for seed in range(CASES):
        stock, ours = (Mixed(seed, features_of(seed), each) for each in (None, options))
        for step in range(120):
            (told, waiting), (expected, order) = ours.step(), stock.step()
            assert told == expected, f"case {seed}, step {step}"
            assert waiting == order or ("priority" in stock.features and sorted(waiting) == sorted(order))
            seen.update(
                name
                for name, part in zip(("drafts", "preemptions", "images"), told[1:4], strict=True)
                if part
            )
            seen["passed over"] += bool(stock.scheduler.deferred_waiting)
        assert not ours.scheduler._follower.has_failed
        ours.scheduler._follower.close()
    assert all(seen[name] for name in ("drafts", "preemptions", "images", "passed over"))


@pytest.mark.parametrize("options", [{}, {"long_by": "cache"}, {"tier_quota": 2}])
def test_after_a_failure_every_step_is_vllms_own(options):
    for seed in range(CASES // 3):
        features = features_of(seed) | ({"priority"} if "tier_quota" in options else set())
        stock, ours = (Mixed(seed, features, each) for each in (None, {"policy": "qba", **options}))
        ours.scheduler._follower._queue.begin_batch = None
        for step in range(120):
            assert ours.step() == stock.step(), f"case {seed}, step {step}"
        assert ours.scheduler._follower.has_failed


def test_after_a_failure_those_that_were_passed_over_go_back_to_their_order_of_arrival():
    scheduler = scheduler_for(Engine(**ENGINE | {"max_running": 1}), {"policy": "shortest-prompt"})
    scheduler.clock = lambda: 0
    scheduler._handle_blocked_waiting_request = lambda request: request.request_id != "4"
    requests_of(scheduler, [50, 40, 30, 20, 10])
    assert [*scheduler.schedule().num_scheduled_tokens] == ["3"]
    scheduler._follower.fail()
    assert [request.request_id for request in scheduler.waiting] == [*"0124"]


@pytest.mark.parametrize("options", [{}, {"tier_quota": 2}])
def test_after_a_failure_a_step_compares_no_more_requests_than_vllms_own(options, monkeypatch):
    engine = Engine(**ENGINE, scheduling_policy="priority", async_scheduling=False)
    less, compared, counts = Request.__lt__, [], []
    monkeypatch.setattr(Request, "__lt__", lambda *pair: compared.append(None) or less(*pair))
    for plug_in in (None, {"policy": "operator:truediv", **options}):
        requests_of(scheduler := scheduler_for(engine, plug_in), [5] * 2000)
        for step in range(11):
            if step == 1:
                compared.clear()
            names = [*(output := scheduler.schedule()).num_scheduled_tokens]
            scheduler.update_from_output(
                output, ModelRunnerOutput(req_ids=names, sampled_token_ids=[[9]] * 4)
            )
        counts.append(len(compared))
    assert scheduler._follower.has_failed
    assert counts[1] < 1.5 * counts[0]


@pytest.mark.parametrize("policy", ["qba:k=1", "hrrn", PICKER, "ppo-k-size", f"{__name__}:longest"])
def test_every_policy_keeps_track_of_them(policy):
    for seed in range(CASES // 6):
        ours = Mixed(seed, features_of(seed), {"policy": policy, "long_by": "size", "fallback": "learned"})
        for _ in range(120):
            ours.step()
        ours.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        follower = ours.scheduler._follower
        assert (follower.has_failed, follower._passages, follower._queue.peek()) == (False, {}, None)


@pytest.mark.parametrize("feature", ["lora", "look-up"])
def test_requests_that_are_passed_over_stay_in_the_policys_order(feature):
    random = np.random.default_rng(0)
    prompts = np.where(random.random(120) < 0.2, 6000, 100)
    workload = trace_of(*zip(random.exponential(0.14, 120).cumsum(), prompts, [10] * 120, strict=True))

    def change(scheduler):
        (with_one_lora_slot if feature == "lora" else with_slow_look_ups)(scheduler)
        add = scheduler.add_request

        def add_request(request):
            adapter = 1 + int(request.request_id) % 2
            request.lora_request = LoRARequest(f"adapter{adapter}", adapter, "folder")
            add(request)

        scheduler.add_request = add_request

    ours = RealServer(
        resolve(engine=ENGINE, workload=workload),
        {"policy": "shortest-prompt", "max_wait": None},
        change=change,
    )
    workload["trace"]["priority"] = prompts
    ranked = RealServer(
        resolve(engine=ENGINE | {"scheduling_policy": "priority"}, workload=workload), change=change
    )
    np.testing.assert_allclose(ours.run(), ranked.run())


def test_an_agent_is_not_asked_again_for_each_of_many_that_are_passed_over(monkeypatch):
    scheduler = scheduler_for(Engine(**ENGINE), {"policy": PICKER})
    scheduler._handle_blocked_waiting_request = lambda _: False
    requests_of(scheduler, range(1, 200))
    monkeypatch.setattr(
        scheduler._follower._chooser, "_pick", picks := MagicMock(wraps=scheduler._follower._chooser._pick)
    )
    for steps in (1, 2):
        assert not scheduler.schedule().num_scheduled_tokens
        assert (picks.call_count, len(scheduler.waiting)) == (17 * steps, 199)


def test_a_request_that_loads_its_kv_starts_once_and_is_then_served():
    scheduler = scheduler_for(Engine(**ENGINE, async_scheduling=False), {"policy": "qba"})
    with_slow_look_ups(scheduler)
    scheduler.connector.get_num_new_matched_tokens = lambda *_: (64, True)
    scheduler.connector.get_loaded_kv_cache_group_ids = lambda _: ()
    requests_of(scheduler, [100])
    assert not scheduler.schedule().num_scheduled_tokens
    scheduler.finished_recving_kv_req_ids.add("0")
    assert scheduler.schedule().num_scheduled_tokens == {"0": 36}
    follower = scheduler._follower
    assert (follower.has_failed, follower._started, follower._queue.state["quota"]) == (False, 1, 1)


def test_a_response_that_ends_at_a_stop_string_is_learned_as_whole():
    scheduler = scheduler_for(
        Engine(**ENGINE, async_scheduling=False), {"policy": "qba", "fallback": "learned"}
    )
    for name in map(str, range(30)):
        scheduler.add_request(
            request := Request(name, [5] * 9, SamplingParams(max_tokens=9999, stop="\n"), None)
        )
        predicted = scheduler._follower._passages[request].prediction.tokens
        for _ in range(4):
            scheduler.update_from_output(
                scheduler.schedule(), ModelRunnerOutput(req_ids=[name], sampled_token_ids=[[9]])
            )
        scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)  # as vLLM's front end does
    assert predicted == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("cap", [1, 5])
def test_a_flood_of_new_prompts_with_a_small_max_tokens_moves_no_prediction(cap, monkeypatch):
    monkeypatch.setattr("qba_gym.vllm.predictions._REMEMBERED", 50)
    scheduler = scheduler_for(Engine(**ENGINE, async_scheduling=False), {"policy": "qba"})

    def predicted(token, length=0, max_tokens=9999):
        request = Request("", [token] * 60, SamplingParams(max_tokens=max_tokens, stop_token_ids=[8]), None)
        scheduler.add_request(request)
        tokens = scheduler._follower._passages[request].prediction.tokens
        while length and not request.is_finished():
            sampled = [[8 if request.num_output_tokens + 1 == length else 9]]
            scheduler.update_from_output(
                scheduler.schedule(), ModelRunnerOutput(req_ids=[""], sampled_token_ids=sampled)
            )
        scheduler.finish_requests("", RequestStatus.FINISHED_ABORTED)
        return tokens

    for token, length in [(3, 10), (4, 40)] * 20:
        predicted(token, length)
    before = [predicted(3), predicted(4)]
    for token in range(100, 300):
        predicted(token, 20, cap)
    assert [predicted(3), predicted(4)] == before == pytest.approx([10, 40], rel=0.2)


def requests_of(scheduler, lengths, **keywords):
    for name, length in enumerate(lengths):
        scheduler.add_request(
            Request(str(name), [5] * length, SamplingParams(max_tokens=1), None, **keywords)
        )


@pytest.mark.parametrize("policy", ["shortest-prompt", f"{__name__}:longest", PICKER])
def test_the_waiting_are_listed_in_the_order_in_which_they_start(policy):
    scheduler = scheduler_for(Engine(**ENGINE | {"max_running": 64}), {"policy": policy})
    scheduler.clock = lambda: 0
    requests_of(scheduler, np.random.default_rng(0).permutation(30) + 1)
    listed, started = (
        [request.request_id for request in scheduler.waiting],
        [*scheduler.schedule().num_scheduled_tokens],
    )
    assert sorted(listed, key=int) == [*map(str, range(30))] != listed
    assert listed[0] == started[0]
    assert listed == started or policy == PICKER, "an agent also reads the batch as it fills"


def test_a_policy_is_asked_where_the_model_keeps_no_kv(monkeypatch):
    made = kv.KVCacheConfig
    monkeypatch.setattr(
        kv, "KVCacheConfig", lambda **_: made(num_blocks=1, kv_cache_tensors=[], kv_cache_groups=[])
    )
    engine = Engine(**ENGINE | {"max_running": 1}, async_scheduling=False, prefix_caching=False)
    scheduler, order = scheduler_for(engine, {"policy": f"{__name__}:longest", "fallback": "learned"}), []
    scheduler.num_sampled_tokens_per_step = 0
    for name in range(4):
        scheduler.add_request(Request(str(name), [5] * (100 + name), None, PoolingParams(task="embed")))
    for _ in range(4):
        order += [*(output := scheduler.schedule()).num_scheduled_tokens]
        result = ModelRunnerOutput(req_ids=order[-1:], sampled_token_ids=[[]], pooler_output=[torch.zeros(1)])
        scheduler.update_from_output(output, result)
    assert order == [*"3210"]


def test_a_later_turn_of_a_session_is_prefill():
    scheduler = scheduler_for(Engine(**ENGINE, async_scheduling=False), {"policy": PICKER})
    for _ in range(2):
        requests_of(scheduler, [500], resumable=True)
        output, status = scheduler.schedule(), scheduler._follower.status()
        assert (status.prefill_tokens, status.decode_tokens) == (500, 0)
        scheduler.update_from_output(output, ModelRunnerOutput(req_ids=["0"], sampled_token_ids=[[9]]))


def test_a_look_up_keeps_to_a_requests_limit_on_hits():
    scheduler = scheduler_for(engine := Engine(**ENGINE), {"policy": "hrrn"})
    requests_of(scheduler, [500], block_hasher=hasher_for(engine))
    scheduler.schedule()
    request = Request("later", [5] * 400 + [6] * 99, SamplingParams(), None, block_hasher=hasher_for(engine))
    for limit, hits in ((None, 400), (100, 96), (0, 0)):
        request.prefix_cache_hit_limit = limit
        assert scheduler._follower.cache.cached_tokens(request) == hits


@pytest.mark.parametrize(("policy", "warns"), [(PICKER, 1), ("least-work:fit_weight=2", 1), ("qba", 0)])
def test_several_kv_groups_bring_a_warning_for_policies_that_read_the_cache(
    policy, warns, logged, monkeypatch
):
    made, window = (
        kv.KVCacheConfig,
        kv.ManagerConfig(SlidingWindowManager, SlidingWindowManager.Params(sliding_window=64)),
    )

    def with_a_window(kv_cache_groups, **others):
        [full] = kv_cache_groups
        return made(
            kv_cache_groups=[full, kv.KVCacheGroup({"other": full.kv_cache_specs["layer"]}, window, 16)],
            **others,
        )

    monkeypatch.setattr(kv, "KVCacheConfig", with_a_window)
    scheduler_for(Engine(**ENGINE), {"policy": policy})
    assert logged("several KV cache groups") == warns


def test_lora_brings_a_warning_about_the_guard_and_diffusion_is_refused(logged, monkeypatch):
    monkeypatch.setattr(real_scheduler.base_config(), "lora_config", SimpleNamespace(max_loras=1))
    scheduler_for(Engine(**ENGINE), {"policy": "psf"})
    assert logged("raise --max-loras") == 1
    monkeypatch.setattr(real_scheduler.base_config(), "diffusion_config", MagicMock())
    with pytest.raises(ValueError, match="diffusion model"):
        scheduler_for(Engine(**ENGINE), {"policy": "psf"})


def test_more_priorities_than_tiers_are_all_served(logged):
    workload = trace_of(*((0.0001 * row, 20, 5) for row in range(60)))
    workload["trace"]["priority"] = [10**15, *range(59, 0, -1)]
    real = RealServer(
        resolve(engine=ENGINE | {"scheduling_policy": "priority"}, workload=workload), {"policy": "hrrn"}
    )
    assert not np.isnan(real.run()).any()
    assert (real.scheduler._follower.has_failed, logged("over 16 priorities")) == (False, 1)
