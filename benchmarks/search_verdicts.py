"""How often whole studies crown noise, and how often they find and cover a true gain."""

from benchmarks.search_figures import judged, share
from benchmarks.search_tables import NOISE
from optiserve.commands.replay import Replay
from optiserve.engines.replay.table import Row, Table

SIDE = 3
GAIN = 0.10


def verdicts(studies: int) -> None:
    """Nine configurations. The gain is in one row alone, so no neighbour hints at it."""
    equal = Replay(_table(None), noise=NOISE)
    crowned = sum(equal.run(seed).verdict.outcome == "better" for seed in range(studies))
    rare = judged(crowned <= 0.05 * studies, "at most 5%")
    print(f"  all equal, `better` declared: {share(crowned, studies)}  {rare}")

    replays = {row: Replay(_table(row), noise=NOISE) for row in range(1, SIDE**2)}
    found = covered = 0
    for seed in range(studies):
        row = 1 + seed % len(replays)
        run = replays[row].run(studies + seed)
        named = run.winner is not None and run.winner.index == row
        found += named and run.verdict.outcome == "better"
        low, high = run.verdict.gain_interval or (0.0, 0.0)
        covered += named and low <= GAIN <= high
    for label, count in (("found", found), ("covered by the 95% interval", covered)):
        often = judged(count >= 0.9 * studies, "at least 90%")
        print(f"  a true {GAIN:.0%} gain, {label}: {share(count, studies)}  {often}")


def _table(better: int | None) -> Table:
    rows = [
        Row(i, {"a": i // SIDE, "b": i % SIDE}, 100 * (1 + GAIN * (i == better)))
        for i in range(SIDE**2)
    ]
    return Table(["a", "b"], rows, [])
