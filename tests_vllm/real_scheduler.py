"""vLLM's own scheduler on a virtual clock, around a model that only takes time."""

import os

# Without these, importing vLLM reports usage and probes an outside address.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import copy
import functools
import math
from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch
import vllm
from oracle import step_time
from vllm import config
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

END = 2 * 10**9


class NoWeights(torch.nn.Module):
    """Never built. vLLM only checks that a model has these methods."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


@functools.cache
def base_config():
    vllm.ModelRegistry.register_model("NoWeightsForCausalLM", NoWeights)
    init_none_hash(sha256)
    folder = str(Path(__file__).with_name("model"))
    model = config.ModelConfig(model=folder, skip_tokenizer_init=True, dtype="float16")
    return config.VllmConfig(
        model_config=model,
        cache_config=config.CacheConfig(block_size=16),
        device_config=config.DeviceConfig("cpu"),
        scheduler_config=config.SchedulerConfig(
            max_model_len=model.max_model_len,
            is_encoder_decoder=False,
            enable_chunked_prefill=True,
            async_scheduling=False,
        ),
    )


def scheduler_for(engine, plug_in=None, **scheduling_settings):
    """The settings are changed afterwards, because vLLM's checks would undo some of them on a CPU.

    `plug_in` is the section of `--additional-config` for our scheduler. Without it, this is vLLM's own.
    """
    whole = copy.copy(base_config())
    whole.additional_config = {"qba_gym": plug_in}
    whole.scheduler_config = scheduling = copy.copy(whole.scheduler_config)
    whole.cache_config = cache = copy.copy(whole.cache_config)
    scheduling.max_num_batched_tokens = scheduling.max_num_scheduled_tokens = engine.token_budget
    scheduling.max_num_seqs, scheduling.async_scheduling = engine.max_running, engine.async_scheduling
    scheduling.long_prefill_token_threshold, scheduling.watermark = (
        engine.long_prefill_tokens,
        engine.watermark,
    )
    scheduling.policy = engine.scheduling_policy
    vars(scheduling).update(scheduling_settings)
    if plug_in is not None:
        scheduling.scheduler_cls = "qba_gym.vllm.Scheduler"
    cache.block_size, cache.enable_prefix_caching = engine.block_size, engine.prefix_caching
    cache.num_gpu_blocks = engine.kv_capacity // engine.block_size

    shape = {"block_size": engine.block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float16}
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    group = kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, manager, engine.block_size)
    return scheduling.get_scheduler_cls()(
        vllm_config=whole,
        kv_cache_config=kv.KVCacheConfig(
            num_blocks=cache.num_gpu_blocks, kv_cache_tensors=[], kv_cache_groups=[group]
        ),
        structured_output_manager=StructuredOutputManager(whole),
        block_size=engine.block_size,
    )


def hasher_for(engine):
    return get_request_block_hasher(engine.block_size, sha256) if engine.prefix_caching else None


class RealServer:
    """The loop of vLLM's `EngineCore`, in which async scheduling keeps two batches in flight."""

    def __init__(self, scenario, plug_in=None, hints=None, *, has_limits=True, change=None):
        """`hints` has the `vllm_xargs` of each request. Without limits, a response ends with END.

        `change` is called with the scheduler before any request comes.
        """
        self.has_limits, self.generated = has_limits, Counter()
        self.engine, self.workload, self.hints = scenario.engine, scenario.workload, hints
        self.scheduler = scheduler_for(self.engine, plug_in)
        self.scheduler.clock = lambda: self.clock
        self.rows = list(self.workload.trace.itertuples())
        self.future, self.deadlines, self.flight = deque(self.rows), deque(), deque()
        self.clock = self.busy_until = 0.0
        self.times = np.full((len(self.rows), 3), np.nan)
        self.preemptions = 0
        if change:
            change(self.scheduler)
        self.deliver()

    @property
    def is_over(self):
        return not (self.future or self.scheduler.has_unfinished_requests())

    @property
    def next_arrival(self):
        return self.future[0].arrival + self.engine.request_overhead

    def snapshot(self):
        """Running requests with their computed tokens, the preempted, and each free block's prefix."""
        scheduler = self.scheduler
        free = scheduler.kv_cache_manager.block_pool.free_block_queue.get_all_free_blocks()
        return (
            [(int(request.request_id), request.num_computed_tokens) for request in scheduler.running],
            [int(request.request_id) for request in scheduler.waiting if request.num_preemptions],
            [block.block_hash and block.block_hash_num_tokens for block in free],
        )

    def run(self):
        """Each request's start, first token and finish. A client sees nothing that comes after it gave up."""
        while not self.is_over:
            self.step()
        gave_up = self.workload.trace[["arrival"]].to_numpy() + (self.workload.timeout or np.inf)
        self.times[:, 1:][self.times[:, 1:] > gave_up] = np.nan
        return self.times

    def step(self):
        self.schedule()
        if len(self.flight) > self.engine.async_scheduling:
            self.complete()
        self.deliver()

    def deliver(self):
        while True:
            if self.future and not self.scheduler.has_unfinished_requests():
                while self.flight and self.next_arrival > self.clock:
                    self.complete()
                self.clock = max(self.clock, self.next_arrival)
            if self.future and self.next_arrival <= self.clock:
                self.send(self.future.popleft())
            elif self.deadlines and self.deadlines[0][0] <= self.clock:
                self.scheduler.finish_requests(self.deadlines.popleft()[1], RequestStatus.FINISHED_ABORTED)
            else:
                return

    def send(self, row):
        tokens, hasher = [row.Index] * row.prompt_tokens, hasher_for(self.engine)
        if hasattr(row, "hash_ids"):
            runs = (divmod(position, self.workload.hash_tokens) for position in range(row.prompt_tokens))
            tokens = [1000 * row.hash_ids[run] + offset for run, offset in runs]
        tokens = getattr(row, "token_ids", tokens)
        filled_in = self.scheduler.max_model_len - row.prompt_tokens
        sampling = SamplingParams(max_tokens=row.response_tokens if self.has_limits else filled_in)
        sampling.update_from_generation_config({}, END)
        sampling.extra_args = self.hints[row.Index] if self.hints else None
        request = Request(
            str(row.Index), tokens, sampling, None, arrival_time=row.arrival, block_hasher=hasher
        )
        request.priority = getattr(row, "priority", 0)
        self.scheduler.add_request(request)
        self.deadlines.append((row.arrival + (self.workload.timeout or math.inf), str(row.Index)))

    def schedule(self):
        engine, output = self.engine, self.scheduler.schedule()
        self.preemptions += len(output.preempted_req_ids or ())
        self.busy_until = max(self.clock, self.busy_until)
        sampled, context, pairs = [], 0, 0
        for name, chunk in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            before = request.num_computed_tokens - chunk
            decodes = chunk == 1 and before >= request.num_prompt_tokens
            context, pairs = context + before + decodes, pairs + chunk * (before + chunk / 2) * (not decodes)
            sampled.append([] if request.is_prefill_chunk else [self.next_token(int(name))])
            self.times[int(name), 0] = np.fmin(self.times[int(name), 0], self.busy_until)
        if tokens := output.total_num_scheduled_tokens:
            self.busy_until += step_time(engine, tokens, context, pairs)
        names = list(output.num_scheduled_tokens)
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        self.flight.append((self.busy_until, output, result))

    def next_token(self, index):
        self.generated[index] += 1
        ends = not self.has_limits and self.generated[index] >= self.rows[index].response_tokens
        return END if ends else 10**9 + index  # in no prompt

    def complete(self):
        end, output, result = self.flight.popleft()
        self.clock = max(self.clock, end)
        for batch in self.scheduler.update_from_output(output, result).values():
            for reply in batch.outputs:
                times = self.times[int(reply.request_id)]
                times[1] = np.fmin(times[1], self.clock)
                times[2] = np.nan if reply.finish_reason is None else self.clock
