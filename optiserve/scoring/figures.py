"""The value of an objective or a constrained metric at one load level."""

import numpy as np
from numpy.typing import ArrayLike

from optiserve.config.metrics import THROUGHPUTS
from optiserve.config.optimization import Constraint, Objective
from optiserve.records.errors import InputError
from optiserve.records.metrics import Metrics
from optiserve.records.request import LoadLevel
from optiserve.scoring.metrics import latencies, measured

LATENCY_NAMES = {
    "time_to_first_token_ms": "ttft",
    "time_per_output_token_ms": "tpot",
    "inter_token_latency_ms": "tpot",
    "end_to_end_latency_ms": "e2e",
}
_GOODPUT_UNITS = {
    "goodput": "req/s",
    "goodput_per_gpu": "req/s per GPU",
    "goodput_per_watt": "req/s per W",
}


def is_goodput(objective: Objective) -> bool:
    return objective.metric in _GOODPUT_UNITS


def unit(objective: Objective) -> str:
    """Return an objective's unit, which is empty for a load generator's own figure."""
    if objective.metric in LATENCY_NAMES:
        return "ms"
    if objective.metric in THROUGHPUTS:
        return "req/s" if objective.metric == "requests_per_second" else "tok/s"
    return _GOODPUT_UNITS.get(objective.metric, "")


def statistic_of(samples: ArrayLike, statistic: str) -> float:
    """Return the `average`, or a percentile such as `p95`."""
    values = np.asarray(samples, dtype=float)
    if statistic == "average":
        return float(values.mean())
    return float(np.percentile(values, float(statistic.removeprefix("p"))))


def score_unit(objective: Objective, runs: int) -> str:
    """Return what follows a trial's score. A mean of several runs' rates is not itself a rate."""
    if runs == 1 or not (is_goodput(objective) or objective.metric in THROUGHPUTS):
        return unit(objective)
    return f"({'geometric ' * is_goodput(objective)}mean of {runs} runs)"


def figure(
    wanted: Objective | Constraint,
    level: LoadLevel,
    metrics: Metrics,
    gpus: int,
    watts: float | None,
) -> float:
    """Return one figure. Raises `InputError` if this study cannot yield it for any trial."""
    name = wanted.metric
    if name == "goodput_per_watt":
        if not watts:
            raise InputError(
                "goodput_per_watt needs the GPUs' power draw, which is not reported here.\n"
                "Maximise goodput or goodput_per_gpu instead."
            )
        return metrics.goodput / watts
    if name in _GOODPUT_UNITS:
        return metrics.goodput / (gpus if name == "goodput_per_gpu" else 1)
    if name in THROUGHPUTS:
        return float(getattr(metrics, name))
    if name in LATENCY_NAMES:
        samples = latencies(measured(level), LATENCY_NAMES[name])
        if not samples:
            raise InputError(
                f"No request of this workload has a {name}.\n"
                "Ask for two or more output tokens, or choose another metric."
            )
        return statistic_of(samples, wanted.statistic)
    if name not in level.reported:
        raise InputError(
            f"The load generator did not report {name}.\n"
            f"Choose goodput or one of: {', '.join([*THROUGHPUTS, *LATENCY_NAMES])}."
        )
    return level.reported[name]
