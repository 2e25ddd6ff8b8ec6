"""The result file of `vllm bench serve` as our request records, and as a file to keep."""

import json
import math
from collections.abc import Sequence
from typing import Any

from optiserve.load.client import fail_if_short
from optiserve.records.request import LoadLevel, Request

_BULKY = ("generated_texts", "itls")


def level_of(
    result: dict[str, Any], tokens_due: Sequence[int | None], why_short: str | None = None
) -> LoadLevel:
    """Return the result's one level. `tokens_due` has each forced length, or one for them all."""
    rate = result["request_rate"] if result["request_rate"] != "inf" else None
    origin = min(result["start_times"])
    requests = [
        fail_if_short(
            _request(result, index, origin, rate is not None),
            tokens_due[index % len(tokens_due)],
            why_short,
        )
        for index in range(len(result["start_times"]))
    ]
    # Its duration runs from a moment before the first request to a moment after the last.
    closes = max(request.end for request in requests)
    opens = min(0.0, closes - result["duration"])
    return LoadLevel(
        requests=sorted(requests, key=lambda request: request.start),
        window=(opens, closes),
        concurrency=result.get("max_concurrency") if rate is None else None,
        rate=rate,
        reported={
            name: float(value)
            for name, value in result.items()
            if isinstance(value, int | float) and math.isfinite(value)
        },
    )


def raw_json(result: dict[str, Any]) -> str:
    """Return the result without the replies' texts and the gaps between single tokens."""
    kept = {name: value for name, value in result.items() if name not in _BULKY}
    return json.dumps({**kept, "errors": list(map(_cause, result["errors"]))})


def _request(result: dict[str, Any], index: int, origin: float, is_open_loop: bool) -> Request:
    ttft, gaps = result["ttfts"][index], result["itls"][index]
    tokens, error = result["output_lens"][index], _cause(result["errors"][index])
    # A failed request has no latency, nor has any in older releases.
    latency = (result["latencies"][index] if "latencies" in result else 0) or ttft + sum(gaps)
    waited = result["queue_times"][index] if is_open_loop and "queue_times" in result else 0.0
    # It counts no tokens for a failure, even for one that gives no reason.
    failed = bool(error) or not tokens
    return Request(
        status="error" if failed else "ok",
        start=result["start_times"][index] - origin,
        latency=latency,
        ttft=ttft or None,
        # In older releases, the chat backend's latency runs on to the closing usage message.
        decode=sum(gaps) if ttft else None,
        prompt_tokens=result["input_lens"][index],
        output_tokens=tokens,
        dispatch_delay=max(0.0, waited),
        error=(error or "no token was generated") if failed else None,
    )


def _cause(error: str) -> str:
    """Return the last line of what may be a whole traceback."""
    return error.strip().rpartition("\n")[2]
