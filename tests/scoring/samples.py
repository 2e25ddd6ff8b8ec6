"""Requests, levels and trials with chosen figures."""

from optiserve.records.candidate import Candidate
from optiserve.records.request import LoadLevel, Request
from optiserve.records.trial import Trial, TrialResult
from optiserve.study.loading import parse_config
from tests.studies import merged


def request(status="ok", start=0.0, ttft=0.1, tpot=0.01, tokens=11, latency=None):
    decode = None if ttft is None else tpot * (tokens - 1)
    latency = ttft + decode if latency is None else latency
    error = "boom" if status == "error" else None
    return Request(status, start, latency, ttft, decode, 20, tokens, error=error)


def level(good, slow=0, errors=0, cut_off=0, seconds=10.0, **fields):
    """`slow` requests take a second to their first token, and the others a tenth."""
    requests = [request()] * good + [request(ttft=1.0)] * slow + [request("error")] * errors
    requests += [request("cut_off", seconds - 0.1, ttft=None, latency=0.1)] * cut_off
    return LoadLevel(requests, (0.0, seconds), **fields)


def config_with(**sections):
    base = {
        "server": {"model": "org/model"},
        "workload": {"prompt_tokens": 20, "output_tokens": 11, "load": {"concurrency": 4}},
        "slo": {"ttft": "500ms", "tpot": "50ms"},
        "tune": {"max-num-seqs": {"values": [1, 2, 3]}},
    }
    return parse_config(merged(base, sections))


def launch(number, score=None, round=None, **fields):
    """Number 0 is the baseline."""
    candidate = Candidate({"max-num-seqs": number} if number else {})
    fields.setdefault("scores", [] if score is None else [score])
    values = [] if score is None else [score]
    return TrialResult(Trial(number, candidate, round), values=values, worker="w", **fields)
