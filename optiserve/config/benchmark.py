"""The demand that every trial meets: workloads, runs and repeats."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from optiserve.config.bench_args import normalise_args
from optiserve.config.fields import (
    Count,
    Integer,
    Name,
    Number,
    Section,
    Share,
    Text,
    listed,
    lowered,
    seconds,
    whole_number,
)
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import Problem

TEXT_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
DATA_PATH_KEYS = ("path", "source", "dataset-path")
"""The load generators' own options that may name a local file."""


class Load(Section):
    """A number of streams, a Poisson rate, or with neither the highest rate inside the SLO."""

    concurrency: Count | None = None
    rate: Annotated[Number, Field(gt=0)] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if lowered(data) == "capacity":
            return {}
        if not isinstance(data, dict) or len(data) > 1:
            raise Problem("must be one of {concurrency: N}, {rate: R} and capacity.")
        return data

    @model_serializer
    def _written(self) -> dict[str, int | float] | str:
        if self.concurrency is not None:
            return {"concurrency": self.concurrency}
        return "capacity" if self.rate is None else {"rate": self.rate}


class Workload(Section):
    """Traffic in terms that either load generator, and the simulator, can produce."""

    prompt_tokens: Count | None = None
    """The whole prompt, shared prefix included. None only with a dataset."""
    output_tokens: Count | None = None
    """None only with a dataset."""
    shared_prefix_tokens: Annotated[Integer, Field(ge=0)] = 0
    dataset: Text | None = None
    """The absolute path of a file of prompts, or the id of a dataset on the Hub."""
    adapters: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    requests: Count | None = None
    load: Load = Field(default_factory=Load)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dataset is not None:
            if self.shared_prefix_tokens:
                raise Problem("cannot be added to a dataset. Remove it.", "shared_prefix_tokens")
        elif self.prompt_tokens is None or self.output_tokens is None:
            raise Problem("needs prompt_tokens and output_tokens, or a dataset.")
        elif self.shared_prefix_tokens >= self.prompt_tokens:
            raise Problem(
                f"must be under prompt_tokens ({self.prompt_tokens}), which includes the prefix.",
                "shared_prefix_tokens",
            )
        return self

    @property
    def concurrency(self) -> int | None:
        return self.load.concurrency

    @property
    def rate(self) -> float | None:
        return self.load.rate

    @property
    def capacity(self) -> bool:
        return self.concurrency is None and self.rate is None

    @property
    def request_count(self) -> int:
        """`requests`, or enough that ramp-up is a small part: 8 a stream, or a minute's worth."""
        if self.requests is not None:
            return self.requests
        if self.concurrency is not None:
            return max(32, 8 * self.concurrency)
        return max(32, math.ceil(60 * self.rate)) if self.rate is not None else 200


def _has_kind(options: dict[str, FlagValue]) -> dict[str, FlagValue]:
    kind = options.get("kind")
    if not isinstance(kind, str) or not kind.strip():
        raise Problem("needs a `kind`, as GuideLLM names it.")
    return options


def _in_seconds(constraint: dict[str, FlagValue]) -> dict[str, FlagValue]:
    if constraint["kind"] != "max_duration":
        return constraint
    if (written := constraint.get("seconds")) is None:
        raise Problem("max_duration needs `seconds`.")
    if isinstance(written, list):
        return {**constraint, "seconds": [seconds(item) for item in written]}
    return {**constraint, "seconds": seconds(written)}


Options = Annotated[dict[str, FlagValue], AfterValidator(_has_kind)]
Constraints = tuple[Annotated[Options, AfterValidator(_in_seconds)], ...]


class BenchmarkRun(Section):
    """One benchmark: a `workload`, or options that pass through to the load generator."""

    name: Name
    workload: Workload | None = None
    request_format: Text = TEXT_ROUTES[0]
    temperature: Annotated[Number, Field(ge=0, le=2)] = 0.0
    profile: Options | None = None
    constraints: Annotated[Constraints, BeforeValidator(listed)] = ()
    data: Annotated[tuple[Options, ...], BeforeValidator(listed)] = ()
    args: Annotated[dict[str, FlagValue], AfterValidator(normalise_args)] = Field(
        default_factory=dict
    )

    @classmethod
    def written_keys(cls) -> set[str]:
        return set(cls.model_fields) | set(Workload.model_fields)

    @classmethod
    def expand(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not (short := data.keys() & Workload.model_fields.keys()):
            return data
        if "workload" in data:
            raise Problem("belongs inside this run's `workload`.", min(short))
        rest = {key: value for key, value in data.items() if key not in short}
        return {**rest, "workload": {key: data[key] for key in short}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.workload is not None:
            for key in ("profile", "constraints", "data", "args"):
                if getattr(self, key):
                    raise Problem("cannot stand beside a workload, which sets it. Keep one.", key)
        if self.temperature and self.request_format not in TEXT_ROUTES:
            raise Problem(f"has no meaning for {self.request_format}. Remove it.", "temperature")
        return self

    def at_rate(self, rate: float, requests: int) -> "BenchmarkRun":
        """This run's workload as `requests` Poisson arrivals at `rate` a second."""
        if self.workload is None:
            raise ValueError(f"run {self.name} has no workload whose load could be set")
        workload = self.workload.model_copy(update={"load": Load(rate=rate), "requests": requests})
        return self.model_copy(update={"workload": workload})


class AdaptiveRepeats(Section):
    minimum_relative_score: Annotated[Share, Field(gt=0, le=1)] = 0.7


def _percentage(value: object) -> object:
    return value.strip().removesuffix("%") if isinstance(value, str) else value


class Benchmark(Section):
    engine: Annotated[Literal["guidellm", "vllm"], BeforeValidator(lowered)] = "guidellm"
    runs: Annotated[tuple[BenchmarkRun, ...], Field(min_length=1)]
    min_repeats: Count = 3
    repeats: Count = 3
    warmup_repeats: Annotated[Integer, Field(ge=0)] = 0
    max_failure_percentage: Annotated[Number, BeforeValidator(_percentage), Field(ge=0, le=100)] = 0
    adaptive_repeats: AdaptiveRepeats | None = None
    racing: bool = False

    @classmethod
    def written_keys(cls) -> set[str]:
        return {*cls.model_fields, "accept_any_request_failures"}

    @classmethod
    def expand(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        accept_any = data.pop("accept_any_request_failures", False)
        if lowered(accept_any) in (True, "true"):
            data["max_failure_percentage"] = 100
        elif lowered(accept_any) not in (False, "false"):
            raise Problem("must be true or false.", "accept_any_request_failures")
        if isinstance(data.get("adaptive_repeats"), bool):
            data["adaptive_repeats"] = {} if data["adaptive_repeats"] else None
        adaptive = data.get("adaptive_repeats") is not None
        try:
            least = whole_number(data.get("min_repeats", 1))
            repeats = whole_number(data.setdefault("repeats", max(4 if adaptive else 3, least)))
        except Problem:
            return data  # The field itself reports it, with its line.
        return {"min_repeats": max(1, min(2 if adaptive else 3, repeats)), **data}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_repeats > self.repeats:
            raise Problem(f"is above repeats ({self.repeats}). Lower it.", "min_repeats")
        if self.adaptive_repeats and self.min_repeats == self.repeats:
            raise Problem(
                "has no repeat to skip. Set min_repeats below repeats.", "adaptive_repeats"
            )
        names = [run.name for run in self.runs]
        for index, run in enumerate(self.runs):
            if names.index(run.name) != index:
                raise Problem(f"two runs are named {run.name}. Rename one.", "runs", index, "name")
            self._check_options(run, index)
        return self

    @property
    def searches_load(self) -> bool:
        """Whether some run has `load: capacity`."""
        return any(run.workload and run.workload.capacity for run in self.runs)

    def _check_options(self, run: BenchmarkRun, index: int) -> None:
        if self.engine == "vllm":
            for key in ("profile", "constraints", "data"):
                if getattr(run, key):
                    message = "is for GuideLLM. Use `args`, or set benchmark.engine to guidellm."
                    raise Problem(message, "runs", index, key)
        elif run.args:
            message = "is for `vllm bench serve`. Set benchmark.engine to vllm."
            raise Problem(message, "runs", index, "args")
        elif run.workload is None and not (run.profile and run.data):
            raise Problem("needs a workload, or GuideLLM's `profile` and `data`.", "runs", index)
