"""What a study would do on this machine, found out without starting anything."""

import os
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.flag_checks import flag_problems
from optiserve.config.gpu_fit import gpu_counts
from optiserve.config.secrets import Redactor
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import check_simulable
from optiserve.engines.vllm.installed import InstalledVllm, find_vllm
from optiserve.flags.help import FlagHelp
from optiserve.flags.rendering import serve_command
from optiserve.gpus.nvml import visible_gpus
from optiserve.load.generator import Target
from optiserve.load.timeouts import benchmark_timeout
from optiserve.load.vllm_bench.arguments import options, render
from optiserve.records.candidate import Candidate
from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu, Machine, Slot, is_cpu_build
from optiserve.search.space import Space
from optiserve.study.planner_predictor import PlannerPredictor
from optiserve.study.preflight import cut_workers, require_file_engine

_CANDIDATES_SHOWN = 8


@dataclass(frozen=True)
class ServerCommand:
    """With secrets redacted, and without the port and devices that its worker adds."""

    label: str
    env: dict[str, str]
    argv: list[str]


@dataclass(frozen=True)
class BenchmarkCommand:
    name: str
    generator: str
    timeout: float
    argv: list[str] | None
    """None for GuideLLM, which is called as a library, and for a load that is yet to be found."""


@dataclass
class Preview:
    config: StudyConfig
    """With `tune: auto` filled in."""
    space_size: int = 0
    trials: int | None = None
    """Tuned launches at most; None if only a time budget ends the search."""
    vllm_version: str | None = None
    slots: list[Slot] = field(default_factory=list)
    commands: list[ServerCommand] = field(default_factory=list)
    """The baseline's, and those of the first candidates in grid order."""
    benchmarks: list[BenchmarkCommand] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def preview(config: StudyConfig) -> Preview:
    """What this machine lacks gives a notice, since the study may be meant for another."""
    notices = list(config.notices)
    installed, gpus = None, list[Gpu]()
    require_file_engine(config)
    if config.engine.capabilities.simulates_card:
        check_simulable(config)
    elif config.execution.mode == "cluster":
        notices.append("GPUs and flags are checked on the cluster's nodes, when the study starts.")
    else:
        installed, gpus = _installed(config, notices), visible_gpus(os.environ | config.env)
    help, version = (installed.help, installed.version) if installed else (None, None)
    slots = _slots(config, gpus, version, notices)
    machine = Machine(tuple(gpus), versions={"vllm": version} if version else {})
    config = _planned(config, slots, machine, help, notices)

    space, redactor = Space(config), Redactor.of(config, os.environ)
    candidates = [Candidate()] * config.baseline.enabled
    candidates += map(space.candidate, islice(space.grid(), _CANDIDATES_SHOWN))
    return Preview(
        config,
        space.size,
        _trials(config, space),
        version,
        slots,
        [_server_command(config, each, help, redactor) for each in candidates],
        [_benchmark_command(config, run, redactor) for run in config.benchmark.runs],
        [redactor.text(" ".join(notice.splitlines())) for notice in dict.fromkeys(notices)],
    )


def _installed(config: StudyConfig, notices: list[str]) -> InstalledVllm | None:
    try:
        installed = find_vllm(config, os.environ)
    except InputError as error:
        notices.append(str(error))
        return None
    if installed is None:
        program = (config.execution.vllm_command or ["vllm"])[0]
        notices.append(f"`{program}` was not found here, so no flag was checked against it.")
    else:
        notices += flag_problems(config, installed.help)
    return installed


def _slots(
    config: StudyConfig, gpus: list[Gpu], version: str | None, notices: list[str]
) -> list[Slot]:
    simulated, mode = config.engine.capabilities.simulates_card, config.execution.mode
    try:
        slots, found = cut_workers(config, gpus)
    except InputError as error:
        if simulated:
            raise
        slots, found = [], [str(error)]
    if not (gpus or found or simulated or mode == "cluster" or is_cpu_build(version)):
        found = [f"No GPU was found here. A trial needs up to {max(gpu_counts(config))}."]
    notices += found
    return slots


def _planned(
    config: StudyConfig,
    slots: list[Slot],
    machine: Machine,
    help: FlagHelp | None,
    notices: list[str],
) -> StudyConfig:
    """A model on the Hub is read only for `tune: auto`, so that other studies need no network."""
    at_hand = config.engine.capabilities.simulates_card or Path(config.model).is_absolute()
    if not (config.auto_tune or at_hand):
        return config
    if not slots:
        allocation = config.execution.gpu_allocation
        sizes = [len(worker.devices) for worker in allocation.workers]
        size = allocation.gpus_per_trial or max(sizes or gpu_counts(config))
        slots = [Slot("worker", tuple(map(str, range(size))))]
    predictor = PlannerPredictor(config, slots, [machine])
    notices += predictor.notices()
    if config.auto_tune and config.engine.capabilities.measures:
        notices.append("`tune: auto` is resolved again, for the GPUs that the study runs on.")
    return predictor.resolve_space(help)


def _trials(config: StudyConfig, space: Space) -> int | None:
    search, most = config.optimization, space.size
    if search.sampler == "one_at_a_time":
        most = min(most, sum(axis.size for axis in space.axes))
    if search.trials is None:
        return most if search.sampler in ("grid", "one_at_a_time") else None
    return min(search.trials, most)


def _server_command(
    config: StudyConfig, candidate: Candidate, help: FlagHelp | None, redactor: Redactor
) -> ServerCommand:
    launch = config.launch(candidate)
    settings = dict(launch.settings)
    settings["host"] = settings.get("host") or config.execution.host
    program = config.execution.vllm_command or ["vllm"]
    argv = redactor.argv([*program, *serve_command(config.model, settings, help)])
    env = redactor.data(dict(launch.env))
    return ServerCommand(redactor.text(str(candidate)), env, argv)


def _benchmark_command(
    config: StudyConfig, run: BenchmarkRun, redactor: Redactor
) -> BenchmarkCommand:
    generator = (
        "the simulator" if config.engine.capabilities.simulates_card else config.benchmark.engine
    )
    argv = None
    if generator == "vllm" and not (run.workload and run.workload.capacity):
        names = config.server.get("served-model-name") or config.model
        served = str(names[0] if isinstance(names, list) else names)
        target = Target(f"http://{config.execution.host}:PORT", served, config.model, None)
        words = render(options(target, run, 0, config, Path("FOLDER")))
        argv = redactor.argv(["vllm", "bench", "serve", *words])
    return BenchmarkCommand(run.name, generator, benchmark_timeout(config, run), argv)
