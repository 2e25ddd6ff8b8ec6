"""Other tuners' search strategies over a table, at the replay engine's prices and noise."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from optiserve.config.dimension import is_number
from optiserve.engines.replay.engine import LAUNCH_SECONDS, REPEAT_SECONDS
from optiserve.engines.replay.table import Row, Table


@dataclass(frozen=True)
class Peer:
    name: str
    tpe: bool
    repeats: int

    @property
    def trial_seconds(self) -> float:
        return LAUNCH_SECONDS + self.repeats * REPEAT_SECONDS


TPE_4 = Peer("TPE, 4 repeats", True, 4)
TPE_1 = Peer("TPE, 1 repeat", True, 1)
RANDOM_4 = Peer("random, 4 repeats", False, 4)
RANDOM_1 = Peer("random, 1 repeat", False, 1)
PEERS = (TPE_4, TPE_1, RANDOM_4, RANDOM_1)


@dataclass(frozen=True)
class PeerTrial:
    row: Row
    observed: float | None
    seconds: float


class Choices:
    """A table as unordered choices, which is how the peers hand a list of values to Optuna."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.distributions: dict[str, BaseDistribution] = {}
        columns, ordered = [], []
        for name in table.params:
            cells = [row.settings.get(name) for row in table.rows]
            numbers = [cell for cell in cells if is_number(cell)]
            ordered.append(len(numbers) == len(cells))
            keys = np.array(numbers if ordered[-1] else [json.dumps(cell) for cell in cells])
            values, indices = np.unique(keys, return_inverse=True)
            self.distributions[name] = CategoricalDistribution(range(len(values)))
            columns.append(indices)
        self.indices = np.stack(columns, axis=1)
        self._ordered = np.array(ordered)
        self._spans = np.maximum(self.indices.max(axis=0), 1)

    def nearest(self, wanted: dict[str, int], untried: list[int]) -> int:
        """The peers would launch a repeat again or fall back on grid order; this is kinder."""
        gaps = (self.indices[untried] - [wanted[name] for name in self.table.params]) / self._spans
        return untried[int(np.argmin(np.where(self._ordered, gaps**2, gaps != 0).sum(axis=1)))]


def peer_trials(peer: Peer, choices: Choices, seed: int, noise: float) -> Iterator[PeerTrial]:
    """The baseline, then every other row in the order that the strategy asks for them."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows = choices.table.rows
    rng = np.random.default_rng([seed, peer.repeats])
    untried = (1 + rng.permutation(len(rows) - 1)).tolist()
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    position = 0
    while True:
        row = rows[position]
        observed, seconds = None, LAUNCH_SECONDS
        if row.score is not None:
            level = row.score * math.exp(rng.normal(0, noise / 2))
            observed = level * float(np.exp(rng.normal(0, noise, peer.repeats)).mean())
            seconds = peer.trial_seconds
        yield PeerTrial(row, observed, seconds)
        if not untried:
            return
        if peer.tpe:
            _tell(study, choices, position, observed)
            asked = study.ask(choices.distributions)
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
            position = choices.nearest(asked.params, untried)
        else:
            position = untried[0]
        untried.remove(position)


def _tell(study: optuna.Study, choices: Choices, position: int, observed: float | None) -> None:
    """TPE hears of the row that was launched, the baseline too, and of a crash as pruned."""
    states = optuna.trial.TrialState
    study.add_trial(
        optuna.trial.create_trial(
            state=states.PRUNED if observed is None else states.COMPLETE,
            value=observed,
            params=dict(zip(choices.table.params, choices.indices[position].tolist(), strict=True)),
            distributions=choices.distributions,
        )
    )
