"""All that can be checked on this machine before a folder or a worker exists."""

import os
from dataclasses import dataclass
from functools import partial

from optiserve.cluster.slots import local_slots
from optiserve.config.engine import EngineFactory
from optiserve.config.flags import FlagHelp, check_flags
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.engines.vllm.engine import VllmEngine
from optiserve.engines.vllm.installed import find_vllm
from optiserve.gpus.nvml import visible_gpus
from optiserve.records.errors import InputError
from optiserve.records.machine import Slot
from optiserve.store.database import check_storage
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
    check_storage(config)
    if config.execution.mode == "cluster":
        return Setup(factory, [])

    slots, notices = local_slots(config, visible_gpus(os.environ | config.env) if real else [])
    for notice in notices:
        observer.notice(notice)
    return Setup(factory, slots, _checked_help(config) if real else None)


def _checked_help(config: StudyConfig) -> FlagHelp:
    installed = find_vllm(config, os.environ)
    if installed is None:
        program = (config.execution.vllm_command or ["vllm"])[0]
        raise InputError(
            f"The program `{program}` was not found beside this Python or on PATH.\n"
            "Install vLLM, or name it in execution.vllm_command."
        )
    check_flags(config, installed.help)
    return installed.help
