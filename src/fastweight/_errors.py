"""Failures that are reported to the user as one message, without a traceback."""


class FastweightError(Exception):
    """The work could not be finished. The message names the cause and the cure."""


class InputError(FastweightError, ValueError):
    """The input or the settings are wrong, and nothing was changed. The command exits with 2."""


class DamagedFileError(InputError):
    """Something that was stored is missing, or is not as it was written."""
