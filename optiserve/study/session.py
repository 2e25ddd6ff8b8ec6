"""One sitting of a study: check, start the workers, open the run, loop, and close it all."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeAlias

from optiserve.config.dump import dump_config
from optiserve.config.identity import study_identity
from optiserve.config.study import StudyConfig
from optiserve.records.candidate import Candidate
from optiserve.records.engine import EngineFactory
from optiserve.records.errors import OptiserveError
from optiserve.records.failure import StepFailed
from optiserve.records.machine import Machine, Slot
from optiserve.records.run import RunState
from optiserve.records.worker import Worker
from optiserve.search.search import Search
from optiserve.store.claim import claim_new
from optiserve.store.database import check_storage, open_study
from optiserve.store.files import replace_file, write_record
from optiserve.store.folder import RunFolder
from optiserve.store.stored import read_run, with_seed
from optiserve.study.clock import Clock, VirtualClock
from optiserve.study.context import Context
from optiserve.study.loop import run_loop
from optiserve.study.model_guide import ModelGuide
from optiserve.study.observer import Observer
from optiserve.study.preflight import preflight
from optiserve.study.priors import earlier_runs
from optiserve.study.resume import (
    claim_earlier,
    common_identity,
    make_latest,
    matches,
    resumed_study,
    study_folder,
)

Pool: TypeAlias = Callable[
    [StudyConfig, list[Slot], EngineFactory], AbstractContextManager[Sequence[Worker]]
]


class _Noting(Observer):
    """Keeps the notices of the set-up for the run's record."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.notices: list[str] = []

    def notice(self, text: str) -> None:
        self.notices.append(text)
        self._observer.notice(text)


def run_session(
    config: StudyConfig,
    observer: Observer,
    *,
    new: bool = False,
    resume: Path | None = None,
    when_closed: Callable[[Path], object] = lambda folder: None,
    pool: Pool | None = None,
) -> Path:
    """Returns the run folder. Once there is one, `when_closed` gets it as the last step.

    That is so however the study ends, unless it is stopped after its verdict is stored: the
    missing step then shows `finish_unreported` that the run is the one to go on with.
    `pool` makes the workers: Ray actors, unless told otherwise.
    """
    clock = Clock() if config.engine.kind == "vllm" else VirtualClock()
    noting = _Noting(observer)
    for notice in config.notices:
        noting.notice(notice)
    identity = study_identity(config)

    with ExitStack() as stack:
        claim = None if new else claim_earlier(config, identity, resume, observer)
        if claim is not None:
            stack.callback(claim.release)
        setup = preflight(config, noting)
        check_storage(config)
        priors = earlier_runs(config)
        pool = pool or partial(_ray_pool, notify=noting.notice)
        running_workers = stack.enter_context(ExitStack())
        workers = running_workers.enter_context(pool(config, setup.slots, setup.factory))
        machines = clock.run(_prepare(workers, clock, observer))
        identity |= common_identity(config, machines)

        guide = ModelGuide(config, [worker.slot for worker in workers], list(machines.values()))
        for notice in guide.notices():
            noting.notice(notice)
        if claim and matches(claim.layout, identity, observer, named=resume is not None):
            stored = read_run(claim.layout.folder)
            run = RunFolder.reopen(stored)
            config = resumed_study(config, stored, observer)
            for missing in stored.missing:
                observer.notice(f"{missing.path} is missing, so that one launch is repeated.")
            clock.credit(run.state.seconds)
        else:
            seed = config.experiment.seed
            seed = secrets.randbits(32) if seed is None else seed
            config = with_seed(guide.resolve_space(setup.flag_help), seed)
            claim = claim_new(study_folder(config))
            stack.callback(claim.release)
            run = RunFolder(claim.layout, _first_state(config, seed, identity, machines))

        replace_file(run.layout.study, dump_config(config))
        if setup.flag_help is not None:
            write_record(run.layout.vllm_flags, setup.flag_help)
        run.update(
            status="running",
            verdict=None,
            error=None,
            machines=machines,
            effective=dict(guide.effective(Candidate())),
            notices=list(dict.fromkeys([*run.state.notices, *noting.notices])),
        )
        make_latest(run.layout, observer)
        observer.opened(config, run.layout.folder, len(run.searched))

        with _recording_a_stop(run, clock, when_closed), open_study(config, run.layout) as study:
            run.study = study
            search = Search(config, study, screen=guide, priors=[*priors, *guide.priors(config)])
            context = Context(config, run, clock, observer, guide)
            clock.run(run_loop(context, workers, search, list(machines.values())))
        running_workers.close()
        when_closed(run.layout.folder)
        return run.layout.folder


def _ray_pool(
    config: StudyConfig, slots: list[Slot], factory: EngineFactory, notify: Callable[[str], None]
) -> AbstractContextManager[Sequence[Worker]]:
    from optiserve.cluster.pool import ray_workers  # Ray loads only once the study is known good

    return ray_workers(config, slots, factory, notify)


async def _prepare(
    workers: Sequence[Worker], clock: Clock, observer: Observer
) -> dict[str, Machine]:
    for worker in workers:
        worker.listener = partial(observer.event, worker.slot.name)
    outcomes = await asyncio.gather(
        *(clock.wait(worker.prepare()) for worker in workers), return_exceptions=True
    )
    machines = {}
    for worker, outcome in zip(workers, outcomes, strict=True):
        if isinstance(outcome, StepFailed):
            raise OptiserveError(
                f"Worker {worker.slot.name} could not be prepared: {outcome.failure.message}\n"
                "Mend that, then run the same command again."
            )
        if isinstance(outcome, BaseException):
            raise outcome
        machines[worker.slot.name] = outcome
    return machines


def _first_state(
    config: StudyConfig, seed: int, identity: dict[str, str], machines: Mapping[str, Machine]
) -> RunState:
    ours = {name: version(name) for name in ("optiserve", "optuna", "ray")}
    return RunState(
        name=config.experiment.name,
        engine=config.engine.kind,
        objective=config.objectives[0].label,
        seed=seed,
        started_at=datetime.now(UTC).isoformat(timespec="seconds"),
        identity=identity,
        versions=ours | next(iter(machines.values())).versions,
    )


@contextmanager
def _recording_a_stop(
    run: RunFolder, clock: Clock, when_closed: Callable[[Path], object]
) -> Iterator[None]:
    """Stores why a study stopped short of its verdict."""
    try:
        yield
    except BaseException as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        # Only our own messages are known to hold no secret.
        cause = str(error) if isinstance(error, OptiserveError) else type(error).__name__
        # The disk may be what failed, and the first error is the one to tell.
        with suppress(OptiserveError, OSError):
            if run.state.verdict is None:
                run.update(
                    status="interrupted" if interrupted else "failed",
                    error=None if interrupted else cause,
                    seconds=clock.now(),
                )
                when_closed(run.layout.folder)
        raise
