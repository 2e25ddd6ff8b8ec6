"""Which faults of STANDIN_FAULTS apply to this process."""

import fcntl
import operator
import os
import re
from pathlib import Path

from tests.standin import journal

NAMES = {
    *("stubborn_engine", "stubborn_server", "crash", "oom_at_start", "address_in_use"),
    *("slow_start", "no_generation", "die_under_load", "crash_under_load", "oom_under_load"),
    *("stall_under_load", "stream_errors", "broken_streams", "fail_requests", "slow"),
    *("never_drains", "stuck_cache", "garbled", "hung_bench", "crashed_bench"),
    *("refuse", "end_token"),
}
COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def staged(flags, bench=False):
    """The faults by name, each with its value or an empty string."""
    facts = {**os.environ, **flags}
    faults = {}
    for text in filter(str.strip, os.environ.get("STANDIN_FAULTS", "").split(";")):
        match = re.fullmatch(r"(\w+)(?:=(.*?))?( once)?(?: if (.*))?", text.strip())
        if not match or match[1] not in NAMES:
            raise SystemExit(f"The stand-in knows no fault {text!r}.")
        name, value, once, conditions = match.groups()
        if name.endswith("_bench") != bench:
            continue
        if conditions and not all(holds(part, facts) for part in conditions.split(" and ")):
            continue
        if not once or claim(name):
            faults[name] = value or ""
    return faults


def holds(condition, facts):
    name, sign, wanted = re.fullmatch(r"([\w.-]+) *(!=|<=|>=|=|<|>) *(.*)", condition).groups()
    actual = facts.get(name)
    if actual is None:
        return sign == "!="
    try:
        return COMPARISONS[sign](float(actual), float(wanted))
    except (TypeError, ValueError):
        return COMPARISONS[sign](str(actual).lower(), wanted.lower())


def claim(name):
    with Path(os.environ["STANDIN_JOURNAL"]).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if any(entry["name"] == name for entry in journal.read("fault")):
            return False
        journal.note("fault", name=name)
        return True
