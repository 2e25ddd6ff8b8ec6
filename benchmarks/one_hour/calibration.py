"""A flag effect that gives a wanted gain in capacity, as the references measure it."""

import math

from benchmarks.one_hour.hidden import FLAG, FLAG_ON
from benchmarks.one_hour.references import PRECISION, References
from benchmarks.one_hour.studies import Study
from optiserve.records.candidate import Candidate

FLAGGED = Candidate({FLAG: FLAG_ON})
_MOST_ROUNDS = 8


def with_gain(study: Study, gain: float) -> Study:
    """Return the study with an effect by which the flag alone gains so much over the baseline."""
    effect = -gain
    for _ in range(_MOST_ROUNDS):
        changed = study.with_flag_effect(round(effect, 4))
        found = References(changed).gain(FLAGGED)
        if abs(found - gain) <= PRECISION / 2:
            return changed
        effect *= math.log1p(gain) / math.log1p(found)
    raise RuntimeError(f"No effect of {FLAG} gave {study.name} a gain of {gain:.0%}.")
