"""The report's tables, as plain text for the template to escape."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.config.benchmark import Run
from optiserve.config.dimension import is_number
from optiserve.config.study import StudyConfig
from optiserve.measure.drift import drift
from optiserve.measure.figures import unit
from optiserve.records.candidate import FlagValue
from optiserve.records.metrics import Metrics
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Comparison, Side
from optiserve.report.walls import pressure_on
from optiserve.report.wording import count, duration, listing, number, setting
from optiserve.store.stored import StoredRun

FEWEST_FOR_P99 = 299
"""With fewer samples, even the slowest one lies under the true p99 more than 1 time in 20."""

_Reading = Callable[[Metrics], float | None]


@dataclass(frozen=True)
class Cell:
    text: str
    order: float | None = None
    """What it sorts by, if it is a number."""
    style: str = ""


@dataclass(frozen=True)
class Row:
    cells: list[Cell]
    style: str = ""


@dataclass(frozen=True)
class Table:
    headers: list[Cell]
    rows: list[Row]
    title: str = ""
    note: str = ""
    warning: str = ""


def _latency(name: str, statistic: str) -> _Reading:
    return lambda metrics: getattr(getattr(metrics, name), statistic, None)


# Label, unit, reading, and whether more is better.
_READINGS: tuple[tuple[str, str, _Reading, bool], ...] = (
    ("Goodput", "req/s", lambda metrics: metrics.goodput, True),
    ("Throughput", "output tok/s", lambda metrics: metrics.output_tokens_per_second, True),
    ("TTFT median", "ms", _latency("ttft", "p50"), False),
    ("TTFT p99", "ms", _latency("ttft", "p99"), False),
    ("TPOT median", "ms", _latency("tpot", "p50"), False),
    ("TPOT p99", "ms", _latency("tpot", "p99"), False),
)


def comparison_table(stored: StoredRun, comparison: Comparison, run: str) -> Table | None:
    """The four figures that trade against each other, and the server's own view under them."""
    sides = [side for side in comparison.sides if side.metrics(run)]
    if not sides:
        return None
    searched = any(side.capacity(run) for side in sides)
    rows = []
    for label, units, read, more_is_better in _READINGS:
        values = [side.mean(run, read) for side in sides]
        # At unlike loads, a longer latency inside the SLO is the price of the gain and no loss.
        judged = more_is_better if more_is_better or not searched else None
        cells = [Cell(label), Cell(units, style="unit"), *map(_number, values)]
        rows.append(Row(cells + ([_change(values, judged)] if len(sides) == 2 else [])))
    views = [_server_view(stored, side, run) for side in sides]
    for key in dict.fromkeys(key for view in views for key in view):
        cells = [Cell(key[0]), Cell(key[1], style="unit")]
        cells += [Cell(view.get(key, "n/a"), style="number") for view in views]
        rows.append(Row(cells + [Cell("")] * (len(sides) - 1), "minor"))

    names = [side.name for side in sides] + ["change"] * (len(sides) - 1)
    fewest = min(metrics.succeeded for side in sides for metrics in side.metrics(run))
    return Table(
        [Cell(""), Cell("", style="unit"), *(Cell(name, style="number") for name in names)],
        rows,
        title=run if len(stored.config.benchmark.runs) > 1 else "",
        note=_basis(comparison, sides, searched),
        warning=f"A p99 from {count(fewest, 'request')} says little: it takes {FEWEST_FOR_P99} "
        "to bound one. Raise workload.requests or benchmark.repeats."
        if fewest < FEWEST_FOR_P99
        else "",
    )


def trials_table(stored: StoredRun, comparison: Comparison) -> Table:
    config = stored.config
    tuned = list(config.tune | config.tune_env)
    runs = [run.name for run in config.benchmark.runs]
    own = [
        r
        for r in _READINGS
        if (r[0], config.objectives[0].label, len(runs)) != ("Goodput", "goodput", 1)
    ]
    headers = [Cell("trial", style="number"), Cell("state")]
    headers += [Cell(f"{o.label} {unit(o)}".strip(), style="number") for o in config.objectives]
    headers += [Cell(name, style="setting") for name in tuned]
    for run in runs:
        prefix = f"{run}: " if len(runs) > 1 else ""
        headers += [Cell(f"{prefix}{label} {units}", style="number") for label, units, _, _ in own]
    headers += [Cell("time", style="number"), Cell("reason", style="reason")]

    rows = []
    for result in stored.searched:
        values = result.values or [None] * len(config.objectives)
        cells = [Cell(str(result.number), result.number, "number"), _state(result)]
        cells += [*map(_number, values), *(_setting(stored, result, name) for name in tuned)]
        for metrics in map(result.metrics.get, runs):
            cells += [_number(metrics and read(metrics)) for _, _, read, _ in own]
        cells += [Cell(duration(result.seconds), result.seconds, "number"), _reason(result)]
        is_chosen = comparison.chosen is not None and result is comparison.chosen.result
        rows.append(Row(cells, "chosen" if is_chosen else ""))
    return Table(headers, rows)


def finalists_table(stored: StoredRun) -> Table | None:
    if not stored.reruns:
        return None
    rounds = sorted({rerun.trial.round or 0 for rerun in stored.reruns})
    limit = stored.config.analysis.drift_threshold
    rows = []
    for first in stored.searched:
        again = {r.trial.round: r for r in stored.reruns if r.number == first.number}
        if not again:
            continue
        scores = [rerun.values[0] for rerun in again.values() if rerun.values]
        moved = fmean(scores) / first.score - 1 if scores and first.score else None
        within = max((drift(launch.scores) for launch in (first, *again.values())), key=abs)
        cells = [Cell(str(first.trial)), _score(first), *(_score(again.get(n)) for n in rounds)]
        rows.append(Row([*cells, _drift(moved, limit), _drift(within, limit)]))
    names = ["search", *(f"round {n}" for n in rounds), "reruns against search", "within a launch"]
    return Table(
        [Cell(""), *(Cell(name, style="number") for name in names)],
        rows,
        note=f"The last two columns are drift; it is marked past {limit:.0%}.",
    )


def setup(stored: StoredRun) -> dict[str, list[tuple[str, str]]]:
    """Names and values under headings: all that it takes to judge or repeat the study."""
    config, state = stored.config, stored.state
    study = [("model", config.model), ("SLO", slo_text(config) or "none")]
    study += [(f"run {run.name}", load_text(run)) for run in config.benchmark.runs]
    study += [
        ("maximises" if objective.maximize else "minimises", objective.label)
        for objective in config.objectives
    ]
    study += [
        ("sampler", config.optimization.sampler),
        ("repeats", str(config.benchmark.repeats)),
        ("failed requests allowed", f"{config.benchmark.max_failure_percentage:g}%"),
        ("seed", str(state.seed)),
        ("search ended", state.search_end.reason if state.search_end else "not yet"),
    ]
    defaults = {k: v for k, v in state.effective.items() if config.server.get(k) is None}
    groups = {
        "Study": study,
        "Search space": [
            (name, str(each)) for name, each in (config.tune | config.tune_env).items()
        ],
        "Fixed settings": [(k, setting(v)) for k, v in {**config.server, **config.env}.items()],
        "Effective defaults, as the planner knows them": [
            (name, setting(value)) for name, value in sorted(defaults.items())
        ],
        "Hardware": list(_workers(stored)),
        "Versions": sorted(state.versions.items()),
    }
    return {title: pairs for title, pairs in groups.items() if pairs}


def slo_text(config: StudyConfig) -> str:
    if config.slo is None:
        return ""
    limits = {name: getattr(config.slo, name) for name in ("ttft", "tpot", "e2e")}
    shown = [f"{name.upper()} ≤ {1000 * limit:g} ms" for name, limit in limits.items() if limit]
    return f"{listing(shown)} for {100 * config.slo.attainment:g}% of requests"


def load_text(run: Run) -> str:
    workload = run.workload
    if workload is None:
        options = run.model_dump(mode="json", include={"profile", "constraints", "data", "args"})
        return setting({name: value for name, value in options.items() if value})
    shape = f"{workload.prompt_tokens} tokens in, {workload.output_tokens} out"
    shared = f", {workload.shared_prefix_tokens} shared" if workload.shared_prefix_tokens else ""
    load = "at capacity"
    if workload.rate or workload.concurrency:
        load = f"{workload.rate:g} req/s" if workload.rate else f"{workload.concurrency} streams"
    return f"{workload.dataset or shape}{shared}, {load}"


def _workers(stored: StoredRun) -> Iterator[tuple[str, str]]:
    pretend = "" if stored.state.engine == "vllm" else f"{stored.state.engine} "
    for name, machine in stored.state.machines.items():
        parts = [count(machine.physical_cores, "physical core")] if machine.physical_cores else []
        if machine.gpus:
            memory = machine.gpus[0].memory_total_gib
            parts.insert(0, f"{len(machine.gpus)} x {pretend}{machine.card} ({memory:.0f} GiB)")
        yield name, ", ".join(parts if machine.gpus else ["no GPU", *parts])


def _server_view(stored: StoredRun, side: Side, run: str) -> dict[tuple[str, str], str]:
    view = {}
    if stored.config.slo:
        view["Inside the SLO", ""] = f"{side.mean(run, lambda metrics: metrics.attainment):.1%}"
    if pressure := pressure_on(stored, side, run):
        view["Running at once", "mean"] = number(pressure.running_mean)
        view["KV cache use", "peak"] = f"{pressure.cache_peak:.0%}"
        view["Preemptions", ""] = f"{pressure.preemptions:,}"
        if pressure.hit_rate:
            view["Prefix cache hits", ""] = f"{pressure.hit_rate:.0%}"
    if (server := side.launches[0].server) and server.kv_cache_tokens:
        view["KV cache size", "tokens"] = f"{server.kv_cache_tokens:,}"
    return view


def _basis(comparison: Comparison, shown: Sequence[Side], searched: bool) -> str:
    if all(side.fresh for side in shown):
        launches = " and ".join(str(len(side.launches)) for side in shown)
        sentences = [f"Means over {launches} fresh launches."]
    else:
        sentences = ["From the search, whose best score is biased upward."]
    if searched and len(shown) == 2:
        sentences.append("Each ran at its own capacity, so the latencies are at unlike loads.")
    for side in comparison.sides:
        if failure := next((launch.failure for launch in side.launches if launch.failure), None):
            sentences.append(f"{side.name.capitalize()}: {failure}.")
    return " ".join(sentences)


def _number(value: float | None) -> Cell:
    return Cell("" if value is None else number(value), value, "number")


def _change(values: Sequence[float | None], more_is_better: bool | None) -> Cell:
    before, after = values
    if not before or after is None:
        return Cell("")
    change = after / before - 1
    judged = more_is_better is not None and abs(change) >= 0.02
    style = ("good" if (change > 0) == more_is_better else "bad") if judged else ""
    return Cell(f"{change:+.1%}", change, f"number {style}")


def _drift(change: float | None, limit: float) -> Cell:
    if change is None:
        return Cell("")
    return Cell(f"{change:+.1%}", change, "number bad" if abs(change) > limit else "number")


def _score(launch: TrialResult | None) -> Cell:
    if launch and launch.failure:
        return Cell(launch.failure.kind.replace("_", " "), style="number bad")
    return _number(launch.score if launch else None)


def _state(result: TrialResult) -> Cell:
    words = ["baseline"] * result.trial.is_baseline + [result.state] * bool(result.failure)
    return Cell(", ".join(words) or "complete", style=result.state)


def _setting(stored: StoredRun, result: TrialResult, name: str) -> Cell:
    """A value that the trial did not tune is shown dimmed."""
    config = stored.config
    own: dict[str, FlagValue] = {**result.candidate.params, **result.candidate.env}
    value = {**stored.state.effective, **config.server, **config.env, **own}.get(name)
    style = "setting" if name in own else "setting dim"
    return Cell(setting(value), value if is_number(value) else None, style)


def _reason(result: TrialResult) -> Cell:
    reasons = [str(result.failure)] if result.failure else []
    return Cell(" ".join([*reasons, *result.warnings]), style="reason")
