"""A trial's settings as a deployment file."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from optiserve.records.errors import InputError, OptiserveError
from optiserve.records.failure import FailureKind
from optiserve.records.notices import (
    VerdictNote,
)
from optiserve.records.trial import TrialResult
from optiserve.report.comparison import chosen_trial
from optiserve.report.deployment import Deployment, Export
from optiserve.report.formats import containers, hosted, native
from optiserve.report.kernels import kernel_warnings
from optiserve.report.notices import describe
from optiserve.report.wording import listing
from optiserve.store.stored import StoredRun
from optiserve.store.unsent import unsent_switches

FORMATS: dict[str, Callable[[Deployment], Export]] = {
    "command": native.command,
    "vllm-config": native.vllm_config,
    "docker": containers.docker,
    "kubernetes": containers.kubernetes,
    "torchserve": hosted.torchserve,
    "foundry": hosted.foundry,
}


def launch_command(stored: StoredRun, result: TrialResult) -> str:
    """The `vllm serve` line for a POSIX shell, after the study's and the tuned environment."""
    deployment = Deployment.of(stored, result)
    return deployment.shell_line(deployment.arguments)


def export_trial(stored: StoredRun, form: str, number: int | None = None) -> Export:
    """Trial `number` in one of `FORMATS`. With none, the winner, or before a verdict the best."""
    if form not in FORMATS:
        raise InputError(f"There is no format {form}.\nChoose one of {', '.join(FORMATS)}.")
    result = _find(stored, number)
    deployment = Deployment.of(stored, result)
    exported = FORMATS[form](deployment)
    return replace(exported, notices=[*_cautions(stored, result), *exported.notices])


def _find(stored: StoredRun, number: int | None) -> TrialResult:
    verdict = stored.state.verdict
    if number is None and (chosen := chosen_trial(stored)):
        return chosen
    if number is None and (verdict is None or verdict.winner is None):
        cause = verdict.summary if verdict else "No trial is complete."
        raise OptiserveError(f"{cause}\nTo export a trial all the same, name it with --trial N.")
    wanted = verdict.winner if verdict and number is None else number
    for result in stored.searched:
        if result.number == wanted:
            return result
    for damage in stored.damaged:
        if damage.path.parent == stored.layout.trials / f"{wanted:04d}":
            raise damage
    last = f", and its last is {stored.searched[-1].number}" if stored.searched else ""
    raise InputError(f"This run has no trial {wanted}{last}.\nreport.html lists them.")


def _cautions(stored: StoredRun, result: TrialResult) -> Iterator[str]:
    state, verdict = stored.state, stored.state.verdict
    if not state.capabilities.measures:
        yield f"These settings come from the {state.engine} engine: no server has run them."
    won = verdict is not None and verdict.winner == result.number
    # A winner that racing stopped was measured in full by its reruns.
    if result.failure and not (won and result.failure.kind is FailureKind.LOST_RACE):
        yield f"{str(result.trial).capitalize()} is {result.state} ({result.failure})."
    if verdict is None:
        yield f"The run has no verdict, so nothing confirms {result.trial}."
    elif verdict.winner != result.number or verdict.outcome != "better":
        yield f"This is {result.trial}. The verdict: {verdict.summary}"
    if verdict and won:
        untested = (VerdictNote.ACCURACY_UNTESTED, VerdictNote.OUTPUT_CHECK_MISSED)
        yield from (describe(notice) for notice in verdict.notices if notice.kind in untested)
    yield from map(describe, kernel_warnings([result]))
    if unsent := unsent_switches(stored, [result]):
        yield f"{unsent} Run the study again with --new."
    if secrets := Deployment.of(stored, result).secrets:
        yield f"No secret is stored. Set {listing(secrets)} where the server starts."
