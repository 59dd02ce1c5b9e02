"""Failures that are reported to the user as one message, without a traceback."""


class FastweightError(Exception):
    """The work could not be finished. The message names the cause and the cure."""


class InputError(FastweightError, ValueError):
    """The input or the settings are wrong, and nothing was changed. The command exits with 2."""


class DamagedFileError(InputError):
    """Something that was stored is missing, or is not as it was written."""


class PassTooLargeError(FastweightError):
    """A process ran out of memory with this many windows at a time."""

    def __init__(self, windows: int) -> None:
        super().__init__(windows)
        self.windows = windows

    def __str__(self) -> str:
        return (
            "Out of memory even with one window at a time. Free some memory and run this again, "
            "or start a run with a smaller --window or --d-model."
        )


class UnavailableError(InputError):
    """Something that a model needs is out of reach. It may come back, so nothing is damaged."""
