"""The error that stands for a user's mistake."""


class InputError(ValueError):
    """A file, setting or run folder cannot be used. The command line prints the message and no traceback."""


class OutOfMemoryError(InputError, MemoryError):
    """The machine or the GPU has too little memory for the settings. The message names those to lower."""
