"""A model on its GPUs: what each of them holds, and the least time that its work could take."""

from typing import Any, NamedTuple

from qba_gym._checks import InputError, unknown, whole_number
from qba_gym.scenario.engine import Hardware
from qba_gym.sizing.formats import FP8, INT8, PLAIN
from qba_gym.sizing.gpus import GPU, gpu_of
from qba_gym.sizing.models import Matrix, Model, model_of

_KV_BYTES = {"auto": 2, "fp8": 1}  # of a key or a value


class Machine(NamedTuple):
    """A model that is split over `gpus` by tensor parallelism. Bytes are those on each GPU."""

    gpu: GPU
    model: Model
    hardware: Hardware

    @property
    def gpus(self) -> int:
        return self.hardware.gpus

    @property
    def expert_share(self) -> float | None:
        return self.model.expert_share

    @property
    def weight_bytes(self) -> float:
        idle = PLAIN.bytes * self.model.idle_weights / self.gpus
        return idle + sum(map(self._bytes_of, self.model.matrices))

    @property
    def layer_kv_bytes(self) -> float:
        """Of one token. With more GPUs than KV heads, each still holds a whole head."""
        attention = self.model.attention
        return (
            _KV_BYTES[self.hardware.kv_dtype] * attention.kv_values * max(attention.kv_heads / self.gpus, 1)
        )

    @property
    def kv_bytes(self) -> float:
        """Of one token, in the layers whose cache grows with a request."""
        return self.layer_kv_bytes * self.model.attention.full_layers

    @property
    def floors(self) -> dict[str, float]:
        """The coefficients of a server that ran at its GPUs' peak figures."""
        matrices, attention, bandwidth = self.model.matrices, self.model.attention, self.gpu.bandwidth * 1e9
        experts = sum(self._bytes_of(each) for each in matrices if each.is_routed)
        return {
            "base_time": sum(self._bytes_of(each) for each in matrices if not each.is_routed) / bandwidth,
            **({"expert_time": experts / bandwidth} if experts else {}),
            "time_per_token": sum(map(self.token_time, matrices)),
            "time_per_kv_token": self.kv_bytes / bandwidth,
            "time_per_pair": attention.full_layers * attention.pair_flops / self.gpus / self._flops,
        }

    @property
    def link_time(self) -> float:
        """For a token's two all-reduces in each layer, at the link's peak."""
        sent = 4 * PLAIN.bytes * self.model.layers * self.model.hidden * (self.gpus - 1) / self.gpus
        return sent / (self.gpu.link * 1e9)

    def token_time(self, matrix: Matrix) -> float:
        """To multiply a token by it, at the GPUs' peak."""
        if matrix.name == "lm_head":  # only a request's last token passes it
            return 0.0
        share = self.expert_share if matrix.is_routed and self.expert_share else 1
        return 2 * self._part_of(matrix) * share / self._flops / matrix.format.speedup_on(self.gpu.capability)

    @property
    def _flops(self) -> float:
        return self.gpu.tflops * 1e12

    def _part_of(self, matrix: Matrix) -> float:
        return matrix.size / min(self.gpus, matrix.most_parts)

    def _bytes_of(self, matrix: Matrix) -> float:
        return self._part_of(matrix) * matrix.format.bytes


def machine_of(gpu: Any, model: Any, gpus: Any, kv_dtype: Any = "auto") -> Machine:
    if gpu is None or model is None:
        raise InputError("give both the gpu and the model, whose config.json has its shape")
    if kv_dtype not in tuple(_KV_BYTES):
        raise InputError(unknown("kv_dtype", kv_dtype, _KV_BYTES))
    (name, figures), shape, gpus = gpu_of(gpu), model_of(model), whole_number("gpus", gpus, 1, 1024)
    _check_split(shape, gpus)
    hardware = Hardware(
        model=shape.name,
        gpu=name,
        gpus=gpus,
        kv_dtype="fp8" if shape.has_fp8_cache else kv_dtype,
        context=shape.context,
    )
    machine = Machine(figures, shape, hardware)
    _check_kernels(machine)
    return machine


def _check_kernels(machine: Machine) -> None:
    """Other formats that a GPU lacks are widened to 16 bits."""
    capability, model = machine.gpu.capability, machine.model
    if capability is None:
        return
    if INT8.speedup_on(capability) == 1 and any(each.format == INT8 for each in model.matrices):
        raise InputError("vLLM has no INT8 arithmetic on a Blackwell GPU; use an FP8 or 16-bit checkpoint")
    if FP8.speedup_on(capability) == 1 and model.attention.is_latent and machine.hardware.kv_dtype == "fp8":
        raise InputError(
            "vLLM keeps latent attention's cache in FP8 only on a GPU of capability 8.9 or more; "
            "use a newer GPU, or a 16-bit cache"
        )


def _check_split(model: Model, gpus: int) -> None:
    heads, kv_heads = model.attention.heads, model.attention.kv_heads
    if heads % gpus or max(kv_heads, gpus) % min(kv_heads, gpus):
        raise InputError(
            f"vLLM cannot split {heads} heads and {kv_heads} KV heads evenly over {gpus} GPUs; change gpus"
        )
    for key, size in model.split_sizes.items():
        if size % gpus:
            raise InputError(f"vLLM cannot split this model's {key}, {size}, over {gpus} GPUs; change gpus")
