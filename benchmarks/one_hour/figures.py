"""The lines of items 1 and 2: each figure with its 95% interval, and its target."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.one_hour.ours import Answer
from benchmarks.one_hour.references import References
from benchmarks.one_hour.studies import Study
from benchmarks.search_figures import judged, mean, share
from optiserve.records.candidate import BASELINE

_ESTIMATE_FACTOR = 1.5
_MOST_DRIVER_SHARE = 0.05
_NEAR_BEST, _NEAR_REFERENCE = 0.03, 0.05
USUALLY, RARELY = 0.9, 0.05
"""The share of studies in which a good thing must happen, and in which a bad one may."""


@dataclass(frozen=True)
class Checked:
    """An answer against the references. An error is None if no capacity was stated."""

    shortfall: float
    pick_error: float | None
    baseline_error: float | None
    true_gain: float | None
    covers: bool | None
    """This is None if the verdict has no interval."""

    @classmethod
    def of(cls, answer: Answer, references: References) -> "Checked":
        pairs = (answer.stated_pick, answer.pick), (answer.stated_baseline, BASELINE)
        pick, baseline = (
            stated / truth - 1 if stated and (truth := references.capacity(candidate)) else None
            for stated, candidate in pairs
        )
        gain = references.gain(answer.finalist) if answer.finalist else None
        span = answer.verdict.gain_interval
        covers = None if span is None or gain is None else span[0] <= gain <= span[1]
        return cls(references.shortfall(answer.pick), pick, baseline, gain, covers)


def show_cost(study: Study, budget: str | None, answers: Sequence[Answer]) -> None:
    minutes = [each.gpu_minutes for each in answers]
    most = None if budget else study.most_minutes
    target = judged(fmean(minutes) <= most, f"at most {most:g}") if most else ""
    show("GPU-minutes", f"{mean([minutes])}, at most {max(minutes):.0f}  {target}")
    show("launches", mean([[len(each.launches) for each in answers]]))
    show("end with reruns", at_least([each.has_reruns for each in answers], 1 if budget else 0))
    ratios = [(each.estimated_minutes or 0.0) / each.gpu_minutes for each in answers]
    is_near = 1 / _ESTIMATE_FACTOR <= fmean(ratios) <= _ESTIMATE_FACTOR
    target = judged(is_near, f"within a factor of {_ESTIMATE_FACTOR:g}")
    show("estimate over cost", f"{mean([ratios])}, {min(ratios):.2f} to {max(ratios):.2f} {target}")
    shares = [each.driver_share for each in answers]
    target = judged(fmean(shares) < _MOST_DRIVER_SHARE, f"under {100 * _MOST_DRIVER_SHARE:g}")
    show("driver's CPU, % of the study", f"{mean([[100 * each for each in shares]])}  {target}")


def show_accuracy(checked: Sequence[Checked]) -> None:
    near = [each.shortfall <= _NEAR_BEST for each in checked]
    show("pick's shortfall, %", mean([[100 * each.shortfall for each in checked]]))
    show(f"pick within {_NEAR_BEST:.0%} of the best", at_least(near, USUALLY))
    for name, errors in (
        ("pick", [each.pick_error for each in checked]),
        ("baseline", [each.baseline_error for each in checked]),
    ):
        near = [error is not None and abs(error) <= _NEAR_REFERENCE for error in errors]
        stated = [error for error in errors if error is not None]
        span = f"  errors {min(stated):+.1%} to {max(stated):+.1%}" if stated else ""
        show(f"{name}'s capacity within {_NEAR_REFERENCE:.0%}", at_least(near, USUALLY) + span)
    show_coverage(checked)


def show_coverage(checked: Sequence[Checked]) -> None:
    covers = [each.covers for each in checked if each.covers is not None]
    without = len(checked) - len(covers)
    note = f"  {without} gave no interval" if without else ""
    show("gain's interval covers the truth", (at_least(covers, USUALLY) if covers else "") + note)


def at_least(events: Sequence[bool], least: float) -> str:
    target = f"  {judged(fmean(events) >= least, f'at least {least:.0%}')}" if least else ""
    return share(sum(events), len(events)) + target


def at_most(events: Sequence[bool], most: float) -> str:
    target = judged(fmean(events) <= most, f"at most {most:.0%}")
    return f"{share(sum(events), len(events))}  {target}"


def show(label: str, text: str) -> None:
    print(f"    {label:34} {text.strip()}", flush=True)
