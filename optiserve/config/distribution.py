"""Amounts that may differ from request to request: lengths, turns and pauses."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from optiserve.config.fields import Number, Section, seconds, whole_number
from optiserve.records.errors import Problem

_FORMS = "Write a number, {median: M, p95: P} or {mean: M, stdev: S}."
_WIDEST = 10_000
"""The most that `p95` may be times `median`, or `stdev` times `mean`."""


class Distribution(Section):
    """A log-normal distribution by `median` and `p95`, or a gamma one by `mean` and `stdev`.

    A draw beyond `min` or `max` is moved to that bound.
    """

    median: Annotated[Number, Field(gt=0)] | None = None
    p95: Annotated[Number, Field(gt=0)] | None = None
    mean: Annotated[Number, Field(gt=0)] | None = None
    stdev: Annotated[Number, Field(ge=0)] | None = None
    min: Annotated[Number, Field(ge=0)] | None = None
    max: Annotated[Number, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [
            key for key in ("median", "p95", "mean", "stdev") if getattr(self, key) is not None
        ]
        if given not in (["median", "p95"], ["mean", "stdev"]):
            raise Problem(f"has {' and '.join(given) or 'only bounds'}. {_FORMS}")
        if self.p95 is not None and self.p95 < self.centre:
            raise Problem(f"is under the median ({self.centre:g}). Swap them or raise it.", "p95")
        if (self.p95 or self.stdev or 0) > _WIDEST * self.centre:
            raise Problem(f"is over the limit of {_WIDEST:,} times the {given[0]}.", given[1])
        if self.min is not None and self.min > self.centre:
            raise Problem(f"is above the {given[0]} ({self.centre:g}). Lower it.", "min")
        if self.max is not None and self.max < self.centre:
            raise Problem(f"is under the {given[0]} ({self.centre:g}). Raise it.", "max")
        return self

    @property
    def centre(self) -> float:
        """The median or the mean, whichever was given."""
        return self.median or self.mean or 0.0


def centre(amount: float | Distribution | None) -> float:
    """Return a fixed amount, or the median or mean of one that varies. None counts as 0."""
    return amount.centre if isinstance(amount, Distribution) else amount or 0


def _distribution(written: dict[str, Any] | Distribution) -> Distribution:
    for key in written if isinstance(written, dict) else ():
        # The key that is spelled most like `p50` is `p95`, which would be bad advice.
        if key != "p95" and re.fullmatch(r"p\d+", str(key)):
            raise Problem(f"unknown key. {_FORMS}", key)
    return Distribution.model_validate(written)


def _count(written: object) -> int | Distribution:
    if isinstance(written, dict | Distribution):
        return _distribution(written)
    if isinstance(written, list):
        raise Problem(f"cannot be a list. {_FORMS}")
    if (count := whole_number(written)) < 1:
        raise Problem(f"must be greater than or equal to 1, not {written!r}.")
    return count


def _seconds_or_none(written: object) -> float:
    return 0.0 if str(written).strip().rstrip("ms ") in ("0", "0.0") else seconds(written)


def _pause(written: object) -> float | Distribution:
    if isinstance(written, Distribution):
        return written
    if not isinstance(written, dict):
        return _seconds_or_none(written)
    known = Distribution.model_fields
    return _distribution(
        {k: _seconds_or_none(v) if k in known and v is not None else v for k, v in written.items()}
    )


def _written(amount: float | Distribution) -> Any:
    if not isinstance(amount, Distribution):
        return amount
    given = amount.model_dump(exclude_none=True)
    return {key: int(value) if value.is_integer() else value for key, value in given.items()}


Counts = Annotated[int | Distribution, PlainValidator(_count), PlainSerializer(_written)]
Pauses = Annotated[float | Distribution, PlainValidator(_pause), PlainSerializer(_written)]
