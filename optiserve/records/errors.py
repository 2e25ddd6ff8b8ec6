"""The errors that a user sees as a message, never as a traceback."""


class OptiserveError(Exception):
    """The work cannot go on. The message names the cause and the remedy."""

    exit_status = 1


class InputError(OptiserveError):
    """A file, option or setting is wrong, and nothing was changed."""

    exit_status = 2
