"""32 simulated workers and 1,000 trials, with the search's real time charged to the clock."""

import gc
import sys
import time
from collections.abc import Callable
from statistics import median

import optuna
import psutil

from benchmarks.search_figures import judged
from optiserve.cluster.local_worker import LocalWorker
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.candidate import Candidate
from optiserve.records.machine import Slot
from optiserve.records.notices import Notice, StopReason
from optiserve.records.trial import Trial
from optiserve.report.notices import describe
from optiserve.search.search import Search
from optiserve.store.database import create_study
from optiserve.store.memory import MemoryRun
from optiserve.store.mirror import OptunaMirror
from optiserve.study.clock import T, VirtualClock
from optiserve.study.context import Context
from optiserve.study.loading import parse_config
from optiserve.study.loop import run_loop

WORKERS = 32
TRIALS = 1000
_EVERY = 200

STUDY = {
    "experiment": {"seed": 0},
    "engine": {"kind": "simulated", "gpu": "L4", "count": WORKERS},
    "execution": {"mode": "local_parallel"},
    "server": {"model": "Qwen/Qwen3-8B", "max-model-len": 4096},
    "workload": {
        "prompt_tokens": 512,
        "output_tokens": 128,
        "requests": 96,
        "load": {"concurrency": 48},
    },
    "tune": {
        "gpu-memory-utilization": {"min": 0.7, "max": 0.98, "step": 0.01},
        "max-num-seqs": {"min": 8, "max": 256, "step": 8},
        "max-num-batched-tokens": {"min": 256, "max": 16384, "step": 256},
        "block-size": [16, 32, 64],
        "kv-cache-dtype": ["auto", "fp8"],
        "enforce-eager": [False, True],
    },
    "optimization": {"sampler": "auto", "trials": TRIALS},
}


class _ChargingClock(VirtualClock):
    """A virtual clock on which the driver's own work takes as long as it really did."""

    async def compute(self, work: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = work()
        await self.elapse(time.perf_counter() - began)
        return result


class _TimedSearch(Search):
    """Races as usual, but never stops early, so that it gets to its last trial."""

    def __init__(self, config: StudyConfig, study: optuna.Study) -> None:
        super().__init__(config, OptunaMirror(study, config, {}), screen=None)
        self.seconds: list[float] = []
        self.megabytes: list[float] = []
        self.objects: list[int] = []
        self._process = psutil.Process()

    def ask(self, fits: Callable[[Candidate], bool]) -> Trial | None:
        began = time.perf_counter()
        trial = super().ask(fits)
        if trial is not None:
            self.seconds.append(time.perf_counter() - began)
            if len(self.seconds) % _EVERY == 0:
                gc.collect()
                self.objects.append(sys.getallocatedblocks())
                self.megabytes.append(self._process.memory_info().rss / 1e6)
        return trial

    def _reason_to_stop(self) -> Notice | None:
        return StopReason.TRIALS_USED(trials=TRIALS) if len(self.seconds) >= TRIALS else None


def scale() -> None:
    config = parse_config(dict(STUDY))
    factory = simulated_factory(config)
    workers = [LocalWorker(Slot(f"gpu-{i}", (str(i),)), factory) for i in range(WORKERS)]
    search = _TimedSearch(config, create_study(config, None, "scale"))
    run, clock = MemoryRun.of(config, 0, describe), _ChargingClock()
    clock.run(run_loop(Context(config, run, clock), workers, search))

    baseline, *tuned = run.searched
    span = max(r.started + r.seconds for r in tuned) - (baseline.started + baseline.seconds)
    busy = sum(result.seconds for result in tuned) / (WORKERS * span)
    print(
        f"  {len(tuned)} trials of {median(r.seconds for r in tuned):.0f} s at the median; "
        f"workers busy {busy:.1%}  {judged(busy >= 0.9, 'at least 90%')}"
    )
    last = search.seconds[-50:]
    print(
        f"  the last 50 suggestions: median {median(last):.3f} s, slowest {max(last):.3f} s  "
        + judged(max(last) < 2, "under 2 s")
    )
    # Resident memory stays flat while it refills what early fits freed, so it cannot judge a slope.
    early, middle, late = search.objects[::2]
    linear = judged(late - middle <= 1.25 * (middle - early), "no faster than the trials")
    print(
        f"  live objects: {middle - early:+,} over trials 200 to 600, "
        f"{late - middle:+,} over 600 to 1,000  {linear}"
    )
    print(f"  resident MB every {_EVERY} trials:", *(f"{size:.0f}" for size in search.megabytes))
