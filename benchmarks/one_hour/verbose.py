"""One study's run in a line, for debugging."""

from benchmarks.one_hour.figures import Checked
from benchmarks.one_hour.ours import Answer
from benchmarks.one_hour.references import References
from optiserve.records.candidate import Candidate

_SHORT_NAMES = {
    "max-num-seqs": "seqs",
    "max-num-batched-tokens": "tokens",
    "performance-mode": "mode",
}


def line(answer: Answer, references: References, *, every_reference: bool) -> str:
    checked, verdict = Checked.of(answer, references), answer.verdict
    low, high = verdict.gain_interval or (None, None)
    parts = [
        f"seed {answer.seed}: {answer.gpu_minutes:.0f} min, {verdict.outcome}, "
        f"pick [{_short(answer.pick)}] {checked.shortfall:.1%} short, "
        f"errors {_signed(checked.pick_error)} and {_signed(checked.baseline_error)} (baseline), "
        f"gain {_signed(verdict.gain)} ({_signed(low)} to {_signed(high)}) "
        f"truly {_signed(checked.true_gain)}"
    ]
    for each in answer.launches:
        stated = "none" if each.stated is None else f"{each.stated:.4g}"
        truth = f" truly {references.capacity(each.candidate):.4g}" if every_reference else ""
        cost = f"{each.loads} loads, {each.gpu_minutes:.1f} min"
        parts.append(f"{each.label} [{_short(each.candidate)}] {stated}{truth}, {cost}")
    return " | ".join(parts)


def _short(candidate: Candidate) -> str:
    return " ".join(f"{_SHORT_NAMES.get(flag, flag)}={x}" for flag, x in candidate.params.items())


def _signed(share: float | None) -> str:
    return "none" if share is None else f"{share:+.1%}"
