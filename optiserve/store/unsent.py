"""Switches that a stored launch was to have, and that its command shows it never got.

An earlier release sent nothing for `enable-x: false` to vLLM 0.33 and later, and `--enable-x` for
`disable-x: true`. Its runs still open and resume, but must not pass for sound.
"""

from collections.abc import Iterable
from contextlib import suppress

from optiserve.flags.rendering import render_flags
from optiserve.records.trial import TrialResult
from optiserve.store.files import DamagedFile
from optiserve.store.stored import StoredRun


def unsent_switches(stored: StoredRun, results: Iterable[TrialResult]) -> str | None:
    """Return a sentence on the flags that these launches lacked, or None if they lacked none."""
    help = None
    with suppress(DamagedFile):
        help = stored.flag_help
    unsent = set()
    for result in results:
        if help is None or result.server is None or not result.server.command:
            continue
        settings = stored.config.launch(result.candidate).settings
        for name, value in settings.items():
            flag = help.find(name) or help.opposite(name)
            if isinstance(value, bool) and flag and flag.inverse:
                unsent |= set(render_flags({name: value}, help)) - set(result.server.command)
    if not unsent:
        return None
    return (
        f"An earlier optiserve launched servers of this run without {', '.join(sorted(unsent))}, "
        "so their figures are not those of the settings shown."
    )
