"""Predictions against the truth."""

import numpy as np
from scipy.stats import kendalltau

from qba_gym.scenario import Predictor
from qba_gym.scenario.sections import labelling_of
from qba_gym.scheduling.labels import size_of


def quality_of(requests: np.ndarray, predictor: Predictor) -> dict[str, float]:
    """For the engine's records. A figure that is undefined is left out."""
    predicted, response = requests["predicted_tokens"], requests["response"].astype(float)
    quality = {}
    if len(requests) > 1 and not np.isnan(predicted).any():
        errors = np.log(np.maximum(predicted, 1) / response)
        quality = {"log_error": errors.std(), "log_bias": errors.mean()}
        if np.ptp(predicted) and np.ptp(response):
            quality["kendall_tau"] = kendalltau(predicted, response).statistic

    is_long, looks_long = requests["true_class"].astype(bool), requests["predicted_class"].astype(bool)
    if predictor.long_by == "size" and len(requests):
        sizes = size_of(requests["prompt"], response)
        is_long = sizes > np.quantile(sizes, 1 - labelling_of(predictor).long_share)
    for name, are_wrong in (("short_to_long", looks_long[~is_long]), ("long_to_short", ~looks_long[is_long])):
        if len(are_wrong):
            quality[name] = are_wrong.mean()
    return {name: float(value) for name, value in quality.items()}
