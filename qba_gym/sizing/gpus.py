"""GPUs by their names or their figures, and the limits that vLLM chooses for each."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from qba_gym._checks import InputError, Positive, Real, Settings


class GPU(Settings):
    tflops: Positive  # dense, in BF16
    bandwidth: Positive  # of its memory, in GB/s
    memory: Positive  # that CUDA sees, in GiB
    link: Positive = 32  # to another GPU, one way, in GB/s; by default that of PCIe 4
    capability: Annotated[Real, Field(ge=7.5, le=20)] | None = None  # CUDA's compute capability

    @model_validator(mode="after")
    def _has_our_units(self) -> Self:
        if self.memory > 1024:
            raise InputError(f"memory is in GiB, so {self.memory:g} is too much; divide MiB by 1,024")
        if not 20 <= self.bandwidth <= 100_000:
            raise InputError(f"bandwidth is in GB/s, so it cannot be {self.bandwidth:g}; 1 TB/s is 1000")
        if not 1 <= self.tflops <= 100_000:
            raise InputError(f"tflops is in 10^12 operations a second, so it cannot be {self.tflops:g}")
        if not 1 <= self.link <= 100_000:
            raise InputError(f"link is in GB/s, so it cannot be {self.link:g}; PCIe 4 is 32")
        return self


# Our name, the name that nvidia-smi prints, and the figures in the order of `GPU`. The speeds are NVIDIA's.
# A card that plugs into PCIe is taken to have no NVLink bridge.
_CARDS = [
    ("a10", "NVIDIA A10", 125, 600, 22.0, 32, 8.6),
    ("a10g", "NVIDIA A10G", 70, 600, 22.0, 32, 8.6),
    ("a40", "NVIDIA A40", 149.7, 696, 44.3, 32, 8.6),
    ("a100", "NVIDIA A100-SXM4-80GB", 312, 2039, 79.25, 300, 8.0),
    ("a100-40gb", "NVIDIA A100-SXM4-40GB", 312, 1555, 39.4, 300, 8.0),
    ("a100-pcie", "NVIDIA A100 80GB PCIe", 312, 1935, 79.25, 32, 8.0),
    ("a100-pcie-40gb", "NVIDIA A100-PCIE-40GB", 312, 1555, 39.4, 32, 8.0),
    ("l4", "NVIDIA L4", 121, 300, 22.0, 32, 8.9),
    ("l40", "NVIDIA L40", 181.05, 864, 44.4, 32, 8.9),
    ("l40s", "NVIDIA L40S", 362.05, 864, 44.4, 32, 8.9),
    ("h100", "NVIDIA H100 80GB HBM3", 989, 3350, 79.19, 450, 9.0),
    ("h100-pcie", "NVIDIA H100 PCIe", 756, 2000, 79.19, 64, 9.0),
    ("h100-nvl", "NVIDIA H100 NVL", 835, 3900, 93.1, 64, 9.0),
    ("h200", "NVIDIA H200", 989, 4800, 139.8, 450, 9.0),
    ("h200-nvl", "NVIDIA H200 NVL", 835, 4800, 139.8, 64, 9.0),
    ("b200", "NVIDIA B200", 2250, 7700, 178.35, 900, 10.0),
    ("rtx3090", "NVIDIA GeForce RTX 3090", 71, 936, 23.5, 32, 8.6),
    ("rtx4090", "NVIDIA GeForce RTX 4090", 165.2, 1008, 23.5, 32, 8.9),
    ("rtx5090", "NVIDIA GeForce RTX 5090", 209.5, 1792, 31.3, 64, 12.0),
    ("rtxa6000", "NVIDIA RTX A6000", 154.8, 768, 47.4, 32, 8.6),
    ("rtx6000ada", "NVIDIA RTX 6000 Ada Generation", 364, 960, 47.4, 32, 8.9),
    ("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 467.8, 1597, 95.0, 64, 12.0),
    ("rtxpro6000-ws", "NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 503.8, 1792, 95.0, 64, 12.0),
]
GPUS = {name: GPU(**dict(zip(GPU.model_fields, figures, strict=True))) for name, _, *figures in _CARDS}
FULL_NAMES = {name: full for name, full, *_ in _CARDS}


def gpu_of(given: Any) -> tuple[str | None, GPU]:
    """Our name for it, unless it is given by its figures, and those figures."""
    if isinstance(given, list | tuple) and 3 <= len(given) <= len(GPU.model_fields):
        given = dict(zip(GPU.model_fields, given, strict=False))
    if isinstance(given, Mapping):
        gpu = GPU(**{str(key): value for key, value in given.items()})
        return None, gpu.model_copy(update={"capability": gpu.capability or _likely_capability(gpu)})
    for name, full in FULL_NAMES.items():
        if _plain(given) in (_plain(name), _plain(full)):
            return name, GPUS[name]
    # Cards with like names differ severalfold in speed, so none is suggested.
    raise InputError(
        f"unknown GPU {given!r:.80}; give its figures: its tflops, its bandwidth in GB/s and its memory in "
        f"GiB. The known cards are {', '.join(GPUS)}"
    )


def _plain(name: Any) -> str:
    return re.sub(r"[\s_-]|nvidia|geforce", "", str(name).lower())


def _likely_capability(gpu: GPU) -> float | None:
    if gpu.memory >= 70 and gpu.bandwidth < 400:
        return 12.1  # a GB10, which shares the CPU's large and slow memory
    for card in GPUS.values():
        computes_alike = math.isclose(gpu.tflops, card.tflops, rel_tol=0.05)
        if computes_alike and math.isclose(gpu.bandwidth, card.bandwidth, rel_tol=0.05):
            return card.capability
    return None


def default_limits(gpu: GPU) -> tuple[int, int]:
    """The token budget and the most running requests of `vllm serve`."""
    if gpu.memory >= 160:
        return 16_384, 1024
    is_a100_or_gb10 = gpu.capability in (8.0, 12.1)
    return (8192, 1024) if gpu.memory >= 70 and not is_a100_or_gb10 else (2048, 256)
