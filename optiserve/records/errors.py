"""The errors that a user sees as a message, never as a traceback."""

import difflib
from collections.abc import Iterable


class OptiserveError(Exception):
    """The work cannot go on. The message names the cause and the remedy."""

    exit_status = 1


class InputError(OptiserveError):
    """A file, option or setting is wrong, and nothing was changed."""

    exit_status = 2


class Problem(ValueError):
    """A mistake at `path`, counted from the part of the file that is being read."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the sentence that helps most after `word` was not found among `known`."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.6):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(names)}."
