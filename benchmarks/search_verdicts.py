"""How often whole studies crown noise, find and cover a true gain, and report a drift."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.search_figures import judged, share
from benchmarks.search_tables import NOISE
from optiserve.commands.replay import Replay, Replayed
from optiserve.engines.replay.table import Row, Table
from optiserve.records.notices import VerdictNote
from optiserve.records.trial import Trial
from optiserve.study.observer import Observer

SIDE = 3
GAIN = 0.10
HIGH_NOISE = 0.06
DRIFT = 0.10
SLIDE_LAUNCHES = 12
"""A steady drift is complete after so many launches, which is about a whole study's."""


def verdicts(studies: int) -> None:
    """Nine configurations. The gain is in one row alone, so no neighbour hints at it."""
    equal = Replay(_table(None), noise=NOISE)
    ties = [equal.run(seed) for seed in range(studies)]
    crowned = sum(run.verdict.outcome == "better" for run in ties)
    rare = judged(crowned <= 0.05 * studies, "at most 5%")
    print(f"  all equal, `better` declared: {share(crowned, studies)}  {rare}")

    replays = {row: Replay(_table(row), noise=NOISE) for row in range(1, SIDE**2)}
    wins, found, covered = [], 0, 0
    for seed in range(studies):
        row = 1 + seed % len(replays)
        wins.append(run := replays[row].run(studies + seed))
        named = run.winner is not None and run.winner.index == row
        found += named and run.verdict.outcome == "better"
        low, high = run.verdict.gain_interval or (0.0, 0.0)
        covered += named and low <= GAIN <= high
    for label, count in (("found", found), ("covered by the 95% interval", covered)):
        often = judged(count >= 0.9 * studies, "at least 90%")
        print(f"  a true {GAIN:.0%} gain, {label}: {share(count, studies)}  {often}")
    print(f"  reruns a study: {_reruns(ties):.1f} if all equal, {_reruns(wins):.1f} with the gain")
    _false_drift(NOISE, [*ties, *wins])
    _drifts(max(studies // 4, 1))


class _SlowingMachine(Observer):
    """Loses `DRIFT` of its speed, steadily or at once when the reruns begin."""

    def __init__(self, steadily: bool) -> None:
        self._steadily = steadily
        self._launches = 0
        self._lost = 0.0

    def started(self, worker: str, trial: Trial) -> None:
        steady = min(self._launches / SLIDE_LAUNCHES, 1.0)
        self._lost = DRIFT * (steady if self._steadily else trial.round is not None)
        self._launches += 1

    def speed(self) -> float:
        return 1 - self._lost


def _drifts(studies: int) -> None:
    """Half of the studies have the gain. In the others the finalists are picked by luck alone."""
    tables = [_table(None), _table(SIDE**2 // 2)]
    noisy = [Replay(table, noise=HIGH_NOISE) for table in tables]
    _false_drift(HIGH_NOISE, [noisy[seed % 2].run(seed) for seed in range(2 * studies)])
    replays = [Replay(table, noise=NOISE) for table in tables]
    for label, steadily in (("when the reruns begin", False), ("steadily", True)):
        machines = [_SlowingMachine(steadily) for _ in range(studies)]
        runs = [replays[seed % 2].run(seed, one, one.speed) for seed, one in enumerate(machines)]
        print(f"  {DRIFT:.0%} slower {label}, drift reported: {share(_alarms(runs), studies)}")


def _false_drift(noise: float, runs: Sequence[Replayed]) -> None:
    alarms = _alarms(runs)
    rare = judged(alarms <= 0.05 * len(runs), "at most 5%")
    print(f"  no drift at {noise:.0%} noise, one reported: {share(alarms, len(runs))}  {rare}")


def _alarms(runs: Sequence[Replayed]) -> int:
    return sum(any(n.kind is VerdictNote.DRIFT for n in run.verdict.notices) for run in runs)


def _reruns(runs: Sequence[Replayed]) -> float:
    return fmean(sum(launch.finalist for launch in run.launches) for run in runs)


def _table(better: int | None) -> Table:
    rows = [
        Row(i, {"a": i // SIDE, "b": i % SIDE}, 100 * (1 + GAIN * (i == better)))
        for i in range(SIDE**2)
    ]
    return Table(["a", "b"], rows, [])
