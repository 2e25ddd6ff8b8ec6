"""A search driven by a formula, with no engine."""

from optiserve.records.candidate import Candidate
from optiserve.records.failure import Failure, FailureKind
from optiserve.records.trial import TrialResult
from optiserve.search.search import Search
from optiserve.store.database import create_study
from optiserve.store.mirror import OptunaMirror
from optiserve.study.loading import parse_config

PLANE = {"x": {"min": 0, "max": 20, "step": 1}, "y": {"min": 0, "max": 20, "step": 1}}


def config_of(tune, sampler="grid", trials=None, seed=0, optimization=None, **sections):
    limits = {"sampler": sampler, **({"trials": trials} if trials else {}), **(optimization or {})}
    return parse_config(
        {
            "experiment": {"seed": seed},
            "server": {"model": "org/model", **sections.pop("server", {})},
            "workload": {"prompt_tokens": 8, "output_tokens": 8, "load": {"concurrency": 1}},
            "tune": tune,
            "optimization": limits,
            **sections,
        }
    )


def search_of(config, storage=None, screen=None, **options):
    study = create_study(config, storage, "test")
    mirror = OptunaMirror(study, config, screen.effective(Candidate()) if screen else {})
    return Search(config, mirror, screen=screen, **options), study


def anywhere(candidate):
    return True


def result_of(trial, outcome, **fields):
    """`outcome` is a score, a list of objectives, a kind of failure, or a result's fields."""
    if isinstance(outcome, FailureKind):
        return TrialResult(trial, Failure(outcome, "staged"), worker="w", **fields)
    if isinstance(outcome, dict):
        return TrialResult(trial, worker="w", **outcome)
    values = outcome if isinstance(outcome, list) else [outcome]
    return TrialResult(trial, values=values, scores=values[:1] * 3, worker="w", **fields)


def drive(search, formula, baseline=None, config=None):
    """Run it to its end, and return the tuned trials' results."""
    if baseline is not None:
        search.tell(result_of(search.baseline(), baseline))
    results = []
    while (trial := search.ask(anywhere)) is not None:
        results.append(result_of(trial, formula(trial.candidate.params)))
        search.tell(results[-1])
    return results


def hill(params, top=(14, 6)):
    return 100 - 0.1 * (params["x"] - top[0]) ** 2 - 0.1 * (params["y"] - top[1]) ** 2


class Rules:
    """A screen."""

    def __init__(self, defaults=None, refuse=lambda params: False):
        self._defaults = defaults or {}
        self._refuse = refuse

    def refusal(self, candidate: Candidate):
        return "too large" if self._refuse(candidate.params) else None

    def effective(self, candidate):
        return self._defaults | {k: v for k, v in candidate.params.items() if v is not None}
