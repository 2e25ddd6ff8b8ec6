"""The report's tables, as plain text for the template to escape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.config.dimension import is_number
from optiserve.records.candidate import FlagValue
from optiserve.records.metrics import Metrics
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import Comparison, Side, mean
from optiserve.report.notices import describe
from optiserve.report.pressure import pressure_on
from optiserve.report.wording import count, duration, number, setting
from optiserve.scoring.drift import drift
from optiserve.scoring.figures import unit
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
    ("Output", "tok/s", lambda metrics: metrics.output_tokens_per_second, True),
    ("TTFT median", "ms", _latency("ttft", "p50"), False),
    ("TTFT p99", "ms", _latency("ttft", "p99"), False),
    ("TPOT median", "ms", _latency("tpot", "p50"), False),
    ("TPOT p99", "ms", _latency("tpot", "p99"), False),
)


def comparison_tables(stored: StoredRun, comparison: Comparison, run: str) -> list[Table]:
    """The four figures that trade against each other, and then the server's own view."""
    sides = [side for side in comparison.sides if side.metrics(run)]
    if not sides:
        return []
    searched = any(side.capacity(run) for side in sides)
    rows = []
    for label, units, read, more_is_better in _READINGS:
        values = [side.mean(run, read) for side in sides]
        # At unlike loads, a longer latency inside the SLO is the price of the gain and no loss.
        judged = more_is_better if more_is_better or not searched else None
        cells = [Cell(label), Cell(units, style="unit"), *map(_number, values)]
        rows.append(Row(cells + ([_change(values, judged)] if len(sides) == 2 else [])))
    if stored.config.slo:
        shares = (side.mean(run, lambda metrics: metrics.attainment) for side in sides)
        cells = [Cell(f"{share:.1%}", style="number") for share in shares]
        rows.append(Row([Cell("Inside the SLO"), Cell(""), *cells, *[Cell("")] * (len(sides) - 1)]))
    headers = [Cell(""), Cell(""), *(Cell(side.name, style="number") for side in sides)]
    suffix = f", {run}" if len(stored.config.benchmark.runs) > 1 else ""
    fewest = min(metrics.succeeded for side in sides for metrics in side.metrics(run))
    too_few = (
        f"A p99 from {count(fewest, 'request')} says little: it takes {FEWEST_FOR_P99} to bound "
        "one. Raise workload.requests or benchmark.repeats."
    )
    client = Table(
        headers + [Cell("change", style="number")] * (len(sides) - 1),
        rows,
        title=f"As the client saw it{suffix}",
        note=_basis(comparison, sides, searched),
        warning=too_few if fewest < FEWEST_FOR_P99 else "",
    )
    views = [_server_view(stored, side, run) for side in sides]
    rows = [
        Row(
            [Cell(label), Cell(units, style="unit")]
            + [Cell(view.get((label, units), "n/a"), style="number") for view in views]
        )
        for label, units in dict.fromkeys(key for view in views for key in view)
    ]
    return [client, Table(headers, rows, f"Inside the server{suffix}")] if rows else [client]


def trials_table(stored: StoredRun, comparison: Comparison) -> Table:
    config = stored.config
    tuned = list(config.tune | config.tune_env)
    runs = [run.name for run in config.benchmark.runs]
    score_is_goodput = config.objectives[0].label == "goodput" and len(runs) == 1
    own = _READINGS[1:] if score_is_goodput else _READINGS
    headers = [Cell("trial", style="number"), Cell("state")]
    headers += [Cell(f"{o.label} {unit(o)}".strip(), style="number") for o in config.objectives]
    headers += [Cell(name, style="setting") for name in tuned]
    for run in runs:
        prefix = f"{run}: " if len(runs) > 1 else ""
        headers += [Cell(f"{prefix}{label} {units}", style="number") for label, units, *_ in own]
    headers += [Cell("time", style="number"), Cell("reason", style="reason")]

    rows = []
    for result in stored.searched:
        values: Sequence[float | None] = result.values or [None for _ in config.objectives]
        cells = [Cell(str(result.number), result.number, "number"), _state(result)]
        cells += [*map(_number, values), *(_setting(stored, result, name) for name in tuned)]
        for metrics in map(result.metrics.get, runs):
            cells += [_number(read(metrics) if metrics else None) for _, _, read, _ in own]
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
    names = [
        "search",
        *(f"round\N{NO-BREAK SPACE}{n}" for n in rounds),
        "since search",
        "in a launch",
    ]
    return Table(
        [Cell(""), *(Cell(name, style="number") for name in names)],
        rows,
        note=f"The last two columns are drift, marked past {limit:.0%}: the rounds' mean against "
        f"the search, and the most that one launch moved across its repeats.",
    )


def _server_view(stored: StoredRun, side: Side, run: str) -> dict[tuple[str, str], str]:
    view = {}
    if pressure := pressure_on(stored, side, run):
        view["Running at once", "mean"] = f"{pressure.running_mean:,.1f}"
        view["Waiting", "mean"] = f"{pressure.waiting_mean:,.1f}"
        view["Tokens in a step", "mean"] = number(pressure.step_tokens)
        view["KV cache use", "peak"] = f"{pressure.cache_peak:.0%}"
        view["Preemptions", ""] = f"{pressure.preemptions:,}"
        if pressure.hit_rate:
            view["Prefix cache hits", ""] = f"{pressure.hit_rate:.0%}"
    if (server := side.launches[0].server) and server.kv_cache_tokens:
        view["KV cache size", "tokens"] = f"{server.kv_cache_tokens:,}"
    usage = [repeat.gpu for repeat in side.repeats(run) if repeat.gpu]
    if (busy := mean(each.utilization_mean for each in usage)) is not None:
        view["GPU busy", "mean"] = f"{busy:.0%}"
    if watts := mean(each.watts for each in usage):
        view["GPU power", "W"] = number(watts)
    return view


def _basis(comparison: Comparison, shown: Sequence[Side], searched: bool) -> str:
    if all(side.fresh for side in shown):
        launches = count(sum(len(side.launches) for side in shown), "fresh launch")
        sentences = [f"Means by launch, from {launches}."]
    else:
        sentences = ["From the search, whose best score is biased upward."]
    if searched and len(shown) == 2:
        sentences.append("Each ran at its own capacity, so the latencies are at unlike loads.")
    for side in comparison.sides:
        if failure := next((launch.failure for launch in side.launches if launch.failure), None):
            sentences.append(f"{side.phrase.capitalize()}: {failure}.")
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
    return Cell(f"{change:+.1%}" if change < 1 else f"{change:+,.0%}", change, f"number {style}")


def _drift(change: float | None, limit: float) -> Cell:
    if change is None:
        return Cell("")
    return Cell(f"{change:+.1%}", change, "number bad" if abs(change) > limit else "number")


def _score(launch: TrialResult | None) -> Cell:
    if launch and launch.failure:
        return Cell(launch.failure.kind.label, style="number bad")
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
    return Cell(" ".join([*reasons, *map(describe, result.warnings)]), style="reason")
