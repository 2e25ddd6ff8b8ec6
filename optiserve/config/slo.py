"""The latency target of a study, and of each class in a mix."""

from typing import Annotated, Self

from pydantic import Field, field_serializer, model_validator

from optiserve.config.fields import Limit, Section, Share
from optiserve.records.errors import Problem


class Slo(Section):
    """Limits on each request, in seconds, and the share of requests that must meet them all."""

    ttft: Limit | None = None
    tpot: Limit | None = None
    e2e: Limit | None = None
    attainment: Annotated[Share, Field(gt=0, le=1)] = 0.95
    classes: dict[str, "Slo"] = Field(default_factory=dict, exclude=True)
    """The classes of a mix that have their own SLO. `limits` is empty if the study has none."""

    derived_keys = ("classes",)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.ttft or self.tpot or self.e2e):
            raise Problem("needs at least one of ttft, tpot and e2e.")
        return self

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set, by name."""
        every = {"ttft": self.ttft, "tpot": self.tpot, "e2e": self.e2e}
        return {name: limit for name, limit in every.items() if limit is not None}

    def of(self, group: str | None) -> "Slo":
        """Return the SLO that judges a class's requests, or with None those of no mix."""
        return self if group is None else self.classes.get(group, self)

    @field_serializer("ttft", "tpot", "e2e")
    def _with_unit(self, limit: float | None) -> str | None:
        return None if limit is None else f"{limit}s"


def with_classes(slo: Slo | None, classes: dict[str, Slo]) -> Slo | None:
    """Return a study's SLO, which knows those of its classes."""
    if not classes:
        return slo
    return (slo or Slo.model_construct()).model_copy(update={"classes": classes})
