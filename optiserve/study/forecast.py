"""Any candidate's score, from the simulator as it was fitted to the study's first trial."""

import math
from dataclasses import replace

from optiserve.records.candidate import Candidate
from optiserve.records.fit import ServerModel
from optiserve.records.trial import TrialResult
from optiserve.scoring.reading import Capacity, Expectation, capacity_of
from optiserve.simulation.fitting import scaled
from optiserve.study.context import Context
from optiserve.study.planner_predictor import PlannerPredictor


class FittedForecast:
    """The search's `Forecast` for a study whose runs are all scored at their capacity."""

    def __init__(self, context: Context, predictor: PlannerPredictor) -> None:
        self._context = context
        self._predictor = predictor
        self._anchor: TrialResult | None = None
        self._near: dict[str, Capacity] = {}
        """For each run, the best capacity so far. Others are sought from there, on one load."""
        self._rates: dict[tuple[str, ServerModel], float] = {}
        self._scores: dict[str, float] = {}

    @property
    def is_ready(self) -> bool:
        runs = self._context.traffic.keys()
        fitted = (each for each in self._context.run.searched if each.estimates.keys() >= runs)
        self._anchor = self._anchor or next(fitted, None)
        return self._anchor is not None

    @property
    def trusted_flags(self) -> frozenset[str]:
        return self._predictor.trusted_flags

    def score(self, candidate: Candidate) -> float:
        if candidate.key not in self._scores:
            self._scores[candidate.key] = self._score(candidate)
        return self._scores[candidate.key]

    def cost(self, candidate: Candidate) -> float:
        return self._context.config.launch(candidate).gpus

    def _score(self, candidate: Candidate) -> float:
        config = self._context.config
        assert self._anchor is not None and self._anchor.server is not None
        launch = config.launch(candidate)
        if (server := self._predictor.unlaunched(launch, self._anchor.server)) is None:
            return 0.0
        rates = [self._rate(run, server) for run in self._context.traffic]
        gpus = launch.gpus if config.objectives[0].metric.startswith("goodput_per") else 1
        return math.pow(math.prod(rates), 1 / len(rates)) / gpus

    def _rate(self, run: str, server: ServerModel) -> float:
        if (run, server) not in self._rates:
            assert self._anchor is not None
            estimate, context = self._anchor.estimates[run], self._context
            study = context.config, context.traffic[run]
            if run not in self._near:
                own = Expectation.of(estimate)
                self._near[run] = capacity_of(*study, estimate.fit, estimate.seed, own, rough=True)
            fit = replace(estimate.fit, server=scaled(server, estimate.fit.factors))
            found = capacity_of(*study, fit, estimate.seed, self._near[run], rough=True)
            self._rates[run, server] = found.rate
            if found.rate > (near := self._near[run]).rate:
                # As many stay in flight, so that the load keeps its size.
                latency = near.in_flight / found.rate
                self._near[run] = replace(near, rate=found.rate, latency=latency)
        return self._rates[run, server]
