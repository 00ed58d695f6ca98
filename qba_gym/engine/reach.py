"""Saying when an episode has left what its engine's calibration covered."""

import warnings

import numpy as np

from qba_gym.scenario import Engine

_WELL_OUTSIDE = 2.0  # times the covered range's end
_RARE = 0.05  # of the prompts, which may lie outside unremarked


class OutsideFitWarning(UserWarning):
    pass


def warn_if_outside(engine: Engine, replica: np.void, requests: np.ndarray) -> None:
    """The messages hold no figure of the episode, so that Python shows each only once."""
    fit = engine.fit
    if fit is None or not (fit.batch_size and fit.prompt_tokens and fit.kv_tokens and replica["batches"]):
        return
    served = requests[~np.isnan(requests["finish"])]
    batch_size = max(served["response"].sum(dtype=np.int64) / replica["batches"], 1)
    prompts, (fewest, most), (shortest, longest) = requests["prompt"], fit.batch_size, fit.prompt_tokens
    smallest = min((*fit.smaller_budgets, fit.token_budget))
    budgets = " to ".join(f"{budget:,}" for budget in sorted({smallest, fit.token_budget}))
    outside = {
        f"batches of {fewest:g} to {most:g} requests": not (
            fewest / _WELL_OUTSIDE <= batch_size <= most * _WELL_OUTSIDE
        ),
        f"prompts of {shortest:,} to {longest:,} tokens": (
            (prompts > longest * _WELL_OUTSIDE).mean() > _RARE or prompts.mean() < shortest / _WELL_OUTSIDE
        ),
        f"up to {fit.kv_tokens:,.0f} tokens of KV in use": replica["kv_peak"] > fit.kv_tokens * _WELL_OUTSIDE,
        f"a token_budget of {budgets}": not (
            smallest / _WELL_OUTSIDE <= engine.token_budget <= fit.token_budget * _WELL_OUTSIDE
        ),
    }
    messages = [
        f"this run is well outside the engine's calibration, which covered {covered}"
        for covered, is_outside in outside.items()
        if is_outside
    ]
    doubt = f" that could not determine {', '.join(fit.undetermined)}" if fit.undetermined else ""
    remedy = f"its times are extrapolated from a fit{doubt}; calibrate on a log that is more like this run"
    for message in [*messages, remedy] if messages else ():
        warnings.warn(message, OutsideFitWarning, stacklevel=1)
