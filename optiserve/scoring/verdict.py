"""From the finalists' fresh reruns to the study's answer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from optiserve.config.study import StudyConfig
from optiserve.records.failure import FailureKind
from optiserve.records.notices import (
    VerdictNote,
)
from optiserve.records.trial import TrialResult
from optiserve.records.verdict import Verdict
from optiserve.scoring.drift import drift_in_planned_rounds, find_drift
from optiserve.scoring.figures import unit
from optiserve.scoring.gain import Gain, gains
from optiserve.scoring.quality import check_output, lossy_differences

SMALLEST_GAIN = 0.01
"""Less than this is not worth a changed deployment, however sure it is."""
_SERVED_WHOLE = 0.99
"""At this attainment of a fixed rate, there is no goodput left to gain."""


def best_of(config: StudyConfig, results: Sequence[TrialResult]) -> TrialResult | None:
    """Return the complete trial with the best first objective. The earlier one wins a tie."""
    sign = 1 if config.objectives[0].maximize else -1
    complete = [result for result in results if result.state == "complete"]
    return max(complete, key=lambda r: (sign * r.values[0], -r.number), default=None)


def decide(
    config: StudyConfig, searched: Sequence[TrialResult], reruns: Sequence[TrialResult]
) -> Verdict:
    """Return the verdict on a search, whose results include the baseline's, and its reruns.

    Scores of the search only name a trial when there are no reruns, and then prove nothing.
    """
    lossy = {result.number: lossy_differences(config, result.candidate) for result in searched}
    reruns = [rerun for rerun in reruns if not rerun.out_of_time]
    if any(not rerun.trial.is_baseline for rerun in reruns):
        verdict = _from_reruns(config, searched, reruns, lossy)
    else:
        verdict = _from_search(config, searched)

    notices, winner = list(verdict.notices), verdict.winner
    if winner is not None and (changes := lossy.get(winner)):
        facts = {"trial": winner, "changes": changes}
        if check := check_output(_baseline_launches(reruns), _launches(reruns, winner)):
            notices.append(VerdictNote.OUTPUT_CHECK_PASSED(**facts, evidence=check.evidence))
        elif config.quality.prompts or config.quality.command:
            notices.append(VerdictNote.OUTPUT_CHECK_MISSED(**facts))
        else:
            notices.append(VerdictNote.ACCURACY_UNTESTED(**facts))
    drifts = find_drift(searched, reruns, config.analysis.drift_threshold)
    if drifts := drifts or drift_in_planned_rounds(config, searched, reruns):
        varies = any(
            run.workload and not run.workload.fixed_lengths for run in config.benchmark.runs
        )
        note = VerdictNote.DRIFT_OR_SAMPLE if varies else VerdictNote.DRIFT
        notices.append(note(drifts="; ".join(drifts)))
    if _baseline_serves_all(config, searched):
        notices.append(VerdictNote.BASELINE_SERVES_ALL())
    if not config.engine.capabilities.measures:
        notices.append(VerdictNote.NOT_MEASURED(engine=config.engine.kind))
    return replace(verdict, notices=notices)


def _from_search(config: StudyConfig, searched: Sequence[TrialResult]) -> Verdict:
    best = best_of(config, searched)
    if best is None:
        return Verdict("no_result", None, _why_nothing(searched))
    unrivalled = not any(r.state == "complete" for r in searched if r is not best)
    if best.trial.is_baseline and unrivalled and config.analysis.finalist_validation:
        cause = "no tuned trial held" if len(searched) > 1 else "no tuned trial was run"
        if len(searched) > 1 and all(r.out_of_time for r in searched if r is not best):
            cause = "no tuned trial ended inside the budget"
        return Verdict("keep_baseline", best.number, f"Keep the baseline: {cause}.")
    return Verdict(
        "inconclusive",
        best.number,
        f"Inconclusive: {best.trial} scored best, but no fresh rerun confirmed it, "
        "and the best score of a search is biased upward.",
    )


def _from_reruns(
    config: StudyConfig,
    searched: Sequence[TrialResult],
    reruns: Sequence[TrialResult],
    lossy: Mapping[int, Sequence[str]],
) -> Verdict:
    control = _baseline_launches(reruns)
    numbers = list(dict.fromkeys(r.number for r in reruns if not r.trial.is_baseline))
    held: dict[int, list[float]] = {}
    notices = []
    for number in numbers:
        launches = _launches(reruns, number)
        if objection := _objection(launches, control if lossy.get(number) else None):
            notices.append(VerdictNote.CANNOT_WIN(trial=number, objection=objection))
        else:
            held[number] = _scores(launches)

    baseline = next((result for result in searched if result.trial.is_baseline), None)
    if baseline is None or not _scores(control):
        verdict = _without_control(config, held, baseline, control)
    elif not held:
        summary = "Keep the baseline: no finalist held when it was launched afresh."
        verdict = Verdict("keep_baseline", baseline.number, summary)
    else:
        best = gains(_scores(control), held, config.objectives[0].maximize, len(numbers))[0]
        verdict = _from_gain(config, best, baseline.number)
        # A baseline on the edge of a limit may be kept, but not one that broke under the load.
        broken = next((r for r in control if r.state == "pruned" and not _missed_limit(r)), None)
        if broken and verdict.winner == baseline.number:
            summary = (
                f"Inconclusive: trial {best.finalist} scored about as the baseline or worse, but "
                f"it held in every round, and the baseline did not in round {broken.trial.round}."
            )
            verdict = Verdict("inconclusive", best.finalist, summary, best.estimate, best.interval)
    if _scores(control):
        left_out = VerdictNote.BASELINE_LEFT_OUT
        notices += [
            left_out(round=r.trial.round, failure=str(r.failure)) for r in control if r.failure
        ]
    return replace(verdict, notices=notices)


def _objection(
    launches: Sequence[TrialResult], control: Sequence[TrialResult] | None
) -> str | None:
    """Return why a finalist cannot win, if so. Its output is checked if `control` is given."""
    for launch in launches:
        if launch.state == "pruned":
            return f"in round {launch.trial.round}, {launch.failure}"
    if not _scores(launches):
        return f"it could not be measured again ({launches[-1].failure})"
    check = None if control is None else check_output(control, launches)
    if check and not check.passed:
        return f"it failed the output check: {check.evidence}"
    return None


def _without_control(
    config: StudyConfig,
    held: Mapping[int, Sequence[float]],
    baseline: TrialResult | None,
    control: Sequence[TrialResult],
) -> Verdict:
    if not held:
        summary = "No result: nothing held when it was launched afresh. Loosen the load or the SLO."
        return Verdict("no_result", None, summary)
    pick = max if config.objectives[0].maximize else min
    winner = pick(held, key=lambda number: fmean(held[number]))
    if baseline is None:
        summary = f"Inconclusive: trial {winner} is the best finalist, with no baseline to beat."
        return Verdict("inconclusive", winner, summary)
    # A baseline that held once may only be on the edge, and a machine's fault says nothing of it.
    pruned = [launch for launch in control or [baseline] if launch.state == "pruned"]
    if pruned and baseline.state != "complete":
        summary = f"Trial {winner} is better: it holds, and the baseline does not"
        return Verdict("better", winner, f"{summary} ({pruned[-1].failure}).")
    return Verdict(
        "inconclusive",
        winner,
        f"Inconclusive: trial {winner} holds, but the baseline gave no fresh score to compare "
        f"({(control or [baseline])[-1].failure}).",
    )


def _from_gain(config: StudyConfig, gain: Gain, baseline: int) -> Verdict:
    objective = config.objectives[0]
    effect = f"{gain.estimate:+.1%} on {objective.label}"
    if not objective.maximize:
        # "+200% on" a latency would read as three times slower.
        change = f"{1 / (1 + gain.estimate):.3g} times the baseline's {objective.label}"
        effect = f"{change}, a gain of {gain.estimate:+.1%}"
    if gain.interval is None:
        summary = (
            f"Inconclusive: trial {gain.finalist} measured {effect}, "
            "but one round of reruns gives no interval."
        )
        winner = gain.finalist if gain.estimate > 0 else baseline
        return Verdict("inconclusive", winner, summary, gain.estimate)

    low, high = gain.interval
    effect += f" (95% interval {low:+.1%} to {high:+.1%})"
    if gain.estimate < SMALLEST_GAIN:
        summary = f"Keep the baseline: the best finalist, trial {gain.finalist}, measured {effect}."
        return Verdict("keep_baseline", baseline, summary, gain.estimate, gain.interval)
    if low > 0:
        summary = f"Trial {gain.finalist} is better than the baseline: {effect}."
        return Verdict("better", gain.finalist, summary, gain.estimate, gain.interval)
    summary = (
        f"Inconclusive: trial {gain.finalist} measured {effect}, which noise could explain; "
        "more analysis.finalist_validation.rounds would tell."
    )
    return Verdict("inconclusive", gain.finalist, summary, gain.estimate, gain.interval)


def _why_nothing(searched: Sequence[TrialResult]) -> str:
    near = [result for result in searched if result.violations]
    if near:
        closest = min(near, key=lambda result: result.excess)
        return (
            f"No result: nothing met the limits. Closest was {closest.trial} ({closest.failure})."
        )
    failures = [result.failure for result in searched if result.failure]
    if not failures:
        return "No result: no trial was run."
    kind, count = Counter(failure.kind for failure in failures).most_common(1)[0]
    example = next(failure for failure in failures if failure.kind is kind)
    if kind is FailureKind.MISSED_SLO:
        return f"No result: {example.message}."
    return f"No result: {count} of {len(searched)} trials ended with {example}"


def _baseline_serves_all(config: StudyConfig, searched: Sequence[TrialResult]) -> bool:
    baseline = next((r for r in searched if r.trial.is_baseline and r.state == "complete"), None)
    if baseline is None or config.benchmark.searches_load or config.slo is None:
        return False
    # A latency, or goodput for each GPU or watt, can still improve at a rate that is served whole.
    if unit(config.objectives[0]) not in ("req/s", "tok/s"):
        return False
    tops = [
        max(repeat.levels, key=lambda level: level.rate or 0.0)
        for repeat in baseline.repeats
        if repeat.kind == "scored"
    ]
    return all(level.rate and level.metrics.attainment >= _SERVED_WHOLE for level in tops)


def _missed_limit(launch: TrialResult) -> bool:
    limits = (FailureKind.MISSED_SLO, FailureKind.BROKE_CONSTRAINT)
    return launch.failure is not None and launch.failure.kind in limits


def _launches(reruns: Sequence[TrialResult], number: int) -> list[TrialResult]:
    return [rerun for rerun in reruns if rerun.number == number]


def _baseline_launches(reruns: Sequence[TrialResult]) -> list[TrialResult]:
    return [rerun for rerun in reruns if rerun.trial.is_baseline]


def _scores(launches: Sequence[TrialResult]) -> list[float]:
    return [launch.values[0] for launch in launches if launch.state == "complete"]
