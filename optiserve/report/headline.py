"""The report's first screen: the decision, what changed, and what the server then carries."""

from collections.abc import Iterator
from dataclasses import dataclass

from optiserve.records.verdict import Verdict
from optiserve.report.comparison import Comparison, Side, mean
from optiserve.report.effects import setting_effects
from optiserve.report.finding import Effect
from optiserve.report.wording import number, setting
from optiserve.store.stored import StoredRun


@dataclass(frozen=True)
class Change:
    name: str
    before: str
    after: str
    is_default: bool
    """Whether `before` is vLLM's default, and not the study's own value."""
    effect: Effect


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    unit: str
    detail: str


@dataclass(frozen=True)
class Scale:
    """The gain's interval on an axis that includes zero, as percentages of its width."""

    zero: float
    low: float
    gain: float
    high: float


def decision(stored: StoredRun, comparison: Comparison) -> str:
    state, chosen = stored.state, comparison.chosen
    if state.verdict is None:
        stage = {"running": "Not finished", "interrupted": "Interrupted"}.get(
            state.status, "Failed"
        )
        return f"{stage}: no verdict"
    if state.verdict.outcome == "better" and chosen:
        return f"{chosen.name.capitalize()} beats the baseline"
    titles = {"keep_baseline": "Keep the baseline", "no_result": "No result"}
    return titles.get(state.verdict.outcome, "Inconclusive")


def gain_scale(verdict: Verdict | None) -> Scale | None:
    if verdict is None or verdict.gain is None or verdict.gain_interval is None:
        return None
    low, high = verdict.gain_interval
    left, right = min(low, 0.0), max(high, 0.0)
    return Scale(*(4 + 92 * (x - left) / (right - left or 1) for x in (0, low, verdict.gain, high)))


def changes(stored: StoredRun, side: Side) -> list[Change]:
    """Its tuned values, but for those that the baseline has too."""
    config, candidate = stored.config, side.result.candidate
    given = {**config.server, **config.env}
    # A setting may have mattered between two other values, and not in this change.
    effects: dict[str, Effect] = {
        effect.name: effect.verdict
        for effect in setting_effects(stored)
        if effect.verdict != "mattered" or side.result.number in effect.helped
    }
    found = []
    for name, value in {**candidate.params, **candidate.env}.items():
        default = stored.state.effective.get(name) if given.get(name) is None else None
        before = given.get(name) if default is None else default
        if setting(before) != setting(default if value is None else value):
            shown = setting(before), setting(value)
            found.append(Change(name, *shown, default is not None, effects.get(name, "undecided")))
    return sorted(found, key=lambda change: change.effect != "mattered")


def tiles(stored: StoredRun, comparison: Comparison) -> list[Tile]:
    """For the trial to deploy, each beside the baseline's figure."""
    chosen, baseline = comparison.chosen, comparison.baseline
    if chosen is None:
        return []
    found = []
    runs = stored.config.benchmark.runs
    for run in runs:
        before = {}
        if baseline and baseline.result is not chosen.result:
            before = {label: value for label, value, _ in _figures(stored, baseline, run.name)}
        for label, value, unit in _figures(stored, chosen, run.name):
            detail = f"baseline {number(before[label])}" if label in before else ""
            title = f"{label}, {run.name}" if len(runs) > 1 else label
            found.append(Tile(title, number(value), unit, detail))
    return found


def _figures(stored: StoredRun, side: Side, run: str) -> Iterator[tuple[str, float, str]]:
    tokens = side.mean(run, lambda metrics: metrics.output_tokens_per_second)
    goodput = side.mean(run, lambda metrics: metrics.goodput)
    if not tokens or goodput is None:
        return
    if capacity := side.capacity(run):
        on = f" on {side.gpus} GPUs" if side.gpus > 1 else ""
        yield "Capacity at the SLO", capacity, f"req/s{on}"
    else:
        yield f"{'Goodput' if stored.config.slo else 'Served'} at the tested load", goodput, "req/s"
    yield "Output throughput", tokens, "tokens/s"
    if (price := stored.config.hardware.price_per_gpu_hour) is not None:
        cost = price * side.gpus / (3600 * tokens) * 1e6
        yield f"Cost at {price:g} a GPU-hour", cost, "per 1M output tokens"
    if watts := mean(repeat.gpu.watts for repeat in side.repeats(run) if repeat.gpu):
        yield "GPU energy", watts / (3600 * tokens) * 1e6, "Wh per 1M output tokens"
