"""A run as the options of `vllm bench serve`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from optiserve.config.benchmark import BenchmarkRun, Workload
from optiserve.config.study import StudyConfig
from optiserve.load.generator import Target
from optiserve.records.candidate import FlagValue
from optiserve.records.errors import InputError

RESULT_FILE = "vllm_bench.json"
PROMPTS_FILE = "prompts.jsonl"
CHAT_BACKEND = "openai-chat"
_BACKENDS = {"/v1/completions": "vllm", "/v1/chat/completions": CHAT_BACKEND}
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty"}


def options(
    target: Target, run: BenchmarkRun, seed: int, config: StudyConfig, folder: Path
) -> dict[str, FlagValue]:
    """Our defaults, the run's own options over them, and where to send load and results."""
    if run.request_format not in _BACKENDS:
        raise InputError(
            f"`vllm bench serve` cannot send the run {run.name!r} to {run.request_format}.\n"
            f"Use {' or '.join(_BACKENDS)}, or set benchmark.engine to guidellm."
        )
    is_chat = run.request_format.endswith("/chat/completions") or str(
        run.args.get("endpoint")
    ).endswith("/chat/completions")
    route = "/v1/chat/completions" if is_chat else run.request_format
    slo = config.slo
    seconds = {} if slo is None else {"ttft": slo.ttft, "tpot": slo.tpot, "e2el": slo.e2e}
    return {
        "backend": _BACKENDS[route],
        "base-url": target.base_url,
        # The server is our own, reached by an address that its certificate does not name.
        "insecure": target.base_url.startswith("https:"),
        "endpoint": route,
        "model": target.model,
        **_tokenizer_options(target),
        "temperature": run.temperature,
        "goodput": [f"{name}:{1000 * s:.10g}" for name, s in seconds.items() if s is not None],
        "percentile-metrics": "ttft,tpot,itl,e2el",
        "metric-percentiles": ",".join(_percentiles(config)),
        **(run.args if run.workload is None else _workload_options(run.workload, folder)),
        # A seed of the user's picks the series of repeats. NumPy takes 32 bits.
        "seed": (seed + _own_seed(run)) % 2**32,
        "save-result": True,
        "save-detailed": True,
        "result-dir": str(folder),
        "result-filename": RESULT_FILE,
    }


def rehearsal(target: Target) -> dict[str, FlagValue]:
    """The options of the smallest run that loads the tokenizer and makes a prompt with it."""
    return {
        "base-url": target.base_url,
        "model": target.model,
        **_tokenizer_options(target),
        "dataset-name": "random",
        "random-input-len": 16,
        "num-prompts": 1,
    }


def render(chosen: Mapping[str, FlagValue]) -> list[str]:
    """`true` is the bare flag, a list is one flag and its items, and `false` and `[]` nothing."""
    words = []
    for name, value in chosen.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_word, value)] if value else []
        elif value is not False:
            word = _word(value)
            words += [f"--{name}={word}"] if word.startswith("-") else [f"--{name}", word]
    return words


def forced_length(chosen: Mapping[str, FlagValue]) -> int | None:
    """The fewest tokens that a whole reply has, where the options leave the model no say."""
    if json.loads(str(chosen.get("extra-body", "{}"))).keys() - _SAMPLING_FIELDS:
        return None
    if chosen.get("dataset-name", "random") != "random":
        return None
    try:
        length = int(str(chosen.get("output-len", chosen.get("random-output-len", 128))))
        return int(length * (1 - float(str(chosen.get("random-range-ratio", 0)))))
    except ValueError:
        return None


def _tokenizer_options(target: Target) -> dict[str, FlagValue]:
    return {
        "tokenizer": target.tokenizer,
        "tokenizer-mode": target.tokenizer_mode or False,
        "trust-remote-code": target.trust_remote_code,
    }


def _workload_options(workload: Workload, folder: Path) -> dict[str, FlagValue]:
    chosen: dict[str, FlagValue] = {"num-prompts": workload.request_count, "ignore-eos": True}
    if workload.rate is None:
        chosen["max-concurrency"] = workload.concurrency
    else:
        chosen["request-rate"] = workload.rate
    if workload.adapters:
        chosen |= {"lora-modules": list(workload.adapters), "lora-assignment": "round-robin"}
    if workload.dataset is not None:
        return chosen | {
            "dataset-name": "custom",
            "dataset-path": str(folder / PROMPTS_FILE),
            "custom-output-len": -1,
            "skip-chat-template": True,
            "disable-shuffle": True,
        }
    return chosen | {
        "dataset-name": "random",
        "random-prefix-len": workload.shared_prefix_tokens,
        "random-input-len": (workload.prompt_tokens or 0) - workload.shared_prefix_tokens,
        "random-output-len": workload.output_tokens,
    }


def _percentiles(config: StudyConfig) -> list[str]:
    """The usual three, and any that the study names in a figure such as `p90_ttft_ms`."""
    names = [each.metric for each in config.objectives]
    names += [each.metric for each in config.optimization.constraints]
    named = {found[1] for name in names if (found := re.match(r"p([\d.]+)_", name))}
    return sorted({"50", "95", "99", *named}, key=float)


def _own_seed(run: BenchmarkRun) -> int:
    try:
        return int(str(run.args.get("seed", 0)))
    except ValueError:
        raise InputError(f"The seed of the run {run.name!r} must be an integer.") from None


def _word(value: FlagValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)
