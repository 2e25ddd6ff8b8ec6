"""What all of the report's figures share: colours, axes, and the escaping of users' text."""

import html

import plotly.graph_objects as go

from optiserve.records.errors import InputError
from optiserve.report.run import Run

# Each stands out on white and on near-black, and the first two also to colour-blind readers.
BASELINE, TUNED, OTHER, MUTED, LIMIT = "#d9822b", "#2f7de1", "#2aa198", "#8b95a3", "#e5484d"
PURPLE = "#a371f7"


def empty_figure(x: str, y: str) -> go.Figure:
    """Return a figure with these titles on its axes."""
    axis = {
        "automargin": True,
        "zeroline": False,
        "ticklabelstandoff": 5,
        "gridcolor": "rgba(139, 149, 163, 0.22)",
    }
    return go.Figure(
        layout={
            "template": "none",
            "xaxis": {**axis, "title": {"text": escape(x), "standoff": 8, "font_size": 12}},
            "yaxis": {**axis, "title": {"text": escape(y), "standoff": 8, "font_size": 12}},
            "legend": {"orientation": "h", "x": 0, "y": 1.05, "yanchor": "bottom"},
            "margin": {"l": 10, "r": 12, "t": 36, "b": 10},
            "showlegend": True,
        }
    )


def benchmark_name(run: Run, name: str | None) -> str:
    """Return the benchmark run that a figure is asked for, which by default is the first."""
    names = [each.name for each in run.config.benchmark.runs]
    if name is not None and name not in names:
        raise InputError(f"This study has no benchmark run {name}.\nIt has: {', '.join(names)}.")
    return name or names[0]


def escape(text: str) -> str:
    """Plotly reads tags in any text, so names and values from the study pass through this."""
    return html.escape(text, quote=False)
