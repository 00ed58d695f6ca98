"""The types that tell a user's mistake from a bug."""


class InputError(ValueError):
    """The caller's input is wrong. The message names the cause and the remedy."""


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is not installed. The message says how to install it."""


class CompileError(RuntimeError):
    """This Numba, as it is set up, cannot compile the engine. The message says what to change."""
