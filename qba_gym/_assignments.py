"""Reading KEY=VALUE, in options and in the names of baselines."""

import re
from collections.abc import Iterable

from qba_gym._errors import InputError


def assignments(texts: Iterable[str] | None) -> dict[str, str]:
    """Each KEY=VALUE, where one text may hold several, separated by commas."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        for part in [text] if re.search(r"[{'\"]", text) else re.split(r",(?=\s*[A-Za-z_][\w.]*=)", text):
            key, equals, value = (piece.strip() for piece in part.partition("="))
            if not (key and equals and value):
                raise InputError(f"cannot read {part!r}; write KEY=VALUE")
            if key in pairs:
                raise InputError(f"{key} is given twice; keep one")
            pairs[key] = value
    return pairs
