"""What the plug-in knows of a request on its way through the server."""

from dataclasses import dataclass

from qba_gym.vllm.predictions import Prediction


@dataclass(slots=True)
class Passage:
    handle: int
    prediction: Prediction
    priority: int
    queued: float  # on the queue's clock, where the others are on the machine's
    start: float | None = None
    first_token: float | None = None
    cached_tokens: int = 0
