"""A trace as a source of traffic. Arrow and pandas load only once a file is looked at."""

from pathlib import Path

from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile, Session
from optiserve.traffic.source import Ask, Source

_FILES_SEEN = 3
"""A folder is one of sessions if a session is in one of its first so many JSON files."""


class TraceSource:
    """The `Source` of a request log or of agent sessions, which it reads whole when it is made.

    Requests longer than `context` are left out. Raises `InputError` if the trace cannot be used.
    """

    def __init__(self, path: Path, context: int | None = None) -> None:
        from optiserve.traffic.traces.agent_source import AgentSource
        from optiserve.traffic.traces.formats import table_in
        from optiserve.traffic.traces.log_source import LogSource

        table = None if path.is_dir() else table_in(path)
        self._source: Source = (
            AgentSource(path, context) if table is None else LogSource(path, table, context)
        )

    @property
    def profile(self) -> Profile:
        return self._source.profile

    def sessions(self, ask: Ask) -> list[Session]:
        return self._source.sessions(ask)


def is_trace(path: Path) -> bool:
    """Tell a trace, even a broken one, from a dataset of prompts, by its first rows."""
    from optiserve.traffic.traces.agent_files import session_files
    from optiserve.traffic.traces.columns import are_of_a_trace
    from optiserve.traffic.traces.formats import table_in

    try:
        if path.is_dir():
            return any(table_in(each) is None for each in session_files(path)[:_FILES_SEEN])
        table = table_in(path)
    except InputError:
        return False
    return table is None or are_of_a_trace(table.names)
