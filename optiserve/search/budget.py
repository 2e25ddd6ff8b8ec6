"""How long the rest of a study will take, and what its budget leaves room for."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from optiserve.config.study import StudyConfig
from optiserve.records.trial import TrialResult

SAFETY = 1.1
"""Estimates are raised by this factor: a round that does not fit costs the verdict its interval."""
FINALISTS_SHARE = 0.6
"""Rather than give more of a budget than this to reruns, fewer finalists are rerun."""
SEARCH_SHARE = 0.7
"""The share of a budget that the finalists typically leave, on which racing looks ahead."""
LOADS_IN_A_BUDGET = 45
"""A study needs a dozen launches and fifteen loads, which may take a third of its time."""


def trials_affordable(config: StudyConfig, results: Iterable[TrialResult], launches: int) -> float:
    """Return how many more trials the search's share buys, at the pace of its `launches` so far."""
    budget = config.optimization.budget
    now = max((result.started + result.seconds for result in results), default=0.0)
    return launches * (SEARCH_SHARE * budget / now - 1) if budget and now else math.inf


class Budget:
    """The split of `optimization.budget` between the search and the reruns, at this run's pace.

    `searched` and `now` give the search's results and the study's clock whenever they are called.
    """

    def __init__(
        self,
        config: StudyConfig,
        workers: int,
        searched: Callable[[], Sequence[TrialResult]],
        now: Callable[[], float],
    ) -> None:
        self._config = config
        self._workers = workers
        self._searched = searched
        self._now = now
        self._budget = config.optimization.budget or math.inf
        self._validation = config.analysis.finalist_validation

    @property
    def load_seconds(self) -> float | None:
        """How long each load of a capacity search may be."""
        return None if math.isinf(self._budget) else self._budget / LOADS_IN_A_BUDGET

    def has_room_for_trial(self) -> bool:
        """Return whether a whole trial fits before the time that is kept for the finalists."""
        if math.isinf(self._budget):
            return True
        return self._now() + self._whole_trial() + self._reserve() <= self._budget

    def has_room_for(self, launches: Sequence[TrialResult], rounds: int = 1) -> bool:
        """Return whether these trials can all be rerun `rounds` times inside the budget."""
        return self._now() + rounds * sum(map(self._rerun, launches)) <= self._budget

    def has_room_to_start(self, launch: TrialResult) -> bool:
        """Return whether its server would at least be up. A rerun may beat its estimate."""
        return self._now() + (launch.server.seconds if launch.server else 0) < self._budget

    def budget_for(self, launches: Sequence[TrialResult], trials: int = 0) -> float:
        """Return the least budget for so many more trials, and all rounds of these reruns."""
        rounds = self._validation.rounds if self._validation else 0
        ahead = trials * self._whole_trial() + rounds * self.reruns_left(launches)
        return self._now() + SAFETY * ahead

    def search_left(self, trials: int | None) -> float | None:
        """Return the seconds to the end of the study, with `trials` still to finish."""
        launched = [result.seconds for result in self._searched() if result.launched]
        estimate = self._budget - self._now()
        if launched and trials is not None:
            searching = math.ceil(trials / self._workers) * fmean(launched)
            estimate = min(estimate, searching + self._reserve() / SAFETY)
        return None if math.isinf(estimate) else max(0.0, estimate)

    def reruns_left(self, launches: Sequence[TrialResult]) -> float:
        """Return the seconds that one rerun of each of these trials will take."""
        return sum(map(self._rerun, launches))

    def _whole_trials(self) -> list[TrialResult]:
        launched = [result for result in self._searched() if result.launched]
        return [result for result in launched if result.state == "complete"] or launched

    def _whole_trial(self) -> float:
        return fmean([result.seconds for result in self._whole_trials()] or [0.0])

    def _rerun(self, result: TrialResult) -> float:
        """Return a rerun's seconds: those of the trial, with as many repeats as a finalist gets."""
        scored = [repeat.seconds for repeat in result.repeats if repeat.kind == "scored"]
        if not scored or self._validation is None:
            return result.seconds
        wanted = self._validation.repeats * len(self._config.benchmark.runs)
        return result.seconds + (wanted - len(scored)) * fmean(scored)

    def _reserve(self) -> float:
        """Return the seconds that are kept for the reruns."""
        if self._validation is None or not self._whole_trials():
            return 0.0
        rerun = SAFETY * fmean(map(self._rerun, self._whole_trials()))
        # On a cluster, a finalist that another node found needs a launch to warm its compile cache.
        starts = [result.server.seconds for result in self._whole_trials() if result.server]
        spread = self._workers > 1 and self._config.execution.mode == "cluster"
        warming = fmean(starts) if starts and spread else 0.0
        baseline = int(self._config.baseline.enabled)
        for finalists in range(self._validation.top_k, 0, -1):
            reserve = self._validation.rounds * (finalists + baseline) * rerun + finalists * warming
            if reserve <= FINALISTS_SHARE * self._budget:
                return reserve
        # One finalist is worth its share as long as a single tuned trial can run beside it.
        fits = reserve + (1 + baseline) * self._whole_trial() <= self._budget
        return reserve if fits else 0.0
