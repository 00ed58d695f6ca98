"""The plug-in's recording, as earlier releases left it."""

from typing import IO

import numpy as np

_NEARLY_ALL = 0.9
_ROW_START, _BLOCK = b'{"arrival":', 1 << 16


def past_hole(file: IO[bytes], most_bytes: int) -> IO[bytes]:
    """Skips the NULs before the first row, which came of writing on after the file was truncated."""
    start = 0
    while start < most_bytes and (block := file.read(_BLOCK)) and not block.strip(b"\0"):
        start += len(block)
    file.seek(start := start + len(block) - len(block.lstrip(b"\0")))
    file.seek(start if file.read(len(_ROW_START)) == _ROW_START else 0)
    return file


def hints_in_version_1(tokens: np.ndarray, is_long: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its `predicted_tokens` and `predicted_long`, with NaN for none. Those that say nothing become none.

    That version did not tell a client's hint from the server's own guess.
    """
    nothing = np.full(len(tokens), np.nan)
    has_both_classes = 0 < np.count_nonzero(is_long > 0) < len(is_long)
    if not has_both_classes or np.isnan(is_long).mean() > 0.5:
        return nothing, nothing
    # One max_tokens that nearly all clients send is no prediction.
    if np.unique_counts(tokens[~np.isnan(tokens)]).counts.max(initial=0) > _NEARLY_ALL * len(tokens):
        return nothing, nothing
    return tokens, np.nan_to_num(is_long)  # a request without a class was served as short
