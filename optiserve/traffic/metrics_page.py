"""The traffic that a vLLM has served, from the counters and histograms of its `/metrics`."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from optiserve.config.bounded import MAX_DATA_BYTES
from optiserve.config.limits import MAX_TOKENS
from optiserve.config.workload import Requests
from optiserve.records.errors import InputError
from optiserve.records.traffic import Profile
from optiserve.traffic.buckets import Histogram, Lengths
from optiserve.traffic.fitting import fit, longest_lengths

_PROMPTS, _OUTPUTS = "request_prompt_tokens", "request_generation_tokens"
# Ray and other collectors turn the colon into an underscore, and older releases put `gpu_` first.
_WANTED = re.compile(
    rf"(?m)^[ \t]*(?:ray_)?vllm[:_](?:gpu_)?"
    rf"((?:{_PROMPTS}_|{_OUTPUTS}_|prefix_cache_(?:hits_total|queries_total|hit_rate)"
    r"|cache_config_info).*)"
)
_OF_A_PAGE = re.compile(
    r"(?m)^[ \t]*(# TYPE \S+ (counter|gauge|histogram|summary)\s*$|vllm:\w+\{\w+=\")"
)
_HEAD_CHARACTERS = 16_384
"""So much of a file's start shows whether it is a page of metrics."""
_LARGEST_COUNT = 2.0**63
_WIDEST_STEP = 2.5
"""vLLM's edges go 1, 2, 5, 10 and stop at the context, so that is under this times the last."""
_LEAST_SECONDS = 10
"""A server's clock is known to a second or two, so a younger server has no rate."""
_FEW_REQUESTS = 100
_SMALLEST_BLOCK = 16
"""vLLM caches whole blocks of at least so many tokens, so a shorter prefix is not written."""
_SHORT_PROMPT = 0.25
"""A prefix longer than this quantile of the prompts distorts their spread enough to say so."""


@dataclass
class _Engine:
    """The samples that have the same labels, apart from a bucket's edge."""

    model: str
    values: dict[str, float] = field(default_factory=dict)
    buckets: dict[str, dict[float, float]] = field(default_factory=lambda: defaultdict(dict))


class MetricsPage:
    """What a page says of the requests that all its engines have finished since they started.

    `name` stands for the page in errors, and `now` is the server's time when it wrote the page.
    If `model` is one of the served names, the other models are left out.
    """

    def __init__(
        self, text: str, name: str, model: str | None = None, now: float | None = None
    ) -> None:
        self._name = name
        self._contexts: list[int] = []
        self._now = now
        every = self._parse(text)
        if not any(_PROMPTS in each.buckets for each in every):
            raise InputError(
                f"{name}: it has no vllm:{_PROMPTS} histogram.\nName a vLLM server itself, "
                "not a proxy before it, and one that runs without --disable-log-stats."
            )
        self._engines = [each for each in every if each.model == model] or every
        self._context = max(self._contexts, default=0) or _usual_context(self._engines)
        self._prompts, self._outputs = self._lengths(_PROMPTS), self._lengths(_OUTPUTS)
        self.profile = self._profile(_requests_by_model(every))

    def workload(self) -> tuple[Requests, list[str]]:
        """Return made-up requests with the server's mean lengths and hit rate, and caveats."""
        prompts, outputs = self._prompts, self._outputs
        prefix = min(round((self.profile.prefix_reuse or 0) * prompts.mean), int(prompts.mean) - 1)
        prefix = prefix if prefix >= _SMALLEST_BLOCK else 0
        longest_prompt, longest_output = longest_lengths(prompts, outputs, self._context)
        requests = Requests(
            prompt_tokens=fit(prompts, prefix + 1, longest_prompt),
            output_tokens=fit(outputs, 1, longest_output),
            shared_prefix_tokens=prefix,
        )
        caveats = []
        if prefix:
            caveats.append(
                "One shared prefix stands for the server's cache hits. If they come from "
                "conversations, use `turns` or a trace, which need far more of the cache."
            )
        if prefix > prompts.quantiles(_SHORT_PROMPT):
            caveats.append("No prompt can be shorter than it, so they vary less than the server's.")
        return requests, caveats

    def _parse(self, text: str) -> list[_Engine]:
        """Return each engine's samples. Of a page that was saved twice over, the later counts."""
        engines: dict[frozenset[tuple[str, str]], _Engine] = {}
        for found in _WANTED.finditer(text):
            try:
                (sample,) = next(iter(text_string_to_metric_families(found[1]))).samples
                labels = dict(sample.labels)
                edge = float(labels.pop("le", "inf"))
                if sample.name == "prefix_cache_hit_rate" and sample.value < 0:
                    continue  # Older releases write -1 while the cache is off.
                if not (0 <= sample.value < _LARGEST_COUNT and edge >= 0):
                    raise ValueError(sample)
            except (ValueError, LookupError, StopIteration):
                line = text.count("\n", 0, found.start()) + 1
                raise InputError(
                    f"{self._name}:{line}: it is not a count in Prometheus's text format.\n"
                    "Save the whole page again, unchanged, or pass the server's URL."
                ) from None
            if sample.name == "cache_config_info":
                self._contexts += _context_in(labels)
                continue
            key = frozenset(labels.items())
            engine = engines.setdefault(key, _Engine(labels.get("model_name", "")))
            if sample.name.endswith("_bucket"):
                engine.buckets[sample.name.removesuffix("_bucket")][edge] = sample.value
            else:
                engine.values[sample.name] = sample.value
            if sample.timestamp is not None:
                self._now = float(sample.timestamp)
        return list(engines.values())

    def _lengths(self, metric: str) -> Lengths:
        histograms = [self._histogram(each, metric) for each in self._engines if each.buckets]
        if not any(each.counts.any() for each in histograms):
            raise InputError(
                f"{self._name}: the server has finished no request since it started, so its "
                "metrics describe no traffic.\nRead them again once it has served real users."
            )
        return Lengths(histograms, self._context)

    def _histogram(self, engine: _Engine, metric: str) -> Histogram:
        buckets, tokens = engine.buckets.get(metric, {}), engine.values.get(f"{metric}_sum")
        edges = sorted(buckets)
        counts = np.diff([0, *(buckets[edge] for edge in edges)])
        if (
            tokens is None
            or math.inf not in buckets
            or (counts < 0).any()
            or (counts % 1).any()
            or tokens > MAX_TOKENS * counts.sum()
        ):
            raise InputError(
                f"{self._name}: its histogram vllm:{metric} is cut short or does not add up.\n"
                "Save the whole page again, unchanged, or pass the server's URL."
            )
        # Lengths are whole numbers from 1, so edges that part no two of them are dropped.
        whole = {math.floor(edge): buckets[edge] for edge in edges if 1 <= edge <= MAX_TOKENS}
        counts = np.diff([0, *whole.values(), buckets[math.inf]]).astype(float)
        return Histogram((*whole, math.inf), counts, tokens)

    def _profile(self, by_model: Counter[str]) -> Profile:
        requests = self._prompts.requests
        hits, queries = map(sum, zip(*map(_hits_and_queries, self._engines), strict=True))
        starts = [each.values.get(f"{_PROMPTS}_created", math.inf) for each in self._engines]
        seconds = self._now - min(starts) if self._now else 0.0
        has_rate = seconds >= _LEAST_SECONDS
        used = _requests_by_model(self._engines)
        notes = ["The means are exact. The percentiles are estimated from the server's buckets."]
        if has_rate:
            notes.append("The rate is the mean since the server started, idle time included.")
        if queries:
            notes.append("The prefix reuse is what this server's cache has hit.")
        if requests < _FEW_REQUESTS:
            notes.append("So few requests may not be typical. Read the page again later.")
        if len(used) > 1:
            models = ", ".join(f"{name} ({count:,})" for name, count in used.most_common())
            notes.append(f"These models' requests are added up: {models}. --model picks one.")
        others = by_model.total() - used.total()
        return Profile(
            kind="vLLM metrics",
            prompt_tokens=self._prompts.spread,
            output_tokens=self._outputs.spread,
            requests=requests,
            skipped={"went to another model": others} if others else {},
            rate=requests / seconds if has_rate else None,
            prefix_reuse=min(hits / queries, 1.0) if queries else None,
            seconds=seconds if has_rate else None,
            notes=notes,
        )


def _hits_and_queries(engine: _Engine) -> tuple[float, float]:
    """Return the tokens that hit the prefix cache, and all. Older releases give only the ratio."""
    values = engine.values
    if queries := values.get("prefix_cache_queries_total"):
        return values.get("prefix_cache_hits_total", 0), queries
    if (rate := values.get("prefix_cache_hit_rate")) is None:
        return 0, 0
    tokens = values.get(f"{_PROMPTS}_sum", 0)
    return rate * tokens, tokens


def _requests_by_model(engines: list[_Engine]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in engines:
        counts[each.model] += round(each.buckets.get(_PROMPTS, {}).get(math.inf, 0))
    return +counts


def _context_in(cache: dict[str, str]) -> list[int]:
    """Return the server's `max-model-len`, if the labels of its cache's settings imply it."""
    try:
        context = float(cache["kv_cache_size_tokens"]) / float(cache["kv_cache_max_concurrency"])
    except (KeyError, ValueError, ZeroDivisionError):
        return []
    return [round(context)] if 1 <= context <= MAX_TOKENS else []


def _usual_context(engines: list[_Engine]) -> int:
    """Return the largest power of two that the buckets allow, for a page that does not say."""
    edges = [edge for each in engines for edge in each.buckets.get(_PROMPTS, ())]
    last = max([1.0, *(edge for edge in edges if edge <= MAX_TOKENS)])
    return 1 << int(math.log2(_WIDEST_STEP * last))


def saved_page(path: Path) -> str | None:
    """Return the text of a file that holds Prometheus metrics, or None for anything else."""
    from optiserve.traffic.traces.files import open_text

    try:
        with open_text(path) as file:
            if not _OF_A_PAGE.search(head := file.read(_HEAD_CHARACTERS)):
                return None
            text = head + file.read(MAX_DATA_BYTES)
    except InputError:
        return None  # The readers of traces and datasets say what is wrong with it.
    if len(text) > MAX_DATA_BYTES:
        raise InputError(
            f"{path}: it is over the limit of {MAX_DATA_BYTES:,} bytes for a page of metrics.\n"
            "Keep only the lines that begin with vllm."
        )
    return text
