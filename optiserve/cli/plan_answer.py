"""The answer to `optiserve plan`: the planner's, and on request a real server's."""

import os
from contextlib import closing
from dataclasses import dataclass, field, replace

from optiserve.cli.plan_question import Question
from optiserve.config.dimension import Dimension
from optiserve.flags.parallelism import gpus_needed
from optiserve.gpus.nvml import visible_gpus
from optiserve.plan.assessment import Assessment, assess
from optiserve.plan.model import read_model
from optiserve.plan.planner import Planner
from optiserve.plan.proposal import propose_space
from optiserve.plan.shape import UnknownModel
from optiserve.records.candidate import Candidate, Settings
from optiserve.records.errors import InputError
from optiserve.records.failure import StepFailed
from optiserve.records.machine import Slot
from optiserve.records.measurement import ServerFacts


@dataclass(frozen=True)
class Answer:
    question: Question
    reason: str
    planner: Planner | None = None
    assessment: Assessment | None = None
    """None, like `planner`, for a model that the planner cannot size."""
    space: dict[str, Dimension] = field(default_factory=dict)
    """What the study's `tune: auto` would search."""
    measured: ServerFacts | None = None
    launch_failure: str | None = None


def answer(question: Question, *, measure: bool) -> Answer:
    if measure and question.simulated:
        raise InputError("--measure starts real vLLM.\nRemove the study's simulated engine.")
    found = _planned(question)
    if not measure:
        return found
    try:
        needed = found.assessment.needed if found.assessment else {}
        return replace(found, measured=_launch(question, needed))
    except StepFailed as error:
        return replace(found, launch_failure=str(error))


def _planned(question: Question) -> Answer:
    try:
        shape = read_model(question.model, question.settings, simulated=question.simulated)
    except UnknownModel as error:
        return Answer(question, f"Unknown. {error} Use --measure to ask vLLM itself.")
    planner = Planner(shape, question.hardware, question.version)
    found = assess(planner, question.settings, question.env, question.traffic)
    space = {}
    if question.study and question.study.auto_tune:
        gpus = question.study.execution.gpu_allocation.gpus_per_trial or question.hardware.count
        space = propose_space(question.config(), planner, gpus or 1, question.flags)
    return Answer(question, " ".join([found.plan.reason, *shape.notes]), planner, found, space)


def _launch(question: Question, needed: Settings) -> ServerFacts:
    from optiserve.engines.vllm.engine import VllmEngine

    gpus = sorted(visible_gpus(question.env), key=lambda gpu: -gpu.memory_free_gib)
    devices = tuple(gpu.uuid for gpu in gpus[: gpus_needed(question.settings)])
    config = question.config()
    engine = VllmEngine(config, Slot("plan", devices), os.environ, lambda _: None)
    with closing(engine):
        return engine.launch(config.launch(Candidate(dict(needed))), seed=0)
