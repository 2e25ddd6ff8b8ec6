"""How far each tuned setting moves the score, with an interval, so that a claim has support.

Trials that differ in one setting alone are the best evidence. An adaptive search leaves few of
those, and then all trials are fitted with one additive model of the log score.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from optiserve.config.dimension import Dimension, is_number
from optiserve.records.candidate import FlagValue
from optiserve.records.failure import FailureKind
from optiserve.records.trial import TrialResult
from optiserve.report.finding import Effect
from optiserve.report.wording import setting
from optiserve.store.stored import StoredRun

Floats: TypeAlias = NDArray[np.float64]

SMALLEST_EFFECT = 0.02
LARGEST_NON_EFFECT = 0.05
"""A setting did not move anything if even the top of its interval lies under this."""
_MOST_LEVELS = 6
_BINS = 3
_FEWEST_DEGREES = 4
_CERTAIN = (FailureKind.CANNOT_FIT, FailureKind.OUT_OF_MEMORY, FailureKind.INVALID_ARGUMENT)


@dataclass(frozen=True)
class Contrast:
    """A setting's best value against its worst. 0.1 is 10% better."""

    best: str
    worst: str
    size: float
    low: float
    high: float
    """No two of its values lie further apart than this."""
    trials: int
    matched: bool
    """Whether it rests on trials that differ in nothing else."""


@dataclass(frozen=True)
class SettingEffect:
    name: str
    verdict: Effect
    values: list[str]
    """Those that have a score."""
    contrast: Contrast | None = None
    fatal: str | None = None
    """A value with which no trial held, and why."""


@dataclass(frozen=True)
class _Noise:
    """The variance of one launch's log score."""

    variance: float
    degrees: int


def setting_effects(stored: StoredRun) -> list[SettingEffect]:
    """One for each tuned flag and variable that has two or more values, the largest first."""
    config = stored.config
    space = {name: d for name, d in (config.tune | config.tune_env).items() if d.size > 1 or d.when}
    tried = [r for r in stored.searched if r.state != "failed" and not _is_duplicate(r)]
    columns = {name: [_value(stored, r, name, space[name]) for r in tried] for name in space}
    study = _Trials(tried, columns, config.objectives[0].maximize, _noise(stored))
    effects = [study.effect(name, space) for name in space]
    return sorted(effects, key=lambda e: -e.contrast.size if e.contrast else math.inf)


class _Trials:
    def __init__(
        self,
        results: Sequence[TrialResult],
        columns: dict[str, list[FlagValue]],
        maximize: bool,
        noise: _Noise | None,
    ) -> None:
        self._results = results
        self._noise = noise
        self._values = {name: [setting(v) for v in column] for name, column in columns.items()}
        self._logs = {
            row: math.log(result.score) * (1 if maximize else -1)
            for row, result in enumerate(results)
            if result.score and result.score > 0
        }
        self._levels = {name: _levels(column, list(self._logs)) for name, column in columns.items()}

    def effect(self, name: str, space: dict[str, Dimension]) -> SettingEffect:
        # A setting that exists only under this one is part of its effect.
        others = [other for other in space if other != name and name not in space[other].when]
        rows = [
            row
            for row, result in enumerate(self._results)
            if not space[name].when or name in result.candidate.params | result.candidate.env
        ]
        groups: dict[tuple[str, ...], list[int]] = {}
        for row in rows:
            groups.setdefault(tuple(self._values[other][row] for other in others), []).append(row)
        scored = [row for row in rows if row in self._logs]
        values = list(dict.fromkeys(self._levels[name][row] for row in scored))
        found = [
            self._matched(name, list(groups.values()), values),
            self._fitted(name, scored, others),
        ]
        contrast = min(filter(None, found), key=lambda c: c.high - c.low, default=None)
        mixed = [g for g in groups.values() if 0 < sum(row in self._logs for row in g) < len(g)]
        effect = SettingEffect(name, "undecided", values, contrast, self._fatal(name, mixed))
        if effect.fatal or (contrast and contrast.low > 0 and contrast.size >= SMALLEST_EFFECT):
            return replace(effect, verdict="mattered")
        if contrast and contrast.high < LARGEST_NON_EFFECT and not mixed:
            return replace(effect, verdict="no_effect")
        return effect

    def _fatal(self, name: str, mixed: list[list[int]]) -> str | None:
        """A value that never held, where a trial that differs in nothing else did."""
        column = self._values[name]
        held = {column[row] for row in self._logs}
        lost = [row for group in mixed for row in group if column[row] not in held]
        times = Counter(column[row] for row in lost)
        for row in lost:
            failure = self._results[row].failure
            if failure and (times[column[row]] > 1 or failure.kind in _CERTAIN):
                return f"no trial held with {column[row]} ({failure.kind.replace('_', ' ')})"
        return None

    def _matched(self, name: str, groups: list[list[int]], values: list[str]) -> Contrast | None:
        levels = self._levels[name]
        groups = [[row for row in group if row in self._logs] for group in groups]
        groups = [group for group in groups if len({levels[row] for row in group}) > 1]
        if {levels[row] for group in groups for row in group} != set(values) or not groups:
            return None
        blocks = [_indicators([levels[row] for row in group], values) for group in groups]
        logs = [np.array([self._logs[row] for row in group]) for group in groups]
        design = np.vstack([block - block.mean(axis=0) for block in blocks])
        scores = np.concatenate([log - log.mean() for log in logs])
        return self._contrast(design, scores, values, absorbed=len(groups))

    def _fitted(self, name: str, rows: list[int], others: list[str]) -> Contrast | None:
        columns = [[self._levels[each][row] for row in rows] for each in (name, *others)]
        values = list(dict.fromkeys(columns[0]))
        if len(values) < 2:
            return None
        design = np.hstack([_indicators(column, list(dict.fromkeys(column))) for column in columns])
        return self._contrast(design, np.array([self._logs[row] for row in rows]), values, 0)

    def _contrast(
        self, design: Floats, scores: Floats, values: list[str], absorbed: int
    ) -> Contrast | None:
        """Least squares. The first columns stand for `values`; `absorbed` means were taken out."""
        inverse = np.linalg.pinv(design, rcond=1e-9)
        fit = inverse @ scores
        residuals = scores - design @ fit
        leverage = np.einsum("ij,ji->i", design, inverse)
        degrees = len(scores) - absorbed - round(float(leverage.sum()))
        variance = float(residuals @ residuals) / degrees if degrees > 0 else 0.0
        # What the model leaves unexplained is noise and interaction; launches show noise alone.
        if (
            absorbed
            and self._noise
            and (degrees < _FEWEST_DEGREES or self._noise.variance > variance)
        ):
            variance = max(variance, self._noise.variance)
            degrees += self._noise.degrees
        if degrees < (2 if absorbed else _FEWEST_DEGREES):
            return None
        # An ill-fitting model errs unevenly, which the sandwich estimate (HC3) allows for.
        uneven = (residuals / np.maximum(1 - leverage, 0.05)) ** 2
        pairs = list(itertools.combinations(range(len(values)), 2))
        critical = float(stdtrit(degrees, 1 - 0.025 / len(pairs) / len(self._values)))
        found = []
        for a, b in pairs:
            weights = inverse[a] - inverse[b]
            seen = weights @ design
            if not math.isclose(seen[a] - seen[b], 2, abs_tol=1e-6):
                return None  # the trials never part this setting from another
            error = math.sqrt(max(variance * weights @ weights, weights**2 @ uneven))
            best, worst = (a, b) if fit[a] >= fit[b] else (b, a)
            found.append((float(fit[best] - fit[worst]), critical * error, best, worst))
        size, margin, best, worst = max(found, key=lambda f: (f[0] > f[1], f[0]))
        high = max(size + margin for size, margin, _, _ in found)
        return Contrast(
            values[best],
            values[worst],
            *(math.expm1(min(log, 50)) for log in (size, size - margin, high)),
            trials=len(scores),
            matched=bool(absorbed),
        )


def _is_duplicate(result: TrialResult) -> bool:
    return result.failure is not None and result.failure.kind is FailureKind.DUPLICATE


def _value(stored: StoredRun, result: TrialResult, name: str, dimension: Dimension) -> FlagValue:
    """As the study's own list spells it, so that the baseline's default meets its like."""
    config = stored.config
    given = config.settings(result.candidate) | config.environment(result.candidate)
    value = given.get(name)
    if value is None:
        value = stored.state.effective.get(name)
    index = dimension.index(value)
    return value if index is None else dimension.value(index)


def _levels(column: list[FlagValue], rows: list[int]) -> dict[int, str]:
    """Each row's value, or its third of the range where the values are many."""
    numbers = sorted(value for row in rows if is_number(value := column[row]))
    names: dict[float, str] = {}
    if len(set(numbers)) > _MOST_LEVELS:
        bins: dict[int, list[float]] = {}
        for value in dict.fromkeys(numbers):
            bins.setdefault(_BINS * numbers.index(value) // len(numbers), []).append(value)
        for part in bins.values():
            label = f"{part[0]} to {part[-1]}" if len(part) > 1 else f"{part[0]}"
            names |= dict.fromkeys(part, label)
    return {
        row: names[value] if is_number(value := column[row]) and names else setting(value)
        for row in rows
    }


def _indicators(column: list[str], values: list[str]) -> Floats:
    return np.array([[cell == value for value in values] for cell in column], dtype=float)


def _noise(stored: StoredRun) -> _Noise | None:
    """From configurations that were launched more than once, or failing that from repeats.

    One repeat scatters more than a launch's mean does, which leaves room for what a launch adds.
    """
    launches: dict[int, list[float]] = {}
    for result in (*stored.searched, *stored.reruns):
        if result.score:
            launches.setdefault(result.number, []).append(result.score)
    for samples in (list(launches.values()), [result.scores for result in stored.searched]):
        logs = [np.log(sample) for sample in samples if len(sample) > 1 and min(sample) > 0]
        degrees = sum(len(log) - 1 for log in logs)
        if degrees >= _FEWEST_DEGREES:
            return _Noise(sum(float(log.var()) * len(log) for log in logs) / degrees, degrees)
    return None
