"""How `optiserve traffic` prints a description for people."""

import shutil
import sys
import textwrap
from collections.abc import Iterator

import yaml

from optiserve.cli import traffic_plots
from optiserve.commands.traffic import LENGTH_FIGURES, Description, as_written, counts
from optiserve.config.commented import commented_study
from optiserve.records.traffic import Profile, Spread
from optiserve.report.traffic import arrivals_text, has_sessions, is_one_length
from optiserve.report.wording import duration, number, percent

_WIDTHS = (24, 100)
"""The narrowest and the widest that the text is made."""
_RULE = 60
"""The length of the line that parts one class from the next."""
_INDENT = "  "


def print_text(description: Description) -> None:
    width = min(max(shutil.get_terminal_size().columns, _WIDTHS[0]), _WIDTHS[1])
    print("\n".join(_profile(description.name, description.profile, width)))
    if description.workload is not None:
        print(f"\n{_workload(description)}", end="")


def _profile(name: str, profile: Profile, width: int) -> Iterator[str]:
    yield from _wrapped(f"{name}: {profile.kind}", width)
    for fact in (*counts(profile), *_facts(profile), *profile.notes):
        yield from _wrapped(fact, width, _INDENT)
    ramp = traffic_plots.BLOCKS if _can_show(traffic_plots.BLOCKS) else traffic_plots.ASCII
    room = width - len(_INDENT)
    if len(profile.timeline) > 1:
        rates = f"from {number(min(profile.timeline))} to {number(max(profile.timeline))}"
        yield from ("", *_wrapped(f"Requests a second over time, {rates}", width))
        yield _INDENT + traffic_plots.sparkline(profile.timeline, room, ramp)
    for side, spread in (("Prompt", profile.prompt_tokens), ("Output", profile.output_tokens)):
        if spread is not None:
            yield from ("", *_wrapped(f"{side} tokens: {_lengths(spread)}", width))
            if len(spread.histogram) > 1:
                yield from (
                    _INDENT + row for row in traffic_plots.bars(spread.histogram, room, ramp)
                )
    for group, part in profile.classes.items():
        yield from ("", "-" * min(width, _RULE), *_profile(group, part, width))


def _facts(profile: Profile) -> Iterator[str]:
    if has_sessions(profile):
        sessions = f"{profile.sessions:,}, with " if profile.sessions else ""
        yield f"Sessions: {sessions}{profile.turns:,.1f} turns on average."
    if profile.prefix_reuse:
        yield f"Prefix reuse: {percent(profile.prefix_reuse)} of the prompt tokens."
    if profile.rate is not None:
        over = f", over {duration(profile.seconds)}" if profile.seconds else ""
        yield f"Rate: {number(profile.rate)} requests a second{over}."
    if profile.arrival_cv is not None:
        yield f"Arrivals: {arrivals_text(profile.arrival_cv)}."


def _lengths(spread: Spread) -> str:
    if is_one_length(spread):
        return f"always {spread.mean:,.0f}"
    figures = {key: getattr(spread, key) for key in LENGTH_FIGURES}
    return ", ".join(f"{key} {value:,.0f}" for key, value in figures.items() if value is not None)


def _workload(description: Description) -> str:
    """Return YAML to paste. It is never wrapped, and escapes what the terminal cannot show."""
    data = {"workload": as_written(description.workload or {})}
    heading = "To tune for this traffic, paste this into a study, or use `init --traffic`."
    text = commented_study(data, {"workload": heading, **description.comments}, []).lstrip("\n")
    return text if _can_show(text) else f"# {heading}\n{yaml.safe_dump(data, sort_keys=False)}"


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Wrap text that may come from a file or a server, without its control characters."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    return textwrap.wrap(
        printable,
        width,
        initial_indent=indent,
        subsequent_indent=indent + _INDENT,
        break_on_hyphens=False,
    )


def _can_show(text: str) -> bool:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding) == text
