"""The product's loop against the peers' strategies, over tables whose best row is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from benchmarks.search_figures import BySeed, mean, ratio
from benchmarks.search_peers import PEERS, RANDOM_4, TPE_1, TPE_4, Choices, Peer, peer_trials
from optiserve.commands.replay import Replay
from optiserve.engines.replay.engine import LAUNCH_SECONDS, REPEAT_SECONDS
from optiserve.engines.replay.table import Row, Table
from optiserve.records.trial import TrialResult
from optiserve.study.observer import Observer

NOISE = 0.02
NEAR = 0.02
BUDGET = 120 * 60.0


@dataclass(frozen=True)
class Cost:
    """Up to and including the first launch of a row that is truly near the best."""

    launches: int
    minutes: float
    arrived: bool = True


class Contest:
    def __init__(self, tables: Mapping[str, Table], seeds: int, trials: int | None = None) -> None:
        """Without `trials`, our search may go on through every row, as the peers do."""
        self._trials = trials
        self._tables = tables
        self._seeds = range(seeds)
        self._peers: dict[tuple[Peer, str], list[tuple[Cost, float]]] = {}
        self._cold: dict[str, list[Cost]] = {}

    def first_arrival(self) -> None:
        names = list(self._tables)
        ours = [self._ours(name) for name in names]
        peers = {p: [[cost for cost, _ in self._peer(p, name)] for name in names] for p in PEERS}
        print(f"  {'':20}{'launches':26}GPU-minutes")
        for label, costs in {"optiserve": ours, **{p.name: c for p, c in peers.items()}}.items():
            print(f"  {label:20}{mean(_launches(costs)):26}{mean(_minutes(costs))}")
        slower = ratio(_minutes(peers[TPE_4]), _minutes(ours), least=3)
        print(f"  GPU time, {TPE_4.name} over ours: {slower}")
        for peer in (TPE_4, TPE_1, RANDOM_4):
            more = ratio(_launches(peers[peer]), _launches(ours), least=1.5)
            print(f"  launches, {peer.name} over ours: {more}")
        print(f"  our seeds that stopped before they got there: {_misses(ours)}")
        for name, own, theirs in zip(names, _minutes(ours), _minutes(peers[TPE_4]), strict=True):
            print(f"    {name:26}{fmean(own):6.1f} GPU-minutes, {TPE_4.name}{fmean(theirs):7.1f}")

    def recommendation(self) -> None:
        ours = []
        for table in self._tables.values():
            replay = Replay(table, budget=BUDGET, noise=NOISE)
            runs = [replay.run(seed) for seed in self._seeds]
            if any(sum(launch.seconds for launch in run.launches) > BUDGET for run in runs):
                raise SystemExit("A study overran its budget.")
            ours.append([_shortfall(table, run.winner) for run in runs])
        print(f"  {'':20}{'% short of the best':24}{'plain mean':12}ours over theirs")
        print(f"  {'optiserve':20}{mean(ours):24}{fmean(map(fmean, ours)):.2f}")
        for peer in PEERS:
            theirs = [[short for _, short in self._peer(peer, name)] for name in self._tables]
            figures = f"{mean(theirs):24}{fmean(map(fmean, theirs)):<12.2f}"
            print(f"  {peer.name:20}{figures}{ratio(ours, theirs, most=0.5)}")

    def warm_start(self) -> None:
        """Seeds take turns through all the other tables that have the same settings."""
        others = {
            name: [t for t in self._tables.values() if t is not table and t.params == table.params]
            for name, table in self._tables.items()
        }
        names = [name for name in self._tables if others[name]]
        if not names:
            print("  No two tables share their settings.")
            return
        warm = [self._warmed(name, others[name]) for name in names]
        misled = [self._warmed(name, [_reversed(t) for t in others[name]]) for name in names]
        cold = _minutes([self._ours(name) for name in names])
        tpe = _minutes([[cost for cost, _ in self._peer(TPE_4, name)] for name in names])
        print(f"  GPU-minutes over {len(names)} tables")
        rows = {"warm": _minutes(warm), "misled": _minutes(misled), "cold": cold, TPE_4.name: tpe}
        for label, minutes in rows.items():
            print(f"  {label:20}{mean(minutes)}")
        print(f"  {TPE_4.name} over warm: {ratio(tpe, rows['warm'], least=5)}")
        print(f"  misled over cold: {ratio(rows['misled'], cold, most=1.3)}")
        print(f"  our seeds that stopped before they got there: {_misses([*warm, *misled])}")

    def _ours(self, name: str) -> list[Cost]:
        if name not in self._cold:
            table = self._tables[name]
            replay = Replay(table, trials=self._trials or len(table.rows), noise=NOISE)
            self._cold[name] = [_first_arrival(replay, table, seed) for seed in self._seeds]
        return self._cold[name]

    def _warmed(self, name: str, sources: Sequence[Table]) -> list[Cost]:
        table = self._tables[name]
        replays = [
            Replay(table, trials=self._trials or len(table.rows), noise=NOISE, warm_start=[source])
            for source in sources
        ]
        return [_first_arrival(replays[s % len(replays)], table, s) for s in self._seeds]

    def _peer(self, peer: Peer, name: str) -> list[tuple[Cost, float]]:
        if (peer, name) not in self._peers:
            choices = Choices(self._tables[name])
            self._peers[peer, name] = [_run_peer(peer, choices, seed) for seed in self._seeds]
        return self._peers[peer, name]


class _Arrived(Exception):
    """Ends a study whose further course would not change its cost."""


class _Meter(Observer):
    def __init__(self, replay: Replay, table: Table) -> None:
        self._replay = replay
        self._table = table
        self.launches = 0
        self.seconds = 0.0

    def finished(self, result: TrialResult) -> None:
        launch = self._replay.launch(result)
        if not launch.finalist:
            self.launches += 1
            self.seconds += launch.seconds
            if _shortfall(self._table, launch.row) <= 100 * NEAR:
                raise _Arrived


def _first_arrival(replay: Replay, table: Table, seed: int) -> Cost:
    """A study that stops short is charged as if it had gone on through every remaining row."""
    meter = _Meter(replay, table)
    try:
        replay.run(seed, meter)
    except _Arrived:
        return Cost(meter.launches, meter.seconds / 60)
    rest = (len(table.rows) - meter.launches) * (LAUNCH_SECONDS + REPEAT_SECONDS)
    return Cost(len(table.rows), (meter.seconds + rest) / 60, arrived=False)


def _run_peer(peer: Peer, choices: Choices, seed: int) -> tuple[Cost, float]:
    """Its cost, and the shortfall of its best observed row when the budget ran out."""
    cost, seconds, pick, best = None, 0.0, None, 0.0
    for launches, trial in enumerate(peer_trials(peer, choices, seed, NOISE), start=1):
        seconds += trial.seconds
        if seconds <= BUDGET and trial.observed is not None and trial.observed > best:
            pick, best = trial.row, trial.observed
        if cost is None and _shortfall(choices.table, trial.row) <= 100 * NEAR:
            cost = Cost(launches, seconds / 60)
        if cost is not None and seconds >= BUDGET:
            break
    assert cost is not None, "a peer goes on until it has tried every row"
    return cost, _shortfall(choices.table, pick)


def _shortfall(table: Table, row: Row | None) -> float:
    """In percent of the best row's true score."""
    best = max(other.score or 0.0 for other in table.rows)
    return 100 * (1 - ((row.score or 0.0) if row else 0.0) / best)


def _reversed(table: Table) -> Table:
    scores = [row.score for row in table.rows if row.score is not None]
    mirror = min(scores) + max(scores)
    rows = [replace(row, score=row.score and mirror - row.score) for row in table.rows]
    return replace(table, rows=rows)


def _launches(costs: Sequence[Sequence[Cost]]) -> BySeed:
    return [[cost.launches for cost in table] for table in costs]


def _minutes(costs: Sequence[Sequence[Cost]]) -> BySeed:
    return [[cost.minutes for cost in table] for table in costs]


def _misses(costs: Sequence[Sequence[Cost]]) -> int:
    return sum(not cost.arrived for table in costs for cost in table)
