"""The runs in a study's folder, and the `latest` link among them."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from optiserve.records.run import RunState
from optiserve.store.files import DamagedFile, read_record
from optiserve.store.layout import Layout

LATEST = "latest"


def new_stamp() -> str:
    """Return the name for a run that starts now. Names sort by time."""
    return datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")


def runs_in(study_folder: Path) -> list[Path]:
    """Return the study's runs, newest first.

    Copying with `cp -rL` turns `latest` into a second copy of a run. That copy counts only if it
    holds later work than the newest run does.
    """
    runs = sorted((path.parent for path in study_folder.glob("[0-9]*/run.json")), reverse=True)
    copy = study_folder / LATEST
    is_copy = not copy.is_symlink() and Layout(copy).state.exists()
    return [copy, *runs] if is_copy and (not runs or _is_ahead(copy, runs[0])) else runs


def latest_run(study_folder: Path) -> Path | None:
    """Return the run that `latest` links to, or the newest run if there is no such link."""
    link = study_folder / LATEST
    if link.is_symlink() and Layout(link).state.exists():
        return link
    return next(iter(runs_in(study_folder)), None)


def link_latest(folder: Path) -> Path | None:
    """Point `latest` at this run. A folder of that name is renamed, and its new path returned."""
    link, pending = folder.with_name(LATEST), folder.with_name(f".{LATEST}-{folder.name}")
    moved = None
    if link == folder:
        return None
    # Some file systems have no links, and the run is none the worse without this one.
    with suppress(OSError):
        pending.unlink(missing_ok=True)
        pending.symlink_to(folder.name, target_is_directory=True)
        if link.is_dir() and not link.is_symlink():
            moved = link.rename(link.with_name(f"{LATEST}-copy-{new_stamp()}"))
        pending.replace(link)
    return moved


def _is_ahead(copy: Path, run: Path) -> bool:
    try:
        ours, theirs = (read_record(Layout(each).state, RunState) for each in (copy, run))
    except DamagedFile:
        return False
    return (ours.started_at, ours.seconds) > (theirs.started_at, theirs.seconds)
