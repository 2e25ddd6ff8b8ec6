"""What a source of traffic holds, and the workload that stands for it."""

from pathlib import Path

from optiserve.config.draft import existing
from optiserve.config.workload import Requests
from optiserve.plan.model import read_model
from optiserve.records.traffic import Profile


def describe(source: str, model: str | None) -> Profile:
    """Describe a trace or a dataset."""
    from optiserve.traffic.traces.source import TraceSource, is_trace

    context = read_model(model).context if model else None
    path = existing(source, Path.cwd())
    if path and is_trace(path):
        return TraceSource(path, context).profile
    from optiserve.traffic.datasets.source import DatasetSource

    return DatasetSource(Requests(dataset=str(path or source)), context, model).profile
