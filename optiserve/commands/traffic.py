"""What a source of traffic holds, and the workload that stands for it."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from optiserve.config.document import escape_variables
from optiserve.config.draft import absolute, existing
from optiserve.config.fields import map_text
from optiserve.config.secrets import Redactor
from optiserve.config.settings import HUB_ID
from optiserve.config.workload import Requests
from optiserve.plan.model import read_model
from optiserve.plan.shape import UnknownModel
from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile, Spread
from optiserve.report.wording import count
from optiserve.study.loading import load_config
from optiserve.study.traffic import study_traffic
from optiserve.traffic.datasets.source import DatasetSource
from optiserve.traffic.metrics_page import MetricsPage, saved_page
from optiserve.traffic.metrics_url import fetch_metrics, is_url
from optiserve.traffic.traces.source import TraceSource, is_trace

LENGTH_FIGURES = ("mean", "p50", "p95", "p99", "max")
_GUESSED_OUTPUT_TOKENS = 256
_STUDY_SUFFIXES = (".yaml", ".yml")
_SOURCES = "a trace, a dataset, a vLLM as http://HOST:PORT, its saved /metrics or a study"


@dataclass(frozen=True)
class Description:
    """A source's figures, and the `workload` of a study that is to be tuned for it."""

    name: str
    """The source as it may be shown, which is without a URL's credentials."""
    profile: Profile
    workload: dict[str, Any] | None
    """Its paths are absolute. It is None for a study that has several."""
    comments: dict[str, str] = field(default_factory=dict)
    """What to say above the keys of `workload`, by their dotted paths."""

    def figures(self) -> dict[str, Any]:
        """Return what `traffic --json` prints."""
        return {**_figures(self.profile), "workload": self.workload}


def describe(source: str, model: str | None = None, context: int | None = None) -> Description:
    """Describe a source of any kind, without the requests that pass the model's or this context."""
    if not source.strip() or "\0" in source:
        raise InputError(f"The source of traffic is empty.\nName {_SOURCES}.")
    path = existing(source, Path.cwd())
    if path is None and is_url(source):
        page = fetch_metrics(source)
        return _of_metrics(page.name, MetricsPage(page.text, page.name, model, page.now))
    if path is None and not _may_be_on_hub(source):
        shown = Redactor().text(str(absolute(source, Path.cwd())))
        raise InputError(f"{shown} does not exist.\nName {_SOURCES}.")
    if path and path.suffix.lower() in _STUDY_SUFFIXES and not path.is_dir():
        return _of_study(source, model)
    if path and (text := saved_page(path)):
        return _of_metrics(source, MetricsPage(text, source, model))
    context = context or (_context_of(model) if model else None)
    if path and is_trace(path):
        found = Description(source, TraceSource(path, context).profile, {"trace": str(path)})
    else:
        found = _of_dataset(source, str(path or source), context, model)
    if model and context is None:
        note = f"The context of {model} is not known, so no request was checked against it."
        return replace(found, profile=replace(found.profile, notes=[*found.profile.notes, note]))
    return found


def counts(profile: Profile) -> list[str]:
    """Return sentences on how many requests are used, and on why the other rows are not."""
    skipped = [f"Skipped: {rows:,} {reason}." for reason, rows in profile.skipped.items()]
    if profile.requests is None:
        return skipped
    return [f"Used: {count(profile.requests, 'request')}.", *(skipped or ["Skipped: none."])]


def as_written(workload: dict[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """Return a workload for a study file. If that lies in `folder`, nearby paths are relative."""
    written: dict[str, Any] = map_text(workload, escape_variables)
    for key in ("trace", "dataset"):
        if folder is not None and Path(workload.get(key, "")).is_absolute():
            written[key] = escape_variables(_relative(workload[key], folder))
    if "mix" in workload:
        written["mix"] = [as_written(each, folder) for each in workload["mix"]]
    return written


def _relative(path: str, folder: Path) -> str:
    # Through a link, `..` would depend on how the study file is named when it is run.
    is_linked = folder.resolve() != absolute(str(folder), Path.cwd())
    relative = os.path.relpath(path, folder)
    if not relative.startswith("../"):
        return f"./{relative}"
    return path if is_linked or os.path.commonpath([path, folder.resolve()]) == "/" else relative


def _may_be_on_hub(source: str) -> bool:
    """Tell a dataset's id from a mistyped path, which should not be looked up anywhere."""
    owner, _, name = source.partition("/")
    is_file_name = re.search(r"\.[a-z]{2,7}$", name, re.IGNORECASE) is not None
    is_host_or_folder = "." in owner or Path(owner).exists()
    return bool(name and HUB_ID.fullmatch(source)) and not is_file_name and not is_host_or_folder


def _context_of(model: str) -> int | None:
    try:
        return read_model(model).default_context
    except UnknownModel:
        return None


def _of_metrics(name: str, page: MetricsPage) -> Description:
    requests, caveats = page.workload()
    comments = {
        "workload.prompt_tokens": "Fitted to the server's buckets and mean lengths.",
        "workload.shared_prefix_tokens": " ".join(caveats),
    }
    return Description(name, page.profile, _as_data(requests), comments)


def _of_dataset(name: str, dataset: str, context: int | None, model: str | None) -> Description:
    profile = DatasetSource(Requests(dataset=dataset), context, model).profile
    if profile.output_tokens is not None:
        return Description(name, profile, {"dataset": dataset})
    workload = {"dataset": dataset, "output_tokens": _GUESSED_OUTPUT_TOKENS}
    comment = "The answers' length is a guess: put in your own."
    return Description(name, profile, workload, {"workload.output_tokens": comment})


def _of_study(file: str, model: str | None) -> Description:
    config = load_config(file)
    found = study_traffic(config.model_copy(update={"model": model or config.model}))
    profiles = {name: traffic.profile for name, traffic in found.items()}
    workloads = [run.workload for run in config.benchmark.runs if run.workload]
    if not workloads:
        raise InputError(
            f"{file}: it has no `workload`, only a load generator's own options.\n"
            "Name its dataset or trace instead."
        )
    if len(workloads) > 1:
        return Description(file, Profile("benchmark runs", None, None, classes=profiles), None)
    (profile,) = profiles.values()
    return Description(file, profile, _as_data(workloads[0]))


def _as_data(requests: Requests) -> dict[str, Any]:
    data = requests.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
    if "mix" in data:
        data["mix"] = [{"name": None, "share": None} | each for each in data["mix"]]
    return data


def _figures(profile: Profile) -> dict[str, Any]:
    is_counted = profile.requests is not None or bool(profile.skipped)
    return {
        "kind": profile.kind,
        "requests": profile.requests,
        "skipped": sum(profile.skipped.values()) if is_counted else None,
        "reasons": profile.skipped,
        "rate": profile.rate,
        "arrival_cv": profile.arrival_cv,
        "prefix_reuse": profile.prefix_reuse,
        "sessions": profile.sessions,
        "prompt_tokens": _lengths(profile.prompt_tokens),
        "output_tokens": _lengths(profile.output_tokens),
        "notes": profile.notes,
        "classes": {name: _figures(each) for name, each in profile.classes.items()},
    }


def _lengths(spread: Spread | None) -> dict[str, float | None] | None:
    return {key: getattr(spread, key) for key in LENGTH_FIGURES} if spread else None
