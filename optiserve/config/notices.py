"""What a valid study may not mean as its author expects."""

from collections.abc import Iterator
from typing import TypeAlias

from optiserve.config.execution import is_loopback
from optiserve.config.metrics import lower_is_better
from optiserve.config.secrets import REDACTED
from optiserve.config.study import StudyConfig

Notice: TypeAlias = tuple[str, str]
"""The path of a key, and what there is to say about it."""


def notices(config: StudyConfig) -> Iterator[Notice]:
    yield from _search(config)
    yield from _server(config)
    aims_alike = {"optimization.maximize", "optimization.objective"} & config.origin.lines.keys()
    if aims_alike and config.slo is None and not any(r.workload for r in config.benchmark.runs):
        yield from _unlike_vllm_optimizer(config)


def _search(config: StudyConfig) -> Iterator[Notice]:
    trials, size = config.optimization.trials, config.space_size
    if not config.auto_tune and not config.tune and not config.tune_env:
        yield "tune", "nothing is tuned. Add `tune: auto`, or flags and their values."
    elif not config.auto_tune and trials and trials > size:
        yield (
            "optimization.trials",
            f"the space has {size} points, so fewer than {trials} will run.",
        )
    for index, objective in enumerate(config.objectives):
        place = f"optimization.objectives.{index}"
        if objective.maximize and lower_is_better(objective.metric):
            remedy = f"To minimise it, write `objective: {objective.label}`."
            yield place, f"{objective.label} is maximised, so the slowest trial wins. {remedy}"
        if objective.metric.startswith("goodput") and config.slo is None:
            yield place, "with no slo, goodput counts every request that succeeds."
    for index, run in enumerate(config.benchmark.runs):
        if run.temperature or run.args.get("temperature") not in (None, 0, "0"):
            message = "a temperature above 0 makes replies, and so scores, vary between repeats."
            yield f"benchmark.runs.{index}", message


def _server(config: StudyConfig) -> Iterator[Notice]:
    place = "server.host" if config.server.get("host") else "execution.host"
    host = str(config.server.get("host") or config.execution.host)
    if not is_loopback(host):
        yield place, f"servers will listen on {host}, where other machines may reach them."
    if config.server.get("disable-log-stats"):
        message = (
            "disable-log-stats hides queue lengths, preemptions and cache hits from the study."
        )
        yield "server.disable-log-stats", message
    for place, values in (("server", config.server), ("env", config.env)):
        for name, value in values.items():
            if REDACTED in str(value):
                yield (
                    f"{place}.{name}",
                    f"{name} was redacted. Write its value, or a ${{VARIABLE}}.",
                )


def _unlike_vllm_optimizer(config: StudyConfig) -> Iterator[Notice]:
    """For a file that uses none of our own keys, and so may well have been written for it."""
    benchmark, written = config.benchmark, config.origin.lines
    if "benchmark.repeats" not in written and benchmark.repeats != 4:
        yield "benchmark", f"repeats defaults to {benchmark.repeats}; in vllm-optimizer, to 4."
    if (finalists := config.analysis.finalist_validation) is not None:
        yield (
            "analysis.finalist_validation",
            f"the best {finalists.top_k} trials and the baseline are rerun in {finalists.rounds} "
            "rounds, and only those decide. `analysis: {finalist_validation: false}` skips that.",
        )
    yield (
        "benchmark.runs",
        "each repeat has new prompts and a cold prefix cache, so scores can be lower than "
        "vllm-optimizer's, which replays the same prompts.",
    )
    metrics = {each.metric for each in (*config.objectives, *config.optimization.constraints)}
    if benchmark.engine == "guidellm" and "time_per_output_token_ms" in metrics:
        yield (
            "optimization",
            "time_per_output_token_ms leaves out the first token; GuideLLM's has it.",
        )
    if benchmark.engine == "vllm" and "inter_token_latency_ms" in metrics:
        yield "optimization", "inter_token_latency_ms is each request's mean gap, not single gaps."
    for index, run in enumerate(benchmark.runs):
        if any(each["kind"] == "max_duration" for each in run.constraints):
            message = "requests cancelled at max_duration are cut off, and do not count as failed."
            yield f"benchmark.runs.{index}.constraints", message
            break
    for name in (*config.server, *config.tune):
        if "_" in name.partition(".")[2]:
            place = "server" if name in config.server else "tune"
            yield f"{place}.{name}", f"{name} keeps its underscores after the dot, as vLLM needs."
