"""A trace as a source of traffic. Arrow loads only once a file is looked at."""

from pathlib import Path

from optiserve.records.errors import InputError
from optiserve.records.traffic import Session
from optiserve.traffic.source import Ask

_FILES_SEEN = 3
"""A folder is one of sessions if a session is in one of its first so many JSON files."""


class TraceSource:
    """The `Source` of a request log or of agent sessions, which it reads whole when it is made.

    Requests longer than `context` are left out. Raises `InputError` if the trace cannot be used.
    """

    def __init__(self, path: Path, context: int | None = None) -> None:
        from optiserve.traffic.traces.formats import table_in
        from optiserve.traffic.traces.log import read_log
        from optiserve.traffic.traces.profile import describe
        from optiserve.traffic.traces.recording import record
        from optiserve.traffic.traces.replay import Replay

        log = read_log(path, table_in(path), context)
        recording = record(log)
        self.profile = describe(log, recording)
        self._replay = Replay(recording)

    def sessions(self, ask: Ask) -> list[Session]:
        return self._replay.sessions(ask)


def is_trace(path: Path) -> bool:
    """Tell a trace, even a broken one, from a dataset of prompts, by its first rows."""
    from optiserve.traffic.traces.agent_sessions import session_files
    from optiserve.traffic.traces.columns import AGENT_COLUMNS, are_of_a_trace
    from optiserve.traffic.traces.formats import is_other_json, table_in

    try:
        if not path.is_dir():
            return not is_other_json(path) and are_of_a_trace(table_in(path).names)
        tables = map(table_in, session_files(path)[:_FILES_SEEN])
        return any(each.names == list(AGENT_COLUMNS.values()) for each in tables)
    except InputError:
        return False
