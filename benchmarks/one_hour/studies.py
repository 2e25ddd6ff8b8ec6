"""The studies, each with the hidden server that it runs on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.one_hour.hidden import FLAG, FLAG_OFF, FLAG_ON, GAIN, LOSS, NOTHING, Hidden
from optiserve.config.study import StudyConfig
from optiserve.plan.builtin import builtin_config
from optiserve.study.loading import parse_config

_QWEN_8B, _GPT_OSS = "Qwen/Qwen3-8B", "openai/gpt-oss-20b"


@dataclass(frozen=True)
class Study:
    name: str
    document: dict[str, Any]
    """What its study file would hold."""
    hidden: Hidden
    most_minutes: float | None = None
    """The GPU-minutes that it may take with no budget, if it has such a target."""

    def config(self, **sections: object) -> StudyConfig:
        return parse_config(self.document | sections, name=self.name)

    def with_flag_effect(self, effect: float) -> "Study":
        return replace(self, hidden=replace(self.hidden, flag_effect=effect))


def development(data: Path) -> list[Study]:
    """Return the studies that the product is developed on. The flag's direction goes in turn."""
    folder = data.resolve().parent / "cases" / "one-hour" / "gpt-oss-20b"
    gpt_oss = _GPT_OSS if builtin_config(_GPT_OSS) else str(folder)
    trace = {"trace": str(data.resolve() / "traces" / "azure2023_conv.csv")}
    mix = [
        {"name": "chat", "share": 0.8, **_lengths((600, 2000), (150, 500))},
        {"name": "documents", "share": 0.2, **_lengths((3000, 8000), (100, 300))}
        | {"slo": _slo(3000, 80)},
    ]
    return [
        _study("chat", _QWEN_8B, "H100", _lengths(1024, 256), _slo(500, 50), GAIN, 60),
        _study("retrieval", _QWEN_8B, "H100", _lengths(3072, 96), _slo(2000, 30), NOTHING, 60),
        _study("long-answers", gpt_oss, "H100", _lengths(512, 1024), _slo(500, 25), LOSS, 120),
        _study(
            "slow-server", "Qwen/Qwen3-32B", "H100", _lengths(4096, 256), _slo(2000, 40), GAIN, 120
        ),
        _study("trace", _QWEN_8B, "H100", trace, _slo(1000, 40), NOTHING),
        _study("mix", _QWEN_8B, "H100", {"mix": mix}, _slo(600, 40), LOSS),
    ]


def held_out() -> list[Study]:
    """Return the studies that are kept apart as a check. Tune nothing on their results."""
    llama, small = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
    varied = _lengths((1200, 3500), (120, 400))
    return [
        _study("assistant", llama, "A100", _lengths(768, 192), _slo(800, 45), GAIN),
        _study("summaries", small, "L40S", _lengths(2048, 128), _slo(2500, 70), NOTHING),
        _study("varied", "Qwen/Qwen3-14B", "H200", varied, _slo(1200, 35), LOSS),
        _study("code", "Qwen/Qwen3-32B", "B200", _lengths(2560, 384), _slo(1500, 35), GAIN),
    ]


def flag_only() -> Study:
    """Return a cheap study that tunes nothing but the flag, which has no effect."""
    study = _study("flag-only", _QWEN_8B, "A100", _lengths(512, 64), _slo(500, 40), NOTHING)
    tune = {FLAG: {"values": [FLAG_OFF, FLAG_ON]}}
    return replace(study, document=study.document | {"tune": tune})


def _study(
    name: str,
    model: str,
    card: str,
    workload: dict[str, Any],
    slo: dict[str, str],
    flag_direction: int,
    most_minutes: float | None = None,
) -> Study:
    document = {
        "server": {"model": model},
        "workload": workload,
        "slo": slo,
        "tune": "auto",
        "engine": {"kind": "simulated", "gpu": card, "count": 1},
    }
    return Study(name, document, Hidden.drawn(name, flag_direction), most_minutes)


def _lengths(prompt: int | tuple[int, int], output: int | tuple[int, int]) -> dict[str, Any]:
    """A pair is the median and the 95th percentile of a log-normal length."""
    return {
        key: tokens if isinstance(tokens, int) else {"median": tokens[0], "p95": tokens[1]}
        for key, tokens in (("prompt_tokens", prompt), ("output_tokens", output))
    }


def _slo(ttft_ms: int, tpot_ms: int) -> dict[str, str]:
    return {"ttft": f"{ttft_ms}ms", "tpot": f"{tpot_ms}ms"}
