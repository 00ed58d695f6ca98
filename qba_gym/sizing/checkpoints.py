"""A model's files: its config, the quantisation that may lie beside it, and the name to serve it by."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from qba_gym._checks import InputError, whole_number
from qba_gym._files import as_path, read_json


class Config(NamedTuple):
    """A table of a model's settings, in which null is as good as missing, and whose errors name the file."""

    values: Mapping[str, Any]
    where: str

    def get(self, *keys: str) -> Any:
        """The first of these that it has."""
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def size(self, *keys: str, default: int | None = None, low: int = 1, high: int = 10**9) -> int:
        key = next((key for key in keys if self.get(key) is not None), keys[-1])
        value = self.get(key)
        if value is None and default is None:
            raise InputError(f"{self.where} has no {key}; give the model's whole config.json")
        return whole_number(f"{key} in {self.where}", default if value is None else value, low, high)

    def table(self, *keys: str) -> "Config":
        return Config(self._of_type(Mapping, "a table", keys) or {}, self.where)

    def entries(self, *keys: str) -> list[Any]:
        return self._of_type(list, "a list", keys) or []

    def refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"{self.where} is of {what}, whose arithmetic qba-gym does not know; measure the server, and "
            "calibrate without the gpu and model"
        )

    def _of_type(self, kind: type, called: str, keys: tuple[str, ...]) -> Any:
        value = self.get(*keys)
        if value is not None and not isinstance(value, kind):
            raise InputError(f"{' or '.join(keys)} in {self.where} must be {called}, not {value!r:.80}")
        return value


class Checkpoint(NamedTuple):
    config: Config
    quantisation: Config  # empty for 16-bit weights
    name: str | None  # as `vllm serve` takes it


def read_checkpoint(given: Any) -> Checkpoint:
    """From a config.json's path, its folder or its contents."""
    folder = None
    if isinstance(given, str | os.PathLike):
        path = as_path(given) / "config.json" if as_path(given).is_dir() else as_path(given)
        if not os.path.lexists(path):
            raise InputError(f"there is no {path}; download the model's config.json, and give its path")
        config, folder = Config(read_json(path), str(path)), path.parent
    elif isinstance(given, Mapping):
        config = Config(given, "the model's config")
    else:
        raise InputError(f"model must be the path of a config.json, or its contents, not {given!r:.80}")
    quantisation = _quantisation_of(config, folder)
    if folder and any(any(folder.glob(weights)) for weights in ("*.safetensors", "pytorch_model*.bin")):
        return Checkpoint(config, quantisation, str(folder.absolute()))
    # A quantised model's config often keeps the name of the 16-bit model from which it was made.
    source = "" if quantisation.values else str(config.get("_name_or_path"))
    return Checkpoint(config, quantisation, source if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) else None)


def _quantisation_of(config: Config, folder: Path | None) -> Config:
    if config.get("quantization_config") is None and folder:
        beside = folder / "hf_quant_config.json"
        if os.path.lexists(beside):
            return Config(read_json(beside), str(beside))
    keys = ("quantization_config", "compression_config")
    return config.table(*keys) if config.get(*keys) else config.table("text_config").table(*keys)
