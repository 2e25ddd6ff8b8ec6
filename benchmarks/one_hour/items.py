"""The three items. They share the product's runs, each of which is made once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

from benchmarks.one_hour import figures, verbose
from benchmarks.one_hour.calibration import FLAGGED, with_gain
from benchmarks.one_hour.figures import RARELY, USUALLY, Checked, show
from benchmarks.one_hour.ours import Answer, run_study
from benchmarks.one_hour.peer import run_peer
from benchmarks.one_hour.race import show_race
from benchmarks.one_hour.references import References
from benchmarks.one_hour.studies import Study
from benchmarks.search_figures import mean
from optiserve.records.candidate import BASELINE

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_BUDGETS = (None, "1h")
_TRUE_GAIN = 0.1
_MORE_SEEDS = 10
"""Rates of 5% and 90% need so many times the seeds of the other figures."""


class Benchmark:
    """`workers` runs the seeds, which without it run one after another in this process."""

    def __init__(
        self, items: Sequence[int], seeds: int, workers: Executor | None, verbosity: int
    ) -> None:
        self._items, self._seeds = items, seeds
        self._workers, self._verbosity = workers, verbosity
        self._checked: list[Checked] = []

    def study(self, study: Study) -> None:
        references, items = References(study), self._items
        if 2 in items or 3 in items:
            baseline, best = references.capacity(BASELINE), references.best
            print(
                f"{study.name}: the baseline carries {baseline:.4g} req/s, and the best "
                f"{references.capacity(best):.4g} ({references.gain(best):+.1%}) with {best}",
                flush=True,
            )
        has_target = study.most_minutes and (1 in items or 2 in items)
        for budget in _BUDGETS if has_target else _BUDGETS[:1]:
            print(f"  {study.name}, {f'budget {budget}' if budget else 'no budget'}", flush=True)
            answers = self._answers(study, budget, self._seeds, references)
            if 1 in items or 2 in items:
                figures.show_cost(study, budget, answers)
            if 2 in items:
                checked = [Checked.of(each, references) for each in answers]
                figures.show_accuracy(checked)
                self._checked += checked
            if 3 in items and budget is None:
                peer = list(self._map(partial(run_peer, study), range(1, self._seeds + 1)))
                show_race(answers, peer, references)

    def overall(self) -> None:
        if self._checked:
            print("  All of these studies together")
            figures.show_accuracy(self._checked)

    def verdicts(self, equal: Study) -> None:
        """Show how often a flag is called better when it does nothing, and when it gains."""
        for study in (equal, with_gain(equal, _TRUE_GAIN)):
            references = References(study)
            print(f"  {study.name}, a true gain of {references.gain(FLAGGED):.1%}", flush=True)
            answers = self._answers(study, None, _MORE_SEEDS * self._seeds, references)
            better = [each.verdict.outcome == "better" for each in answers]
            show("GPU-minutes", mean([[each.gpu_minutes for each in answers]]))
            if study is equal:
                show("called better", figures.at_most(better, RARELY))
            else:
                show("called better", figures.at_least(better, USUALLY))
            figures.show_coverage([Checked.of(each, references) for each in answers])

    def _answers(
        self, study: Study, budget: str | None, seeds: int, references: References
    ) -> list[Answer]:
        answers = []
        for answer in self._map(partial(run_study, study, budget), range(1, seeds + 1)):
            answers.append(answer)
            if self._verbosity:
                text = verbose.line(answer, references, every_reference=self._verbosity > 1)
                print(f"    {text}", flush=True)
        return answers

    def _map(self, function: Callable[[_In], _Out], over: Iterable[_In]) -> Iterator[_Out]:
        return self._workers.map(function, over) if self._workers else map(function, over)
