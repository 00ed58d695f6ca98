"""Fixed schedulers: the paper's four, stronger ones that rank the whole queue, and your own."""

from qba_gym.baselines.priority import Priority
from qba_gym.baselines.rules import (
    AA,
    FCFS,
    HRRN,
    PSF,
    QBA,
    Deadline,
    LeastWork,
    OracleSJF,
    Pinning,
    SessionCap,
    ShortestPredicted,
    ShortestPrompt,
)

__all__ = [
    "AA",
    "FCFS",
    "HRRN",
    "PSF",
    "QBA",
    "Deadline",
    "LeastWork",
    "OracleSJF",
    "Pinning",
    "Priority",
    "SessionCap",
    "ShortestPredicted",
    "ShortestPrompt",
]
