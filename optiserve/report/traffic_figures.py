"""Plotly figures of the traffic that a run was sent. One with nothing to show has no data."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal

import plotly.graph_objects as go

from optiserve.records.traffic import Spread
from optiserve.report.plotting import MUTED, OTHER, PURPLE, benchmark_name, empty_figure, escape
from optiserve.report.run import Run
from optiserve.report.traffic import is_one_length, sources
from optiserve.report.wording import percent

_COLOURS = (OTHER, PURPLE, MUTED, "#c9a227", "#d6699e")
_ROW_HEIGHT = 0.85
"""The tallest bar of a class fills so much of the class's row."""
_THINNEST = 0.01
"""No bar takes less than this share of the axis, so that a fixed length stays in sight."""
_LONGEST_LABEL = 18
"""An axis or a legend spares so many characters for the name of a class."""
_TIME_UNITS = (("days", 86_400), ("hours", 3_600), ("minutes", 60), ("seconds", 1))


def lengths(
    run: Run, which: Literal["prompt", "output"] = "prompt", benchmark: str | None = None
) -> go.Figure:
    """Plot the histogram of prompt or output lengths, in a mix with a row for each class."""
    spreads: dict[str | None, Spread] = {
        name: spread
        for name, (_, profile) in sources(run.stored, benchmark_name(run, benchmark)).items()
        if (spread := getattr(profile, f"{which}_tokens")) and spread.histogram
    }
    figure = empty_figure(f"{which} tokens", "share of requests" if None in spreads else "")
    if all(map(is_one_length, spreads.values())):
        return figure
    # Plotly cannot give bars their widths on a logarithmic axis, so the axis holds logarithms.
    least = min(spread.histogram[0][0] for spread in spreads.values())
    most = max(spread.histogram[-1][1] for spread in spreads.values())
    thinnest = _THINNEST * math.log10(most / least)
    for row, ((name, spread), colour) in enumerate(zip(spreads.items(), itertools.cycle(_COLOURS))):
        bins = spread.histogram
        scale = 1.0 if name is None else _ROW_HEIGHT / max(share for *_, share in bins)
        figure.add_bar(
            x=[math.log10(low * high) / 2 for low, high, _ in bins],
            y=[scale * share for *_, share in bins],
            width=[max(math.log10(high / low), thinnest) for low, high, _ in bins],
            base=-row,
            hovertext=[f"{_between(low, high)} tokens: {percent(s)}" for low, high, s in bins],
            hoverinfo="text",
            name=_label(name),
            marker={"color": colour, "line": {"color": "rgba(128, 128, 128, 0.4)", "width": 0.5}},
        )
    if None in spreads:
        figure.update_yaxes(tickformat=".0%")
    else:
        labels = [_label(name) for name in spreads]
        figure.update_yaxes(tickvals=[-row for row in range(len(labels))], ticktext=labels)
    if len(ticks := _ticks(least, most)) < 2:
        ticks = [least, most]
    figure.update_xaxes(
        tickvals=list(map(math.log10, ticks)), ticktext=[f"{tick:,.0f}" for tick in ticks]
    )
    return figure.update_layout(barmode="overlay", showlegend=False, margin_t=10)


def rate_over_time(run: Run, benchmark: str | None = None) -> go.Figure:
    """Plot a trace's requests a second as they were recorded, for each trace in a mix."""
    traces = {
        name: (profile.seconds, profile.timeline)
        for name, (_, profile) in sources(run.stored, benchmark_name(run, benchmark)).items()
        if profile.seconds and len(profile.timeline) > 1
    }
    longest = max((seconds for seconds, _ in traces.values()), default=0.0)
    unit, size = next((pair for pair in _TIME_UNITS if longest >= 3 * pair[1]), _TIME_UNITS[-1])
    figure = empty_figure(f"{unit} into the trace", "req/s as recorded")
    for (name, (seconds, rates)), colour in zip(traces.items(), itertools.cycle(_COLOURS)):
        step = seconds / len(rates) / size
        figure.add_bar(
            x=[(index + 0.5) * step for index in range(len(rates))],
            y=rates,
            width=step,
            name=_label(name),
            hovertemplate="%{y:.3~g} req/s<extra></extra>",
            marker={"color": colour, "opacity": 1 if len(traces) == 1 else 0.6},
        )
    is_mix = None not in traces
    return figure.update_layout(barmode="overlay", showlegend=is_mix, margin_t=36 if is_mix else 10)


def _label(name: str | None) -> str:
    name = name or "all requests"
    return escape(name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…")


def _between(low: float, high: float) -> str:
    """Name a bin, whose upper edge lies outside it."""
    return f"{low:,.0f}" if high - low <= 1 else f"{low:,.0f} to {high - 1:,.0f}"


def _ticks(least: float, most: float) -> list[float]:
    """Return round lengths between these two, and fewer to a decade the more decades there are."""
    decades = math.log10(most / least)
    steps = (1,) if decades > 3 else (1, 3) if decades > 1.7 else (1, 2, 5)

    def candidates() -> Iterator[float]:
        for power in range(math.ceil(math.log10(most)) + 1):
            yield from (step * 10**power for step in steps)

    return [tick for tick in candidates() if least <= tick <= most]
