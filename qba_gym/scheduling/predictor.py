"""Response lengths, learned from the requests that have ended.

The log of a length is a sum of weights, one for each feature of the prompt. A Kalman filter with a diagonal
covariance updates them, so there is no step size. A table of fixed size holds them by the feature's hash.
"""

import math
from typing import Any

import numpy as np

from qba_gym._compile import Array, Record, inlined, rarely_called, scrambled
from qba_gym.scheduling.state import RANKED_AMONG, SPREADS, WEIGHTS, Queue

# A prompt's *cues* are 64 bits, in four fields that are 0 where nothing is known: hashes of its first turn
# and of its first few tokens, and the sizes of its last turn and of the one before.
_OPENING, _START, _QUESTION, _ANSWER = 0xFFFFFFFF << 32, 0xFFFF << 16, 0xFF << 8, 0xFF
NO_CUES = np.uint64(0)
# A feature is some of the cues together with the prompt's length, in so many buckets to an octave.
_FEATURES = np.array(
    [
        *((0, 0, 1.0), (0, 2, 0.1), (0, 16, 0.05)),
        *((_START, 0, 0.3), (_START, 3, 0.1), (_OPENING, 0, 0.3), (_OPENING, 3, 0.1)),
        *((_OPENING | _QUESTION, 0, 0.1), (_ANSWER, 0, 0.1)),
    ],
    [("cues", "u8"), ("buckets", "f8"), ("variance", "f8")],
)
_FIRST_GUESS, _NOISE, _LONGEST = 5.0, 0.3, math.log(1e6)  # of a log length; the noise is a variance
USUAL_ERROR = 0.37
_DRIFT = 3e-4  # of its first variance, which a weight regains at each update so that it can follow a change
_FAR_BELOW = 2  # typical errors under its prediction, which about nine responses in ten exceed
_MOST_USES = 16  # a weight gives up its place after as many other features have asked for it


@inlined
def cues_of(opening: np.uint64, start: np.uint64, question: int, answer: int) -> np.uint64:
    """From two hashes, and the tokens of the last two turns, or 0 for those that are not known."""
    sizes = np.uint64(int(2 * math.log2(question + 1)) << 8 | int(2 * math.log2(answer + 1)))
    return scrambled(opening) & np.uint64(_OPENING) | scrambled(start) & np.uint64(_START) | sizes


@rarely_called
def predict(queue: Queue, prompt: int, cues: np.uint64) -> float:
    """The median length."""
    mean = _belief(queue.extras[0].weights, math.log2(prompt), cues)[0]
    return math.exp(0.0 if mean < 0 else _LONGEST if mean > _LONGEST else mean)


@rarely_called
def learn(queue: Queue, prompt: int, cues: np.uint64, tokens: int, is_whole: bool) -> None:
    """A response that was cut short shows only that its length was at least `tokens`."""
    octave = math.log2(prompt)
    mean, variance = _belief(queue.extras[0].weights, octave, cues)
    error, information = math.log(tokens) - mean, 1.0
    if is_whole:
        _note_error(_spread_at(queue, prompt), error)
        if not 0 < queue.extras[0].shortest_response < tokens:
            queue.extras[0].shortest_response = tokens
    elif _says_nothing(queue, prompt, tokens, error):
        return
    else:  # the mean of the belief's tail stands in for the length
        z = error / math.sqrt(variance)
        hazard = z if z > 20 else math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(z / math.sqrt(2))
        error, information = hazard * math.sqrt(variance), hazard * (hazard - z)
    for index in range(len(_FEATURES)):
        key, first_variance = _key(index, octave, cues), _FEATURES[index].variance
        weight = queue.extras[0].weights[key % np.uint64(WEIGHTS)]
        if key == 0:
            continue
        if weight.key != key:
            weight.uses -= 1
            if weight.uses > 0:
                continue
            weight.key, weight.mean, weight.variance, weight.uses = key, 0, first_variance, 0
        gain = weight.variance / variance
        weight.mean += gain * error
        weight.variance += _DRIFT * first_variance - information * gain * weight.variance
        weight.uses += weight.uses < _MOST_USES


@inlined
def _says_nothing(queue: Queue, prompt: int, bound: int, error: float) -> bool:
    """Whether the response was sure to get this far.

    The belief has a tail below any bound, so learning from many such would raise predictions without end.
    """
    is_always_reached = bound == 1 or bound <= queue.extras[0].shortest_response
    return is_always_reached or error < -_FAR_BELOW * typical_error(queue, prompt)


@inlined
def typical_error(queue: Queue, prompt: int) -> float:
    """In the log of a prediction for a prompt of about this length."""
    spread = _spread_at(queue, prompt)
    return spread.deviation if spread.count else USUAL_ERROR


@inlined
def _spread_at(queue: Queue, prompt: int) -> Record:
    return queue.extras[0].spreads[int(8 * math.log2(prompt)) % SPREADS]


@inlined
def _note_error(spread: Record, error: float) -> None:
    """It follows the median error, which a few responses of another kind do not move far."""
    deviation = spread.deviation if spread.count else USUAL_ERROR
    spread.count += spread.count < 30
    spread.deviation = deviation * math.exp(
        (1.0 if abs(error) > deviation else -1.0) / (1 + spread.count / 3)
    )


@rarely_called
def _belief(weights: Array, octave: float, cues: np.uint64) -> tuple[float, float]:
    """The mean and variance of the log length."""
    mean, variance = _FIRST_GUESS, _NOISE
    for index in range(len(_FEATURES)):
        key = _key(index, octave, cues)
        if key != 0:
            weight = weights[key % np.uint64(WEIGHTS)]
            mean += weight.mean * (weight.key == key)
            variance += weight.variance if weight.key == key else _FEATURES[index].variance
    return mean, variance


@inlined
def _key(index: int, octave: float, cues: np.uint64) -> np.uint32:
    """0 if the prompt lacks this feature."""
    feature = _FEATURES[index]
    own, bucket = cues & feature.cues, np.uint64(16 * int(octave * feature.buckets) + index + 1)
    if feature.cues != 0 and own == 0:
        return np.uint32(0)
    return np.uint32(scrambled(scrambled(bucket) ^ own))


_KV_TOKENS_PER_TOKEN = 200  # that take as much of a batch's time as computing one token does
UNKNOWN_RESPONSE = 128.0


def size_of(prompt: Any, response: Any) -> Any:
    """The server's work for a request: computing its tokens, and attending to them while it decodes."""
    return _KV_TOKENS_PER_TOKEN * (prompt + response) + response * (prompt + response / 2)


_compiled_size = inlined(size_of)


@rarely_called
def classify(queue: Queue, prompt: int, predicted_tokens: float) -> bool:
    """Whether an arrival is long. Call it once for each, since that ranks it among the later ones too."""
    state, ring, value = queue.state, queue.extras[0].recent_sizes, predicted_tokens
    if state.terms.is_long_by_size:
        value = _compiled_size(prompt, UNKNOWN_RESPONSE if np.isnan(value) else value)
    elif np.isnan(value):
        return False
    own = ring[state.ranked % RANKED_AMONG] = np.float32(value)
    state.ranked += 1
    count, below = state.ranked if state.ranked < RANKED_AMONG else RANKED_AMONG, np.int32(0)
    for position in range(count):
        below = np.int32(below + (ring[position] < own))
    return bool(below >= (1 - state.terms.long_share) * count)
