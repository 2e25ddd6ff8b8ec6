"""The `auto` sampler as the search uses it: `AutoSampler`, asked through an Optuna study."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from optiserve.records.notices import Notice, StopReason
from optiserve.search.acquisition import Acquisition
from optiserve.search.history import History
from optiserve.search.priors import Prior
from optiserve.search.samplers.auto import OBSERVED, AutoSampler
from optiserve.search.samplers.encoding import Encoding
from optiserve.search.samplers.sampler import Sampler
from optiserve.search.space import Point, Space

_OBSERVED_FIELDS = ("x", "scores", "complete", "crashed", "launched", "error")
_ENDGAME, _TRIALS_FOR_A_GAIN, _MOST_GAINS = 18, 4, 6
"""Racing counts on the next trial's gain once for every 4 trials left beyond 18, up to 6 times."""
_NO_PROGRESS, _NEGLIGIBLE_GAIN, _RECENT_PROPOSALS = 0.005, 0.0002, 3
"""The search may stop if no recent trial gained 0.5%, and no recent proposal expected 0.02%."""
_PATIENCE, _PATIENCE_FOR_A_SETTING, _PATIENCE_DIVISOR = 10, 2, 3
"""The recent trials number 10, or 2 for each setting, or a third of all: whichever is most."""


class DefaultSampler(AutoSampler, Sampler):
    """An `AutoSampler` with priors, and with a study of its own in memory that follows the history.

    The stored study is not asked, as a proposal that is passed over would use a number there.
    """

    def __init__(self, space: Space, priors: Sequence[Prior], maximize: Sequence[bool]) -> None:
        AutoSampler.__init__(self, {})
        Sampler.__init__(self, space)
        self._encoding = Encoding(space)
        self._acquisition = Acquisition(space, priors)
        directions = [StudyDirection.MAXIMIZE if up else StudyDirection.MINIMIZE for up in maximize]
        self._study = optuna.create_study(sampler=self, directions=directions)
        self._observed = 0
        """How many of the history's observations the study holds."""
        self._taken: set[Point] = set()

    def propose(self, history: History, rng: np.random.Generator) -> Iterator[Point]:
        self._follow(history)
        self._rng, self._taken = rng, history.taken
        trial = self._study.ask(self._encoding.distributions)
        # The search may yet pass over this point. If not, the history will show it as running.
        self._study.tell(trial, state=TrialState.FAIL)
        if self._ranking and (point := self._encoding.point(trial.params)):
            yield from (point, *self._ranking[1:])

    def expected_rise(self, history: History, trials: float, rng: np.random.Generator) -> float:
        if trials <= _ENDGAME:
            return 0.0
        gain = self._acquisition.rank(history, rng)[1]
        times = min(_MOST_GAINS, (trials - _ENDGAME) / _TRIALS_FOR_A_GAIN)
        return times * gain if math.isfinite(gain) else 0.0

    def reason_to_stop(self, history: History, trials: int | None) -> Notice | None:
        feasible = [seen for seen in history.observations if seen.feasible]
        recent = self._acquisition.gains[-_RECENT_PROPOSALS:]
        if len(history.maximize) > 1 or len(recent) < _RECENT_PROPOSALS or not feasible:
            return None
        for_settings = _PATIENCE_FOR_A_SETTING * len(self._space.axes)
        patience = max(_PATIENCE, for_settings, (trials or 0) // _PATIENCE_DIVISOR)
        utilities = history.utilities(feasible)[:, 0]
        since = len(feasible) - 1 - int(np.argmax(utilities >= utilities.max() - _NO_PROGRESS))
        if since < patience or max(recent) >= _NEGLIGIBLE_GAIN:
            return None
        return StopReason.CONVERGED(trials=since, gained=_NO_PROGRESS, expected=_NEGLIGIBLE_GAIN)

    def state(self) -> dict[str, Any]:
        recent = self._acquisition.gains[-_RECENT_PROPOSALS:]
        return {
            "processes": [process.state() for process in self._acquisition.processes],
            "gains": [gain if math.isfinite(gain) else None for gain in recent],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for process, saved in zip(self._acquisition.processes, state["processes"], strict=True):
            process.load_state(saved)
        self._acquisition.gains = [math.inf if gain is None else gain for gain in state["gains"]]

    def _history(self, study: optuna.Study, trials: Sequence[FrozenTrial]) -> History:
        """Leave out the withdrawn trials. Only the search knows which points are still open."""
        standing = [trial for trial in trials if trial.state is not TrialState.FAIL]
        return replace(super()._history(study, standing), taken=self._taken)

    def _follow(self, history: History) -> None:
        """Bring the study up to date. Ended trials are added anew, in the order of their ends."""
        for seen in history.observations[self._observed :]:
            limits = {} if seen.violation is None else {"limits": seen.violation}
            self._add(
                seen.point,
                state=TrialState.COMPLETE if seen.complete and seen.values else TrialState.PRUNED,
                values=seen.values or None,
                constraints={name: math.inf if math.isnan(v) else v for name, v in limits.items()},
                system_attrs={OBSERVED: {name: getattr(seen, name) for name in _OBSERVED_FIELDS}},
            )
        self._observed = len(history.observations)
        unlisted = dict(history.running)
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if unlisted.pop(trial.user_attrs["number"], None) is None:
                self._study.tell(trial.number, state=TrialState.FAIL)
        for number, point in unlisted.items():
            self._add(point, state=TrialState.RUNNING, user_attrs={"number": number})

    def _add(self, point: Point | None, **fields: Any) -> None:
        params = {} if point is None else self._encoding.params(point)
        shapes = {name: self._encoding.distributions[name] for name in params}
        self._study.add_trial(optuna.create_trial(params=params, distributions=shapes, **fields))
