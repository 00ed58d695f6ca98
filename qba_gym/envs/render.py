"""A moment of an episode as gauges, in text or as an image."""

from typing import Any, NamedTuple

import numpy as np

from qba_gym._checks import unknown
from qba_gym._errors import InputError
from qba_gym.engine.state import LONG, SHORT
from qba_gym.envs.controls import RULES
from qba_gym.envs.episodes import Episodes

RENDER_MODES = ("ansi", "rgb_array")

_FULL_QUEUE = 200
_TEXT_BAR = 30
_WIDTH, _MARGIN, _ROW, _BAR_LEFT, _BAR_WIDTH = 720, 16, 32, 140, 280


class _Gauge(NamedTuple):
    label: str
    share: float
    detail: str
    colour: str


def check_render_mode(mode: str | None) -> str | None:
    if mode is not None and mode not in RENDER_MODES:
        raise InputError(unknown("render_mode", mode, RENDER_MODES))
    return mode


def render(episodes: Episodes, slot: int, mode: str | None) -> Any:
    if mode is None:
        return None
    episodes.require_loaded(slot)
    return (_as_text if mode == "ansi" else _as_image)(*_describe(episodes, slot))


def _describe(episodes: Episodes, slot: int) -> tuple[str, list[_Gauge]]:
    sim = episodes.simulator[slot]
    state = sim.state
    if episodes.controls:
        policy = f"{RULES[state['rule']]}  k = {state['k']}  gamma = {state['gamma']:g}"
    else:
        policy = f"{(episodes.candidates[slot] >= 0).sum()} candidates"
    title = f"t = {state['clock']:.3f} s   batch {state['batches']:,}   {policy}"

    gauges = []
    for queue, label, colour in ((SHORT, "short queue", "#0072B2"), (LONG, "long queue", "#D55E00")):
        count = state["waiting"][queue]
        oldest = (
            f", oldest {state['clock'] - sim.requests['arrival'][state['head'][queue]]:.2f} s"
            if count
            else ""
        )
        gauges.append(_Gauge(label, count / _FULL_QUEUE, f"{count:,} waiting{oldest}", colour))
    running, limit, budget = state["running"], state["running_limit"], state["token_budget"]
    decode, prefill, kv = state["decode_charged"], state["prefill_tokens"], state["kv"]
    return title, [
        *gauges,
        _Gauge("running", running / limit, f"{running:,} of {limit:,}", "#009E73"),
        _Gauge(
            "batch",
            (decode + prefill) / budget,
            f"{decode:,} decode + {prefill:,} prefill of {budget:,}",
            "#E69F00",
        ),
        _Gauge(
            "KV cache", kv / state["kv_capacity"], f"{kv:,} of {state['kv_capacity']:,} tokens", "#CC79A7"
        ),
    ]


def _as_text(title: str, gauges: list[_Gauge]) -> str:
    bars = (("#" * int(np.ceil(min(gauge.share, 1) * _TEXT_BAR))).ljust(_TEXT_BAR, ".") for gauge in gauges)
    rows = (f"{gauge.label:<12}[{bar}] {gauge.detail}" for gauge, bar in zip(gauges, bars, strict=True))
    return "\n".join([title, *rows]) + "\n"


def _as_image(title: str, gauges: list[_Gauge]) -> np.ndarray:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_WIDTH, 2 * _MARGIN + _ROW * (len(gauges) + 1)), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    draw.text((_MARGIN, _MARGIN), title, "black", font)
    for row, gauge in enumerate(gauges, 1):
        top = _MARGIN + row * _ROW
        draw.text((_MARGIN, top), gauge.label, "black", font)
        draw.rectangle((_BAR_LEFT, top, _BAR_LEFT + _BAR_WIDTH, top + 20), "#E8E8E8")
        if gauge.share > 0:
            draw.rectangle(
                (_BAR_LEFT, top, _BAR_LEFT + min(gauge.share, 1) * _BAR_WIDTH, top + 20), gauge.colour
            )
        draw.text((_BAR_LEFT + _BAR_WIDTH + _MARGIN, top), gauge.detail, "black", font)
    return np.array(image)
