"""The number formats in which a checkpoint keeps its weights, and which of its matrices has which."""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from qba_gym._checks import InputError, whole_number
from qba_gym.sizing.checkpoints import Config


class Format(NamedTuple):
    name: str
    bytes: float  # of a weight, with its share of the scales
    speedup: int = 1  # of its arithmetic over that of 16 bits, on a GPU that has it
    capabilities: tuple[float, float] = (0, math.inf)  # of those GPUs: from the first, and below the second

    def speedup_on(self, capability: float | None) -> int:
        """On another GPU, vLLM widens the weights as it reads them, and computes in 16 bits."""
        low, high = self.capabilities
        return self.speedup if low <= (capability or 0) < high else 1


PLAIN = Format("16-bit", 2)
FP8 = Format("FP8", 1, 2, (8.9, math.inf))
INT8 = Format("INT8", 1, 2, (7.5, 10))
NVFP4 = Format("NVFP4", 0.5625, 4, (10, math.inf))
MXFP4 = Format("MXFP4", 0.53125, 2, (10, 11))  # it is multiplied by 8-bit activations
_MODELOPT = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4._replace(speedup=1),
}
_IGNORING = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
# Where a checkpoint keeps the language model's layers.
_ROOTS = ("model", "language_model.model", "model.language_model")

Matcher = Callable[[str], bool]


class Quantisation(NamedTuple):
    rules: list[tuple[Matcher, Format]]  # of which the first that matches holds
    has_fp8_cache: bool = False
    block: int | None = None  # the side of the squares of weights that share a scale

    def format_of(self, module: str) -> Format:
        """Of a matrix such as "layers.0.mlp.down_proj"."""
        return next((each for matches, each in self.rules if matches(module)), PLAIN)


def quantisation_of(config: Config) -> Quantisation:
    if not config.values:
        return Quantisation([])
    config = Config({**config.values, **config.table("quantization").values}, config.where)
    ignored = [name for key in _IGNORING for name in config.entries(key)]
    ignored += [f"re:{key[2:]}" for key in config.table("dynamic").values if str(key).startswith("-:")]
    rules = [
        (_matcher(targets, config.where), each) for targets, each in [(ignored, PLAIN), *_targets(config)]
    ]
    sides = [
        whole_number(f"a block in {config.where}", side, 1, 10**9)
        for side in config.entries("weight_block_size")
    ]
    return Quantisation(rules, _has_fp8_cache(config), max(sides, default=None))


def _targets(config: Config) -> list[tuple[list[Any], Format]]:
    method = str(config.get("quant_method") or "").lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and config.get("quant_algo")):
        algorithm = str(config.get("quant_algo")).upper()
        if algorithm not in _MODELOPT:
            config.refuse(f"a model quantised by ModelOpt as {algorithm!r:.80}")
        return [(["*"], _MODELOPT[algorithm])]
    if method in ("fp8", "fbgemm-fp8"):
        return [(["*"], FP8)]
    if method == "mxfp4":
        return [(["experts"], MXFP4)]
    if method in ("awq", "gptq"):
        bits, group = (
            config.size("bits", "w_bit"),
            config.size("q_group_size", "group_size", default=128, low=-1),
        )
        return [(["*"], _integers(config, bits, group))]
    if method != "compressed-tensors":
        config.refuse(f"a model quantised by {method!r:.80}" if method else "a model with no quant_method")
    if config.table("sparsity_config").get("format") not in (None, "dense"):
        config.refuse("a model with sparse weights")
    groups = [config.table("config_groups").table(name) for name in config.table("config_groups").values]
    if not groups and not config.get("kv_cache_scheme"):
        config.refuse("a model quantised by compressed-tensors with no config_groups")
    groups.sort(key=lambda group: "Linear" in group.entries("targets"))  # a name goes before a class
    return [
        (["*" if each == "Linear" else each for each in group.entries("targets") or ["*"]], _format_in(group))
        for group in groups
    ]


def _format_in(group: Config) -> Format:
    """Of one of compressed-tensors' groups."""
    weights, inputs = group.table("weights"), group.table("input_activations")
    bits, size = weights.size("num_bits"), weights.size("group_size", default=-1, low=-1)
    if weights.get("type") != "float":
        found = INT8 if bits == 8 else _integers(group, bits, size)
    elif bits in (4, 8):
        found = FP8 if bits == 8 else NVFP4 if size == 16 else MXFP4
    else:
        group.refuse(f"a model quantised to {bits}-bit floats")
    return found if inputs.size("num_bits", default=16) <= 8 else found._replace(speedup=1)


def _integers(config: Config, bits: int, group: int) -> Format:
    """Weights alone are quantised, and each group of them has a 16-bit scale."""
    if bits not in (4, 8):
        config.refuse(f"a model quantised to {bits}-bit integers")
    return Format(f"INT{bits}", bits / 8 + (2 / group if group > 0 else 0))


def _has_fp8_cache(config: Config) -> bool:
    scheme = config.get("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(scheme, dict):
        scheme = f"{'FP' if scheme.get('type') == 'float' else 'INT'}{scheme.get('num_bits')}"
    name = str(scheme).upper()
    if name not in ("NONE", "FP8"):
        config.refuse(f"a model with a KV cache in {name:.80}")
    return name == "FP8"


def _matcher(patterns: Iterable[Any], where: str) -> Matcher:
    """Each is a regular expression after "re:", a wildcard, or some consecutive parts of a module's name."""
    names, expressions = set(), []
    for pattern in map(str, patterns):
        if pattern.startswith("re:"):
            expressions.append(pattern[3:])
        elif "*" in pattern:
            expressions += [fnmatch.translate(pattern), fnmatch.translate(f"{pattern}.*")]
        else:
            names.add(pattern.strip("."))
    try:
        compiled = [re.compile(each) for each in expressions]
    except re.error as error:
        raise InputError(f"cannot read the pattern {error.pattern!r:.80} in {where}: {error.msg}") from None

    def matches(module: str) -> bool:
        return any(
            not names.isdisjoint(_spans(name)) or any(each.match(name) for each in compiled)
            for name in (f"{root}.{module}" for root in _ROOTS)
        )

    return matches


def _spans(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop))
