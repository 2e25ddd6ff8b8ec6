"""What the search aims at, how it searches, and how its result is confirmed."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from optiserve.config.benchmark import DEFAULT_REPEATS
from optiserve.config.fields import (
    Count,
    Duration,
    Number,
    Section,
    Share,
    Text,
    listed,
    lowered,
    number,
    seconds,
)
from optiserve.config.metrics import GOODPUTS, LATENCIES, THROUGHPUTS, lower_is_better
from optiserve.records.errors import Problem

Sampler: TypeAlias = Literal["auto", "gp", "tpe", "nsga2", "random", "grid", "one_at_a_time"]
EXHAUSTIVE_SAMPLERS = ("grid", "one_at_a_time")
"""The samplers that run out of points, and so need neither `trials` nor a `budget`."""
DEFAULT_MAX_ROUNDS = 4
"""The most rounds of reruns, in a study that names no `rounds`."""


def _statistic(value: object) -> str:
    text = str(value).strip().lower()
    text = {"mean": "average", "median": "p50"}.get(text, f"p{text}" if text.isdigit() else text)
    if not re.fullmatch(r"average|p([1-9]\d?|100)", text):
        raise Problem(f"{value!r} is not a statistic. Use average, or p1 to p100.")
    return text


class Figure(Section):
    """A metric and the statistic that is taken of it."""

    metric: Text
    statistic: Annotated[str, BeforeValidator(_statistic)] = "average"

    other_keys: ClassVar[tuple[str, ...]] = ("percentile",)

    @classmethod
    def as_mapping(cls, written: object) -> object:
        return {"metric": written} if isinstance(written, str) else written

    @classmethod
    def expand(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "percentile" in data:
            if "statistic" in data:
                raise Problem("says the same as `statistic`. Keep one of them.", "percentile")
            data["statistic"] = data.pop("percentile")
        if label := re.fullmatch(r"(\w+)\.(p\d+|average|mean|median)", str(data.get("metric"))):
            data = {"statistic": label[2], **data, "metric": label[1]}
        return data

    @model_validator(mode="after")
    def _check_statistic(self) -> Self:
        if self.statistic != "average" and self.metric in (*GOODPUTS, *THROUGHPUTS):
            raise Problem(f"{self.metric} has no percentiles. Remove {self.statistic}.")
        return self

    @property
    def label(self) -> str:
        return self.metric if self.statistic == "average" else f"{self.metric}.{self.statistic}"


class Objective(Figure):
    maximize: bool = True
    """Unless it is given, a latency is minimised and all else maximised."""

    other_keys = (*Figure.other_keys, "direction")

    @classmethod
    def expand(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().expand(data)
        natural = "minimize" if lower_is_better(str(data.get("metric"))) else "maximize"
        direction = lowered(data.pop("direction", natural))
        if direction not in ("minimize", "maximize"):
            raise Problem("must be maximize or minimize.", "direction")
        return {"maximize": direction == "maximize", **data}


class Constraint(Figure):
    """Bounds in the metric's own unit. Equality passes."""

    min: Annotated[Number, Field(ge=0)] | None = None
    max: Annotated[Number, Field(ge=0)] | None = None

    @classmethod
    def expand(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = super().expand(data)
        for key in ("min", "max"):
            if isinstance(data.get(key), str):
                data[key] = _bound(data[key].strip(), str(data.get("metric")), key)
        return data

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if (self.min is None) == (self.max is None):
            raise Problem("needs exactly one of `min` and `max`.")
        return self


def _bound(text: str, metric: str, key: str) -> float:
    unit = "ms" if metric in LATENCIES else "tok/s" if "tokens_per" in metric else "req/s"
    try:
        if unit != "ms" or re.fullmatch(r"[\d.]+|0+\s*[um]?s", text):
            return number(re.sub(r"\s*[um]?s$" if unit == "ms" else rf"(?i)\s*{unit}$", "", text))
        return float(Decimal(str(seconds(text))) * 1000)
    except Problem:
        message = f"{text!r} is not a bound on {metric}. Write it like 100{unit}."
        raise Problem(message, key) from None


class Optimization(Section):
    objectives: tuple[Objective, ...] = ()
    """The objectives that the file gave. `StudyConfig.objectives` also supplies the default."""
    sampler: Annotated[Sampler, BeforeValidator(lowered)]
    trials: Count | None = None
    budget: Duration | None = None
    least_gain: Annotated[Share, Field(gt=0, le=1)] | None = None
    """The search ends once the fitted simulator sees no candidate that is likely to gain this."""
    storage: Text | None = None
    warm_start: Annotated[tuple[Path, ...], BeforeValidator(listed)] = ()
    constraints: Annotated[tuple[Constraint, ...], BeforeValidator(listed)] = ()

    other_keys = ("maximize", "objective", "mode", "calibration")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sampler not in EXHAUSTIVE_SAMPLERS and not (self.trials or self.budget):
            raise Problem(f"{self.sampler} needs `trials` or a `budget` to end.", "sampler")
        if self.storage is not None and not re.match(r"[\w+]+://", self.storage):
            raise Problem("must be a database URL, such as postgresql://host/name.", "storage")
        labels = [objective.label for objective in self.objectives]
        if len(set(labels)) < len(labels):
            raise Problem("names one objective twice. Remove the repeat.", "objectives")
        return self


class FinalistValidation(Section):
    """The fresh launches of the baseline and the best trials that decide the verdict."""

    top_k: Count = 2
    drop_trailing: bool = False
    """Whether to skip a runner-up that the search left far behind. On if no `top_k` is given."""
    rounds: Count = 2
    max_rounds: Count | None = None
    """The most rounds, if a close verdict is to get more than `rounds`."""
    repeats: Count = DEFAULT_REPEATS
    """The repeats in each round. Unless it is written, a study uses `benchmark.repeats`."""

    @classmethod
    def expand(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "top_k" not in data:
            data.setdefault("drop_trailing", True)
        if "rounds" not in data:
            data.setdefault("max_rounds", DEFAULT_MAX_ROUNDS)
        return data

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        if self.max_rounds is not None and self.max_rounds < self.rounds:
            raise Problem(f"is less than `rounds`, which is {self.rounds}. Raise it.", "max_rounds")
        return self

    @property
    def rounds_text(self) -> str:
        """The number of rounds for a sentence, such as `2` or `2 to 4`."""
        most = self.max_rounds or self.rounds
        return f"{self.rounds} to {most}" if most > self.rounds else str(most)


class Analysis(Section):
    drift_threshold: Annotated[Share, Field(ge=0)] = 0.05
    finalist_validation: FinalistValidation | None = Field(default_factory=FinalistValidation)
    """It is None when the file says `false`."""

    other_keys = ("llm_summary",)

    @classmethod
    def expand(cls, data: dict[str, Any]) -> dict[str, Any]:
        if (wanted := lowered(data.get("finalist_validation"))) in (True, "true", False, "false"):
            return {**data, "finalist_validation": {} if wanted in (True, "true") else None}
        return data
