"""The types that tell a user's mistake from a bug."""


class InputError(ValueError):
    """The caller's input is wrong. The message names the cause and the remedy."""


class MissingExtraError(ModuleNotFoundError):
    """An optional dependency is not installed. The message says how to install it."""
