"""All that can be checked on this machine before a folder or a worker exists."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from optiserve.cluster.slots import local_slots
from optiserve.config.gpu_fit import gpu_counts
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.engines.vllm.installed import require_vllm
from optiserve.flags.help import FlagHelp
from optiserve.gpus.nvml import visible_gpus
from optiserve.plan.planner import Planner
from optiserve.plan.proposal import fewest_gpus
from optiserve.records.engine import EngineFactory
from optiserve.records.errors import InputError
from optiserve.records.machine import Gpu, Machine, Slot
from optiserve.study.observer import Observer


@dataclass(frozen=True)
class Setup:
    factory: EngineFactory
    slots: list[Slot]
    """Empty for a cluster, whose nodes decide."""
    flag_help: FlagHelp | None = None
    """This machine's, if the servers run here."""


def preflight(config: StudyConfig, observer: Observer) -> Setup:
    if config.engine.kind == "replay":
        raise InputError(
            f"{config.where('engine')}: the replay engine has no study file.\n"
            "Run `optiserve replay TABLE.csv` instead."
        )
    real = config.engine.kind == "vllm"
    factory = partial(VllmEngine, config) if real else simulated_factory(config)
    if config.execution.mode == "cluster":
        return Setup(factory, [])

    slots, notices = cut_workers(config, visible_gpus(os.environ | config.env) if real else [])
    for notice in notices:
        observer.notice(notice)
    return Setup(factory, slots, require_vllm(config, os.environ).help if real else None)


def cut_workers(config: StudyConfig, gpus: Sequence[Gpu]) -> tuple[list[Slot], list[str]]:
    """`local_slots`, but where `tune: auto` leaves the size open, as small as the model allows."""
    execution = config.execution
    allocation = execution.gpu_allocation
    sized = allocation.workers or allocation.gpus_per_trial or max(gpu_counts(config)) > 1
    if config.auto_tune and execution.mode == "local_parallel" and not sized:
        planner = Planner.for_study(config, Machine(tuple(gpus)))
        size = fewest_gpus(config, planner, len(gpus) or config.engine.count)
        allocation = allocation.model_copy(update={"gpus_per_trial": size})
        execution = execution.model_copy(update={"gpu_allocation": allocation})
    return local_slots(config.model_copy(update={"execution": execution}), gpus)
