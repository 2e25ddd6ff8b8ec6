"""Why a server turned requests down, the remedy, and whether another trial could do better."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from optiserve.config.study import StudyConfig
from optiserve.records.request import CUT_SHORT, STOPPED_EARLY, LoadLevel, Request

_LONGEST_CAUSE = 500
_PLAIN_ROUTE = "set the run's request_format to /v1/completions"
_SPEED_ONLY = re.compile(
    r"max-num-|gpu-memory-utilization|kv-cache-|block-size|enforce-eager|compilation-config"
    r"|.*cudagraph|.*-parallel|.*-(prefix-caching|chunked-prefill)|async-scheduling|scheduling-"
    r"|long-prefill-|stream-interval|attention-|api-server-count|performance-mode|optimization-"
)
"""The starts of the flags that change how fast requests are served, and never which ones are."""


@dataclass(frozen=True)
class _Cause:
    pattern: str
    remedy: str
    cures: tuple[str, ...] | None
    """The starts of the flags that could cure it. With None, any flag but those of speed could."""


_TOO_LONG = _Cause(
    r"maximum (context|model) length|greater than max_model_len",
    "Raise server.max-model-len, or shorten the prompts and replies.",
    ("max-model-len", "hf-overrides", "tokenizer", "chat-template"),
)
_CAUSES = (
    _TOO_LONG,
    _Cause(
        r"provide a chat template|no chat template",
        f"Set server.chat-template, or {_PLAIN_ROUTE}.",
        ("chat-template", "tokenizer"),
    ),
    _Cause(
        rf"harmony|while expecting start token|in message header|{STOPPED_EARLY}",
        f"This server cannot force a reply's length here. Upgrade vLLM, or {_PLAIN_ROUTE}.",
        ("reasoning-parser", "tool-call-parser", "generation-config", "override-generation-config"),
    ),
    _Cause(
        r"^404 .*model .* does not exist",
        "Load each of the workload's adapters with server.lora-modules and server.enable-lora.",
        ("lora-modules", "enable-lora", "served-model-name"),
    ),
    _Cause(r"^40[13] ", "Give the server's key as server.api-key.", ("api-key", "middleware")),
    # A timeout (408) and a rate limit (429) come of the load, and not of the request.
    _Cause(
        r"^4(?!08|29)\d\d ",
        "Change the run's request_format and options, or the server's settings, to suit.",
        None,
    ),
)
_SERVER_FAULT = "The trial's server log has the details."


@dataclass(frozen=True)
class Diagnosis:
    """The error that most of a load's failed requests share, and its remedy."""

    error: str
    remedy: str
    share: float
    """The share of the requests that ended which failed, for any reason."""
    _cause: _Cause | None

    def __str__(self) -> str:
        return f"{self.error.rstrip('.')}. {self.remedy}" if self.remedy else self.error

    @property
    def is_refusal(self) -> bool:
        """Whether the same request would meet it at any load."""
        return self._cause is not None

    def dooms(self, config: StudyConfig) -> bool:
        """Return whether no value of any tuned setting could cure it."""
        if self._cause is None:
            return False
        if self._cause.cures is None:
            return not config.tune_env and all(map(_SPEED_ONLY.match, config.tune))
        # vLLM then fits the context to the memory that the other settings leave.
        is_fitted = str(config.server.get("max-model-len")).lower() in ("auto", "-1")
        if self._cause is _TOO_LONG and is_fitted:
            return False
        return not any(name.startswith(self._cause.cures) for name in config.tune)


def diagnose(levels: Sequence[LoadLevel], context: int | None = None) -> Diagnosis | None:
    """Explain the failed requests, if any. `context` is the server's `max-model-len`."""
    ended = [r for level in levels for r in level.requests if r.status != "cut_off"]
    failed = [request for request in ended if request.status == "error"]
    if not failed:
        return None
    commonest = Counter(map(_wording, failed)).most_common(1)[0][0]
    request = next(request for request in failed if _wording(request) == commonest)
    error = " ".join((request.error or "no reason given").split())
    cause = next((one for one in _CAUSES if re.search(one.pattern, error, re.IGNORECASE)), None)
    # vLLM accepts a prompt that fits, and cuts the reply where the context ends.
    tokens = request.prompt_tokens + request.output_tokens
    if error.startswith(CUT_SHORT) and context and tokens >= context:
        error, cause = f"{error}, at the end of the context of {context:,}", _TOO_LONG
    remedy = cause.remedy if cause else _SERVER_FAULT if re.match(r"5\d\d ", error) else ""
    return Diagnosis(error[:_LONGEST_CAUSE], remedy, len(failed) / len(ended), cause)


def _wording(request: Request) -> str:
    """Return an error without its numbers, which differ between requests with one cause."""
    return re.sub(r"\d+", "", request.error or "")
