"""A moment of an episode as gauges, in text or as an image."""

from typing import Any, NamedTuple

import numpy as np

from qba_gym.engine.fleet.view import FleetView
from qba_gym.engine.view import waiting_table
from qba_gym.envs.episodes import Episodes
from qba_gym.envs.server_episodes import ServerEpisodes
from qba_gym.scheduling.rules import PAPER_RULE_NAMES

RENDER_MODES = ("ansi", "rgb_array")

_FULL_QUEUE, _FULL_REPLICA, _MOST_GAUGES = 200, 32, 16
_TEXT_BAR = 30
_WIDTH, _MARGIN, _ROW, _BAR_LEFT, _BAR_WIDTH = 720, 16, 32, 140, 280


class _Gauge(NamedTuple):
    label: str
    share: float
    detail: str
    colour: str


def render(episodes: Episodes, row: int, mode: str) -> Any:
    episodes.require_loaded(row)
    if isinstance(episodes, ServerEpisodes):
        title, gauges = _describe_server(episodes, row)
    else:
        title, gauges = _describe_fleet(episodes.view(row))
    return (_as_text if mode == "ansi" else _as_image)(title, gauges)


def _describe_fleet(view: FleetView) -> tuple[str, list[_Gauge]]:
    """A gauge of the requests in flight for each replica, or in a large fleet for each group of them."""
    replicas, gauges = view.replicas, []
    groups = np.array_split(np.arange(len(replicas)), min(len(replicas), _MOST_GAUGES))
    fullest = max(replicas.in_flight.max(), _FULL_REPLICA)
    for group in groups:
        label = f"replica {group[0]}" if len(group) == 1 else f"{group[0]} to {group[-1]}"
        in_flight, waiting = replicas["in_flight"][group].mean(), replicas["waiting"][group].mean()
        kv = replicas["kv_share"][group].mean()
        detail = f"{in_flight:,.0f} in flight, {waiting:,.0f} waiting, KV {kv:.0%}"
        gauges.append(_Gauge(label, in_flight / fullest, detail, "#0072B2"))
    routed = "all have left"
    if (request := view.request) is not None:
        routed = f"request {request['id']:,}, of {request['prompt_tokens']:,} tokens"
    return f"t = {view.time:.3f} s   {routed}", gauges


def _describe_server(episodes: ServerEpisodes, row: int) -> tuple[str, list[_Gauge]]:
    simulator = episodes.simulator
    status, waiting, setting = simulator.status(row), waiting_table(simulator, row), simulator.setting(row)
    if episodes.kind.has_candidates:
        policy = f"{0 if simulator.is_over(row) else episodes.action_masks()[row].sum()} candidates"
    else:
        policy = f"{PAPER_RULE_NAMES[setting.rule]}  k = {setting.k}  gamma = {setting.gamma:g}"
    title = f"t = {simulator.clock(row):.3f} s   batch {simulator.totals(row).batches:,}   {policy}"

    gauges = []
    for is_long, label, colour in ((False, "short queue", "#0072B2"), (True, "long queue", "#D55E00")):
        waits = waiting.wait[waiting.predicted_long == is_long]
        oldest = f", oldest {waits[0]:.2f} s" if len(waits) else ""
        gauges.append(_Gauge(label, len(waits) / _FULL_QUEUE, f"{len(waits):,} waiting{oldest}", colour))
    running, limit, budget = status.running, status.running_limit, status.token_budget
    decode, prefill, kv = status.decode_tokens, status.prefill_tokens, status.kv_used
    batch = f"{decode:,} decode + {prefill:,} prefill of {budget:,}"
    return title, [
        *gauges,
        _Gauge("running", running / limit, f"{running:,} of {limit:,}", "#009E73"),
        _Gauge("batch", (decode + prefill) / budget, batch, "#E69F00"),
        _Gauge("KV cache", kv / status.kv_capacity, f"{kv:,} of {status.kv_capacity:,} tokens", "#CC79A7"),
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
            right = _BAR_LEFT + min(gauge.share, 1) * _BAR_WIDTH
            draw.rectangle((_BAR_LEFT, top, right, top + 20), gauge.colour)
        draw.text((_BAR_LEFT + _BAR_WIDTH + _MARGIN, top), gauge.detail, "black", font)
    return np.array(image)
