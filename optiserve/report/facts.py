"""How a study was set up, in words."""

from collections.abc import Iterator
from pathlib import PurePath

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.distribution import Distribution
from optiserve.config.slo import Slo
from optiserve.config.study import StudyConfig
from optiserve.config.workload import Workload
from optiserve.report.estimates import common_rate, own_load_suffix
from optiserve.report.notices import describe
from optiserve.report.wording import count, duration, listing, number, percent, setting
from optiserve.scoring.common_load import COMMON_SHARE
from optiserve.store.result import gpu_seconds
from optiserve.store.stored import StoredRun

_COMMON_LOAD = f"{COMMON_SHARE:.0%} of the first launch's capacity"
"""The load at which a study compares latencies, if that is its first objective."""


def setup(stored: StoredRun) -> dict[str, list[tuple[str, str]]]:
    """Return all that it takes to judge or repeat the study, as names and values by heading."""
    config, state = stored.config, stored.state
    ends_early = bool(config.benchmark.precision and any(r.estimates for r in stored.searched))
    study = [("model", config.model), ("SLO", slo_text(config) or "none")]
    study += [(run.name, load_text(stored, run)) for run in config.benchmark.runs]
    study += [
        ("maximises" if each.maximize else "minimises", each.label + own_load_suffix(config, each))
        for each in config.objectives
    ]
    study += [
        ("sampler", config.optimization.sampler),
        ("repeats", f"{'at most ' * ends_early}{config.benchmark.repeats}"),
        ("may fail", f"{config.benchmark.max_failure_percentage:g}%"),
        ("seed", str(state.seed)),
        ("search ended", describe(state.search_end.reason) if state.search_end else "not yet"),
    ]
    fixed = {name for name, value in config.server.items() if value is not None}
    groups = {
        "Study": study,
        "Search space": [
            (name, ", ".join(map(setting, each.values)) if each.values else str(each))
            for name, each in (config.tune | config.tune_env).items()
        ],
        "Fixed settings": [(k, setting(v)) for k, v in {**config.server, **config.env}.items()],
        "Effective defaults (from the planner)": [
            (k, setting(v)) for k, v in sorted(state.effective.items()) if k not in fixed
        ],
        "Hardware": list(_workers(stored)),
        "Versions": sorted(state.versions.items()),
    }
    return {title: pairs for title, pairs in groups.items() if pairs}


def gpu_time_text(stored: StoredRun) -> str:
    """Say what all launches of the study took together. It is empty if there was none."""
    state = stored.state
    launches = [result for result in (*stored.searched, *stored.reruns) if result.launched]
    if not launches:
        return ""
    seconds = gpu_seconds(state, launches)
    spent = f"{number(seconds / 60)} GPU-minutes"
    if not any(machine.gpus for machine in state.machines.values()):
        spent = f"{duration(sum(each.seconds for each in launches))} of server time"
    engine = "" if state.capabilities.measures else f" ({state.engine})"
    reruns = f", {count(len(stored.reruns), 'rerun')} included" if stored.reruns else ""
    so_far = "took" if state.verdict else "has taken"
    return f"The study {so_far} {spent}{engine} in {count(len(launches), 'launch')}{reruns}."


def slo_text(config: StudyConfig) -> str:
    """Return the SLO in words, or an empty string for a study without one."""
    return "; ".join(slo_texts(config))


def slo_texts(config: StudyConfig) -> list[str]:
    """Return the study's SLO in words, or if a class has its own, that of each class by name."""
    if (slo := config.slo) is None:
        return []
    if not slo.classes:
        return [_limits(slo)]
    mixes = [run.workload.shares if run.workload else {} for run in config.benchmark.runs]
    texts = [f"{name}: {_limits(slo.of(name))}" for mix in mixes for name in mix]
    return list(dict.fromkeys(texts)) + ([] if all(mixes) else [f"otherwise: {_limits(slo)}"])


def load_text(stored: StoredRun, run: BenchmarkRun) -> str:
    workload = run.workload
    if workload is None:
        options = run.model_dump(mode="json", include={"profile", "constraints", "data", "args"})
        return setting({name: value for name, value in options.items() if value})
    load = "at capacity"
    if rate := common_rate(stored, run.name):
        load = f"at {number(rate)} req/s ({_COMMON_LOAD})"
    elif workload.load.scale:
        load = f"at {workload.load.scale:g} times its rate"
    elif workload.rate or workload.concurrency:
        load = f"{workload.rate:g} req/s" if workload.rate else f"{workload.concurrency} streams"
    return f"{_requests(workload)}, {load}"


def latency_load_text(stored: StoredRun) -> str:
    """Say at what load a capacity study's latency objectives are taken. It is empty without any."""
    config = stored.config
    if own := [each.label for each in config.objectives if own_load_suffix(config, each)]:
        return (
            f"Each trial has its {listing(own)} at its own capacity. The loads differ, so a trial "
            "with the longer latency may be the faster one at equal load."
        )
    rates = [
        f"{number(rate)} req/s{run_suffix(config, run.name, ' in ')}"
        for run in config.benchmark.runs
        if (rate := common_rate(stored, run.name))
    ]
    if not rates:
        return ""
    return (
        f"Every trial ran at {listing(rates)}, which is {_COMMON_LOAD}, "
        "because latencies can only be compared at one load."
    )


def workload_of(config: StudyConfig, run: str) -> Workload | None:
    return next(each.workload for each in config.benchmark.runs if each.name == run)


def run_suffix(config: StudyConfig, run: str, joint: str = ", ") -> str:
    """Return the words that name a benchmark run, which are needed only if there are several."""
    return joint + run if len(config.benchmark.runs) > 1 else ""


def _limits(slo: Slo) -> str:
    shown = [f"{name.upper()} ≤ {1000 * limit:g} ms" for name, limit in slo.limits.items()]
    return f"{listing(shown) or 'no error'} for {100 * slo.attainment:g}% of requests"


def _requests(workload: Workload) -> str:
    if shares := workload.shares:
        return f"a mix of {listing([f'{percent(s)} {name}' for name, s in shares.items()])}"
    if workload.trace:
        return f"the trace {PurePath(workload.trace).name}"
    if workload.dataset:
        return workload.dataset
    text = f"{_about(workload.prompt_tokens)} tokens in, {_about(workload.output_tokens)} out"
    if workload.turns not in (None, 1):
        text = f"sessions of {_about(workload.turns)} turns that begin with {text}"
    shared = workload.shared_prefix_tokens
    return f"{text}, {shared} shared" if shared else text


def _about(amount: int | Distribution | None) -> str:
    return f"about {amount.centre:.10g}" if isinstance(amount, Distribution) else str(amount)


def _workers(stored: StoredRun) -> Iterator[tuple[str, str]]:
    engine = "" if stored.state.capabilities.measures else f"{stored.state.engine} "
    for name, machine in stored.state.machines.items():
        parts = [count(machine.physical_cores, "physical core")] if machine.physical_cores else []
        if machine.gpus:
            memory = machine.gpus[0].memory_total_gib
            parts.insert(0, f"{len(machine.gpus)} x {engine}{machine.card} ({memory:.0f} GiB)")
        yield name, ", ".join(parts if machine.gpus else ["no GPU", *parts])
