"""Optuna's own TPE, Gaussian process and NSGA-II."""

import warnings
from collections.abc import Iterator

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from optiserve.search.axis import Axis
from optiserve.search.history import History
from optiserve.search.samplers.sampler import Sampler
from optiserve.search.space import Point, Space

_LOG_STEPS = 256
"""Optuna sees a logarithmic axis as this many evenly spaced integers."""
_TRIES = {"tpe": 2, "gp": 1, "nsga2": 1}
_NEARBY_POINTS = 128
"""The suggestions to ask for, and the nearby points that stand in if those are all passed over."""
_GENERATIONS, _POPULATION_RANGE, _ASSUMED_TRIALS = 4, (6, 50), 40
"""NSGA-II's population is sized to give this many generations, also if no trials are set."""
_MOST_MUTATION = 0.15
"""NSGA-II's default of one mutation a child is mostly random search on two or three settings."""


class OptunaBuiltinSampler(Sampler):
    """A sampler that asks one of Optuna's own, on a study made in memory from the history.

    The stored study would mislead them. There a crash is PRUNED, which the Gaussian process and
    NSGA-II ignore; here it is COMPLETE, worst on every objective and infeasible. Here too, ordered
    values are evenly spaced integers, and a repeated suggestion leaves no trace.
    """

    def __init__(self, space: Space, name: str, trials: int | None) -> None:
        super().__init__(space)
        self._name = name
        self._population = int(
            np.clip((trials or _ASSUMED_TRIALS) // _GENERATIONS, *_POPULATION_RANGE)
        )
        self._distributions = {str(i): _distribution(axis) for i, axis in enumerate(space.axes)}

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        sampler = self._sampler(int(rng.integers(2**31)))
        study = optuna.create_study(
            sampler=sampler, directions=["maximize"] * len(history.maximize)
        )
        study.add_trials(self._trials(history, rng))
        for _ in range(_TRIES[self._name]):
            trial = study.ask(self._distributions)
            point = self._point([trial.params[name] for name in self._distributions])
            if self._space.rows is not None:
                break
            yield point
            study.tell(trial, state=TrialState.FAIL)
        yield from self._space.around(point, rng, _NEARBY_POINTS)

    def _sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            if self._name == "tpe":
                return optuna.samplers.TPESampler(seed=seed)
            if self._name == "gp":
                return optuna.samplers.GPSampler(seed=seed)
            mutation = min(1 / len(self._distributions), _MOST_MUTATION)
            return optuna.samplers.NSGAIISampler(
                seed=seed, population_size=self._population, mutation_prob=mutation
            )

    def _trials(self, history: History, rng: np.random.Generator) -> Iterator[FrozenTrial]:
        scored = history.scored
        utilities = history.utilities(scored)
        worst = utilities.min(axis=0) if scored else np.zeros(len(history.maximize))
        values = dict(zip(scored, utilities, strict=True))
        limited = not all(seen.feasible for seen in history.observations)
        for seen in history.observations:
            if np.isnan(seen.x).any():
                continue
            excess = seen.violation if seen.violation is not None else -1.0
            yield optuna.trial.create_trial(
                values=values.get(seen, worst).tolist(),
                params=self._params(seen.x, rng),
                distributions=self._distributions,
                constraints={"limits": 1.0 if seen.crashed else np.tanh(excess)} if limited else {},
                # All trials count as one generation, so the parents are the best so far.
                system_attrs={"NSGAIISampler:generation": 0},
            )
        for x in self._space.coordinates(list(history.running.values())):
            yield optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=self._params(x, rng),
                distributions=self._distributions,
            )

    def _params(self, x: np.ndarray, rng: np.random.Generator) -> dict[str, int]:
        """Return the parameters at `x`. An inactive or unlisted choice is drawn, to favour none."""
        steps = [
            round(min(max(place, 0), 1) * (_steps(axis) - 1))
            if axis.ordered
            else int(place if 0 <= place < axis.size else rng.integers(axis.size))
            for axis, place in zip(self._space.axes, x.tolist(), strict=True)
        ]
        return dict(zip(self._distributions, steps, strict=True))

    def _point(self, steps: list[int]) -> Point:
        return self._space.conditioned(
            [
                int(axis.indices_at(np.array([step / (_LOG_STEPS - 1)]))[0]) if axis.log else step
                for axis, step in zip(self._space.axes, steps, strict=True)
            ]
        )


def _steps(axis: Axis) -> int:
    return _LOG_STEPS if axis.log else axis.size


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.ordered:
        return IntDistribution(0, _steps(axis) - 1)
    return CategoricalDistribution(range(axis.size))
