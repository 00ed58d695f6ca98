"""Stretches of batches in which nothing is decided, in a tight loop with the arithmetic of `run_batch`."""

from qba_gym._compile import inlined
from qba_gym.engine import server
from qba_gym.engine.paper_server.state import PaperServer
from qba_gym.engine.state import Sim, Stop
from qba_gym.engine.timing import batch_time, is_time_variable, pairs_in, time_for_tokens
from qba_gym.scheduling.state import count_waiting


@server.admission_possible.register(PaperServer)
def admission_possible(sim: Sim) -> bool:
    limits, state = sim.server.limits, sim.server.state
    decode = state.running * limits.decode_block
    has_memory = state.kv + decode < limits.kv_safe or (limits.preempts and state.interrupted > 0)
    return has_memory and state.running < limits.running_limit and decode < limits.token_budget


@server.coast.register(PaperServer)
def coast(sim: Sim, stop: Stop, until: float) -> bool:
    limits, state = sim.server.limits, sim.server.state
    first, decode = sim.replica.batches, state.running * limits.decode_block
    last, chunk = min(state.next_finish, stop.batches), 0
    if admission_possible(sim):
        if state.prefilled > 0 and sim.traffic.started < stop.started and not limits.preempts:
            chunk = limits.token_budget - decode
            last = min(last, first + (state.prefill_left - 1) // chunk)
            last = min(last, first + (int(limits.kv_safe) - state.kv) // limits.token_budget)
        elif count_waiting(sim.queue.state) + state.interrupted == 0:
            until = min(until, sim.traffic.next_arrival)
        else:
            return False
    if limits.preempts:
        last = min(last, first + (limits.kv_capacity - state.kv) // max(decode, 1))
    if last > first:
        _run_stretch(sim, last, until, chunk)
    return last > first


@inlined
def _run_stretch(sim: Sim, last: int, until: float, chunk: int) -> None:
    limits, state, config, replica = sim.server.limits, sim.server.state, sim.config, sim.replica
    running, first = state.running, replica.batches
    decode = running * limits.decode_block
    charged = min(decode, limits.token_budget)
    clock, kv, batch, overflows = replica.clock, state.kv, first, 0
    for_tokens, time_varies, time = time_for_tokens(config, charged + chunk), is_time_variable(config), 0.0
    while batch < last and clock < until:
        if time_varies or batch == first:
            pairs = pairs_in(chunk, state.prefilled + chunk * (batch - first))
            time = batch_time(sim, for_tokens, running, kv, pairs, batch)
        clock += time
        kv += decode + chunk
        overflows += kv >= limits.kv_capacity
        batch += 1

    replica.clock, state.kv, replica.batches = clock, kv, batch
    replica.batch_kv, replica.kv_peak = kv, max(replica.kv_peak, kv)
    replica.overflows += overflows
    replica.charged_tokens += (charged + chunk) * (batch - first)
    state.prefilled += chunk * (batch - first)
    state.prefill_left -= chunk * (batch - first)
    state.decoding, state.decode_charged, state.prefill_tokens = running, charged, chunk
