"""What a router knows, by fixed formulas that suit any server and any number of replicas."""

import numpy as np

from qba_gym._compile import Array, inlined
from qba_gym.routing.state import Prompt, Router, held_with, kv_share_with

LIMIT = 5.0
CONTEXT = ("prompt", "predicted_tokens", "mean_in_flight", "mean_prefill", "mean_kv", "prefill_over_decode")
# Those between the first and `overfill` are against the mean of all replicas.
FEATURES = ("present", "in_flight", "prefill", "uncached", "held", "waiting", "kv_share", "overfill", "late")
_FIRST_COLUMN, _FEATURE_COUNT = len(CONTEXT), len(FEATURES)
_OVERFILL = FEATURES.index("overfill")


@inlined
def observe(router: Router, prompt: Prompt, out: Array) -> None:
    """Write the values of CONTEXT, and then those of FEATURES for each replica."""
    state, terms, count = router.state, router.state.terms, len(router.loads)
    typical = np.exp(state.log_prompt)
    in_flight = prefill = held = 0.0
    for replica in range(count):
        load, own = router.loads[replica], out[_FIRST_COLUMN + replica * _FEATURE_COUNT :]
        ahead = load.prefill + prompt.tokens - load.cached
        own[0] = 1.0
        own[1] = np.log1p(load.in_flight) * 3
        own[2] = np.log(ahead / typical + 0.1) * 1.5
        own[3] = np.log((prompt.tokens - load.cached) / typical + 0.1) * 1.5
        own[4] = np.log(held_with(load, prompt) / typical + 0.1) * 2
        own[5] = np.log1p(load.waiting + load.sent_since) * 1.5
        own[6] = load.kv_share * 5
        own[7] = max(np.log(kv_share_with(state, load, prompt)) * 3 + 1, -1.0)
        own[8] = np.tanh(2 * np.log(ahead * terms.time_per_prompt_token / terms.ttft_limit + 1e-9)) + 1
        in_flight, prefill, held = in_flight + load.in_flight, prefill + load.prefill, held + load.held
    for feature in range(1, _OVERFILL):
        mean = 0.0
        for replica in range(count):
            mean += out[_FIRST_COLUMN + replica * _FEATURE_COUNT + feature] / count
        for replica in range(count):
            out[_FIRST_COLUMN + replica * _FEATURE_COUNT + feature] -= mean

    predicted = prompt.predicted_response
    decoding = state.response * terms.time_per_kv_token * (held / count + typical)
    out[0] = np.log(prompt.tokens / typical)
    out[1] = 0.0 if np.isnan(predicted) else np.log((predicted + 1) / (state.response + 1))
    out[2] = np.log1p(in_flight / count) - 2
    out[3] = np.log(prefill / count / typical + 0.3)
    out[4] = np.log(held / count / terms.kv_capacity + 0.05) + 1
    out[5] = np.log((typical * terms.time_per_prompt_token + 1e-6) / (decoding + 1e-6)) / 2
    for column in range(len(out)):
        out[column] = min(max(out[column], -LIMIT), LIMIT)
