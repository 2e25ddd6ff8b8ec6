"""The output check: does a finalist still say what the baseline says?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from optiserve.config.study import StudyConfig
from optiserve.flags.equality import changed
from optiserve.flags.lossy import lossy_changes
from optiserve.records.candidate import Candidate
from optiserve.records.measurement import Completion
from optiserve.records.trial import TrialResult

# Batching alone changes logits a little, so the limit starts from the baseline's distance to
# itself. The allowance on top is the share of next-token probability that may move.
SELF_FACTOR = 2.0
ALLOWANCE = 0.10


@dataclass(frozen=True)
class Agreement:
    distance: float
    """The next-token probability that moved, from 0 to 1, averaged by prompt."""
    same_tokens: float
    """The share of greedy tokens before the two outputs part."""


@dataclass(frozen=True)
class OutputCheck:
    passed: bool
    evidence: str


def lossy_differences(config: StudyConfig, candidate: Candidate) -> list[str]:
    """Return the flags and variables that may make a candidate's output unlike the baseline's."""
    if not config.engine.capabilities.has_model:
        return []
    launch = config.launch(candidate)
    # Variables choose kernels among other things, and nothing is known of any of them.
    return lossy_changes(config.server, launch.settings) + changed(config.env, launch.env)


def agreement(reference: Sequence[Completion], other: Sequence[Completion]) -> Agreement:
    """Compare two outputs up to the first token that differs, past which their contexts do."""
    distances, shares = [], []
    for ours, theirs in zip(reference, other, strict=True):
        pairs = list(zip(ours.tokens, theirs.tokens, strict=False))
        common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        positions = zip(ours.top_logprobs[: common + 1], theirs.top_logprobs, strict=False)
        moved = [_total_variation(a, b) for a, b in positions]
        distances.append(fmean(moved) if moved else float(ours.text != theirs.text))
        longest = max(len(ours.tokens), len(theirs.tokens))
        shares.append(common / longest if longest else 1.0)
    return Agreement(fmean(distances), fmean(shares))


def check_output(
    baseline: Sequence[TrialResult], finalist: Sequence[TrialResult]
) -> OutputCheck | None:
    """Judge a finalist's output against the baseline's. Return None if none was sampled."""
    checks = []
    references = [launch.completions for launch in baseline if launch.completions]
    outputs = [launch.completions for launch in finalist if launch.completions]
    if references and outputs:
        own = max((agreement(references[0], again).distance for again in references), default=0.0)
        worst = max((agreement(references[0], o) for o in outputs), key=lambda a: a.distance)
        limit = SELF_FACTOR * own + ALLOWANCE
        checks.append(
            OutputCheck(
                worst.distance <= limit,
                f"on {len(references[0])} prompts {worst.distance:.1%} of next-token probability "
                f"moved (the baseline against itself {own:.1%}, limit {limit:.1%}) and "
                f"{worst.same_tokens:.0%} of greedy tokens matched",
            )
        )
    for launch in finalist:
        if launch.evaluation is not None:
            status = launch.evaluation.exit_status
            last_line = launch.evaluation.output.strip().rpartition("\n")[2][:200]
            said = f" ({last_line})" if last_line else ""
            checks.append(OutputCheck(status == 0, f"quality.command exited with {status}{said}"))
    if not checks:
        return None
    return OutputCheck(all(c.passed for c in checks), "; ".join(c.evidence for c in checks))


def _total_variation(a: Mapping[str, float], b: Mapping[str, float]) -> float:
    """Return the distance over the listed tokens, with all the others counted as one."""
    p = {token: math.exp(logprob) for token, logprob in a.items()}
    q = {token: math.exp(logprob) for token, logprob in b.items()}
    listed = sum(abs(p.get(token, 0.0) - q.get(token, 0.0)) for token in p.keys() | q.keys())
    distance = (listed + abs(sum(p.values()) - sum(q.values()))) / 2
    # A model whose logits are not numbers is as far off as a model can be.
    return distance if math.isfinite(distance) else 1.0
