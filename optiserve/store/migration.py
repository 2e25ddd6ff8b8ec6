"""Reading the records of format 1, which kept every notice as words.

A resumed run holds trial files of both formats, so each value is upgraded by its own shape. The
patterns here are the words that format 1 wrote, and do not follow today's.
"""

import re
from typing import Any

from optiserve.records.notices import (
    Notice,
    NoticeKind,
    StopReason,
    StudyNotice,
    TrialWarning,
    VerdictNote,
)
from optiserve.records.run import FORMAT_VERSION

_UNTESTED = r"Accuracy was not tested, and trial (?P<trial>\d+) changes (?P<changes>.*?)\. "
_PATTERNS: dict[NoticeKind, str] = {
    TrialWarning.CLIENT_SATURATED: r"A client process used a whole core.*?\. (?P<remedy>.*)",
    TrialWarning.CLIENT_LATE: r"The client sent over 5% .* 100 ms late.*?\. (?P<remedy>.*)",
    TrialWarning.CPU_CACHE_CHOSEN: r".* it ran with VLLM_CPU_KVCACHE_SPACE=(?P<gib>\d+)\..*",
    TrialWarning.KERNELS_OFF: r"vLLM lacks kernels here .*? It says: (?P<line>.*)",
    StopReason.BUDGET_SPENT: r"the budget leaves no room for another trial",
    VerdictNote.ACCURACY_UNTESTED: _UNTESTED + r"Set quality.*",
    VerdictNote.OUTPUT_CHECK_MISSED: _UNTESTED + r"The check is made.*",
}
"""The notices that code acts on. All others are only ever shown, and stay as they were written."""


def upgrade_state(state: dict[str, Any]) -> None:
    """Bring the data of a `run.json` to the current format."""
    state["format_version"] = FORMAT_VERSION
    if end := state.get("search_end"):
        end["reason"] = _notice(end["reason"])
    if (verdict := state.get("verdict")) and "notes" in verdict:
        verdict["notices"] = [_notice(note) for note in verdict.pop("notes")]


def upgrade_trial(trial: dict[str, Any]) -> None:
    """Bring the data of a `trial.json` to the current format."""
    for record in filter(None, [trial, trial.get("server")]):
        record["warnings"] = [_notice(warning) for warning in record.get("warnings", ())]
    failure = trial.get("failure")
    if failure and (found := re.fullmatch(r"(.*) \((not rescored: .*)\)", failure["message"])):
        failure["message"], failure["rescoring"] = found.groups()


def _notice(stored: object) -> object:
    if not isinstance(stored, str):
        return stored
    for kind, pattern in _PATTERNS.items():
        if found := re.fullmatch(pattern, stored, re.DOTALL):
            limits = {"share": 0.05, "ms": 100} if kind is TrialWarning.CLIENT_LATE else {}
            return Notice(kind, found.groupdict() | limits)
    return StudyNotice.FORMAT_1_TEXT(text=stored)
