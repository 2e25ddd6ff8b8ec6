"""Builds `report.html`, which is one file that needs no network."""

import json
from pathlib import Path
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from optiserve.report import facts, figures, headline, tables, wording
from optiserve.report.comparison import compare
from optiserve.report.diagnosis import diagnose
from optiserve.report.export import launch_command
from optiserve.report.notices import describe
from optiserve.report.run import Run
from optiserve.store.files import replace_file
from optiserve.store.stored import StoredRun


def write_report(stored: StoredRun) -> Path:
    """Replace the run's `report.html`, whatever state the run is in."""
    replace_file(stored.layout.report, render_report(stored))
    return stored.layout.report


def render_report(stored: StoredRun) -> str:
    config, state = stored.config, stored.state
    comparison = compare(stored)
    chosen, tuned = comparison.chosen, comparison.tuned
    plots = _plots(Run(stored))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("optiserve.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": wording.duration, "counted": wording.count}
    return environment.get_template("report.html.j2").render(
        state=state,
        config=config,
        verdict=state.verdict and state.verdict.worded(describe),
        stored=stored,
        slo=facts.slo_text(config),
        loads=[facts.load_text(run) for run in config.benchmark.runs if run.workload],
        cards=sorted({machine.card or "CPU" for machine in state.machines.values()}),
        decision=headline.decision(stored, comparison),
        scale=headline.gain_scale(state.verdict),
        chosen=chosen,
        tuned=tuned,
        changes=headline.changes(stored, tuned) if tuned else [],
        tiles=headline.tiles(stored, comparison),
        command=launch_command(stored, chosen.result) if chosen else None,
        findings=diagnose(stored),
        comparisons=[
            table
            for run in config.benchmark.runs
            for table in tables.comparison_tables(stored, comparison, run.name)
        ],
        finalists=tables.finalists_table(stored),
        trials=tables.trials_table(stored, comparison),
        setup=facts.setup(stored),
        plots=plots,
        plotly=get_plotlyjs() if any(plots.values()) else "",
    )


def _plots(run: Run) -> dict[str, dict[str, Any]]:
    """Return the figures that have something to show, as JSON by section and title."""
    curves: dict[str, go.Figure] = {}
    fronts = {"The objectives": figures.objective_front(run)}
    for name in (each.name for each in run.config.benchmark.runs):
        suffix = facts.run_suffix(run.config, name)
        curves[f"Time to first token{suffix}"] = figures.load_curve(run, "ttft", name)
        curves[f"Time per output token{suffix}"] = figures.load_curve(run, "tpot", name)
        if run.config.slo and "e2e" in run.config.slo.limits:
            curves[f"The whole request{suffix}"] = figures.load_curve(run, "e2e", name)
        curves[f"Goodput{suffix}"] = figures.load_curve(run, "goodput", name)
        fronts[f"Time to first token{suffix}"] = figures.front(run, "ttft", name)
        fronts[f"Time per output token{suffix}"] = figures.front(run, "tpot", name)
    sections = {
        "curves": curves,
        "fronts": fronts,
        "search": {
            "Score by trial": figures.history(run),
            "Effect of each setting": figures.importance(run),
        },
        "finalists": {"Score by launch": figures.finalists(run)},
        "time": {"Worker time by phase": figures.time_spent(run)},
    }
    return {
        section: {title: json.loads(f.to_json()) for title, f in titled.items() if f.data}
        for section, titled in sections.items()
    }
