"""Result tables: the names that they show, and their files."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from qba_gym._checks import InputError
from qba_gym._files import PathLike, check_new, replacing

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def marked(name: str, is_oracle: bool) -> str:
    return f"{name} (oracle)" if is_oracle and "oracle" not in name.lower() else name


def display_names(summary: pd.DataFrame) -> list[str]:
    """Policy names, with every oracle marked as one."""
    return [marked(row["policy"], row.get("oracle") is True) for row in summary.to_dict("records")]


def check_table_path(path: PathLike, overwrite: bool, suffixes: Sequence[str] = (".csv", ".parquet")) -> Path:
    if Path(path).suffix.lower() not in suffixes:
        choices = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise InputError(f"cannot tell the format of {path}; end its name in {choices}")
    return check_new(path, overwrite)


def write_table(table: pd.DataFrame, path: Path, float_format: str | None = None) -> None:
    with replacing(path) as scratch:
        if path.suffix.lower() == ".parquet":
            mixed = {name: "string" for name in table if "mixed" in pd.api.types.infer_dtype(table[name])}
            stored = table.astype(mixed)
            stored.attrs = {"format_version": FORMAT_VERSION}
            stored.to_parquet(scratch, index=False)
        else:
            text = {name: table[name].map(_inert) for name in table.select_dtypes(exclude=["number", "bool"])}
            table.assign(**text).to_csv(scratch, index=False, float_format=float_format)


def _inert(value: object) -> object:
    """A spreadsheet would run a name such as =1+1 as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
