"""The account of the rows that a trace's reader leaves out."""

from collections import Counter
from pathlib import Path

from optiserve.config.limits import MAX_TOKENS
from optiserve.records.errors import InputError

NOT_JSON = "are not a JSON object"
NO_SESSION = "are JSON, but no agent session"
BAD_CELLS = "have more cells than the header, or a stray quote"
NO_TIME = "have no readable time"
NO_COUNTS = "have no token counts, and so failed or called no model"
NO_PROMPT = "have no readable prompt length"
NO_OUTPUT = "have no readable answer length"
HUGE = f"have over {MAX_TOKENS:,} tokens"
EMPTY_PROMPT = "have a prompt of 0 tokens"
FAILED = "have no answer, and so failed"

_REMEDIES = {
    NOT_JSON: "Write one JSON object on each line.",
    NO_SESSION: "Give a folder of objects that each have `requests`, or the file of one log.",
    BAD_CELLS: "Put quotes around each cell that holds the separator, and double a quote in one.",
    NO_TIME: "Write times as 2024-01-31T14:05:09.250Z, or as a number of seconds.",
}
_MOST_BROKEN = 0.5
"""A trace is refused if more than this share of its rows cannot be read."""
_MOST_LEFT_OUT = 0.9
"""It is also refused if more than this share is left out for any reason.

Rows with no counts are in neither share, since most spans of a traced program call no model.
"""


def too_long(context: int) -> str:
    """Return the reason that is given for requests that do not fit the context."""
    return f"are longer than the context of {context:,} tokens"


class Skipped:
    """Counts rows by the reason that they are left out, and remembers the first of each."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def add(self, reason: str, place: str, count: int = 1) -> None:
        """Count rows, of which the first is at `place`, such as `line 7`."""
        self._first.setdefault(reason, place)
        self.counts[reason] += count

    @property
    def notes(self) -> list[str]:
        return [f"The first of the rows that {why} is {at}." for why, at in self._first.items()]

    def check(self, used: int) -> None:
        """Raise `InputError` if the `used` rows are too few to stand for the trace."""
        rows = used + self.counts.total()
        if not rows:
            raise InputError(f"{self._path}: it holds no requests.\nExport the log again.")
        broken = sum(self.counts[why] for why in (*_REMEDIES, NO_PROMPT, NO_OUTPUT, HUGE))
        calls = rows - self.counts[NO_COUNTS]
        if used and broken <= _MOST_BROKEN * calls and calls - used <= _MOST_LEFT_OUT * calls:
            return
        reason = max(self.counts, key=lambda why: (why != NO_COUNTS, self.counts[why]))
        remedy = _REMEDIES.get(reason, "Give each request its token counts, as whole numbers.")
        if "context" in reason:
            remedy = "Raise server.max-model-len, or use a model with a longer context."
        raise InputError(
            f"{self._path}: {self.counts[reason]:,} of its {rows:,} rows {reason}. "
            f"The first is {self._first[reason]}.\n{remedy}"
        )
