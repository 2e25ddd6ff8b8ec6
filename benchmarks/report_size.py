"""Time `optiserve report` on a simulated run of 1,000 trials, and measure the page's size.

Run `python benchmarks/report_size.py [TRIALS]`. docs/benchmarks.md has the figures.
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from optiserve.config.study import StudyConfig
from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.candidate import Candidate
from optiserve.records.machine import Slot
from optiserve.records.trial import Evidence, SentLoad, Trial, TrialResult
from optiserve.report.notices import describe
from optiserve.scoring.trial import score_trial
from optiserve.store.files import write_record
from optiserve.store.layout import TRIAL_FILE
from optiserve.store.stored import read_run
from optiserve.study.loading import parse_config
from optiserve.study.observer import Observer
from optiserve.study.session import run_session

MOST_SECONDS = 10
MOST_MEGABYTES = 15
SEARCHED = 10


def simulate(folder: Path, trials: int) -> Path:
    """A whole study of a few trials, with the others added straight from the simulated engine.

    Repeats are short: the report reads each one's metrics, and never its requests.
    """
    study = {
        "experiment": {"output_dir": str(folder), "seed": 1},
        "engine": {"kind": "simulated", "gpu": "H100"},
        "server": {"model": "Qwen/Qwen3-8B"},
        "workload": {
            "prompt_tokens": 512,
            "output_tokens": 16,
            "requests": 48,
            "load": {"concurrency": 24},
        },
        "slo": {"ttft": "700ms", "tpot": "60ms"},
        "tune": {
            "max-num-seqs": {"min": 4, "max": 128, "step": 4},
            "max-num-batched-tokens": {"min": 256, "max": 8192, "step": 256},
            "gpu-memory-utilization": {"min": 0.5, "max": 0.95, "step": 0.05},
            "block-size": {"values": [16, 32, 64]},
            "enable-prefix-caching": {"values": [True, False]},
            "enforce-eager": {"values": [True, False]},
        },
        "optimization": {"sampler": "random", "trials": min(trials, SEARCHED)},
    }
    config = parse_config(study)
    run = run_session(config, Observer(), describe)
    stored = read_run(run)
    for result in random_trials(config, range(stored.search_length, trials + 1)):
        write_record(stored.layout.trial(result.trial, stored.search_length) / TRIAL_FILE, result)
    stored.layout.finalists(stored.search_length).rename(stored.layout.finalists(trials + 1))
    return run


def random_trials(config: StudyConfig, numbers: range) -> Iterator[TrialResult]:
    rng = random.Random(1)
    engine = simulated_factory(config)(Slot("bench"), {}, lambda event: None)
    (run,) = config.benchmark.runs
    for number in numbers:
        values = {name: each.value(rng.randrange(each.size)) for name, each in config.tune.items()}
        trial = Trial(number, Candidate(values))
        server = engine.launch(config.launch(trial.candidate), number)
        repeats = range(config.benchmark.repeats)
        loads = [SentLoad(run.name, "scored", i, i, engine.measure(run, i)) for i in repeats]
        seconds = server.seconds + sum(load.measurement.seconds for load in loads)
        yield score_trial(
            config, Evidence(trial, loads=loads, server=server, worker="bench", seconds=seconds)
        )


def time_report(folder: Path) -> tuple[float, float]:
    """Wall and CPU seconds of the whole command, start-up included."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "optiserve", "report", str(folder)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    with tempfile.TemporaryDirectory() as scratch:
        stored = read_run(simulate(Path(scratch), trials))
        timings = [time_report(stored.layout.folder) for _ in range(3)]
        megabytes = stored.layout.report.stat().st_size / 1e6
    wall, cpu = (median(column) for column in zip(*timings, strict=True))
    print(f"{len(stored.searched) - 1:,} trials and a baseline, median of {len(timings)} builds")
    print(f"time: {wall:.1f} s, {cpu:.1f} s of CPU (at most {MOST_SECONDS})")
    print(f"size: {megabytes:.1f} MB (under {MOST_MEGABYTES})")
    return int(wall > MOST_SECONDS or megabytes >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
