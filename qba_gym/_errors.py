"""The type that tells a user's mistake from a bug."""


class InputError(ValueError):
    """The caller's input is wrong. The message names the cause and the remedy."""
