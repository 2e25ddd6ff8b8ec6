"""Kill a study's driver again and again, and check that nothing is lost, repeated or left.

python -m tests.soak           30 SIGKILLs of a two-worker study on the stand-in
python -m tests.soak --real    the `vllm` on PATH, with one worker
"""

import argparse
import contextlib
import hashlib
import itertools
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import optuna

from optiserve.store.stored import read_run
from tests.descendants import Family
from tests.real.studies import real_study
from tests.standin.harness import StandIn
from tests.studies import latest, optiserve, standin_study, two_workers, write_study


def finished_trials(study):
    """A digest of each finished trial and its earlier attempts, which a second launch adds to."""
    return {
        path.parent: hashlib.sha256(
            path.read_bytes()
            + b"".join(str(p).encode() for p in sorted(path.parent.glob("attempt-*")))
        ).hexdigest()
        for path in latest(study).parent.glob("[0-9]*/**/trial.json")
    }


def check_finished_run(folder, trials):
    run = read_run(folder)
    assert run.state.status == "completed", run.state
    assert [result.number for result in run.searched] == list(range(trials + 1))
    assert len({result.candidate.key for result in run.searched}) == trials + 1
    assert {result.state for result in (*run.searched, *run.reruns)} == {"complete"}
    assert run.reruns
    stored = optuna.load_study(
        study_name=run.state.name, storage=f"sqlite:///{run.layout.database}"
    )
    assert [trial.value for trial in stored.trials] == [result.score for result in run.searched]


def await_moment(driver, log, longest_life, rng):
    """A random moment of the start-up one time in six, else one after the first launch.

    Counting from the launch keeps the kills inside the study however slow the machine is.
    """
    if rng.random() > 1 / 6:
        while driver.poll() is None and "launching" not in log.read_text():
            time.sleep(0.05)
    with contextlib.suppress(subprocess.TimeoutExpired):
        driver.wait(rng.uniform(0, longest_life))


def soak(study, path, kills, longest_life, rng):
    """The kills dealt in each stage. A study that gets through is followed by a new one."""
    kept, dealt = {}, Counter()
    with Family() as family:
        for sitting in itertools.count(1):
            log = path.with_name(f"sitting-{sitting}.log")
            driver = family.start(optiserve("study", path), log)
            last = dealt.total() == kills
            if last:
                driver.wait()
            else:
                await_moment(driver, log, longest_life, rng)
            driver.kill()
            assert driver.wait() in (0, -signal.SIGKILL), log.read_text()
            ending = "ran to its end"
            if driver.returncode:
                stages = re.findall(r"^(\w+): \d+ (?:of \d+ )?done", log.read_text(), re.M)
                dealt[stage := stages[-1] if stages else "start-up"] += 1
                ending = f"kill {dealt.total()}, in the {stage}"

            left = family.survivors(within=30)
            assert not left, f"processes were left: {left}"
            now = finished_trials(study)
            changed = [folder for folder, digest in kept.items() if now.get(folder) != digest]
            assert not changed, f"finished trials were lost or run again: {changed}"
            kept = now
            print(f"{ending}: {len(kept)} finished launches kept, no process left", flush=True)
            if last:
                break
    return dealt, len(kept)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--kills", type=int, help="default: 30, or 3 with --real")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Runs and logs are in {folder}")

    if options.real:
        trials, kills, longest_life = 1, 3, 100
        study = real_study(folder, analysis={"finalist_validation": {"top_k": 1, "rounds": 1}})
    else:
        trials, kills, longest_life = 12, 30, 5
        study = standin_study(
            folder,
            StandIn(folder),
            "stubborn_engine if max-num-seqs>=50",
            tune={"max-num-seqs": {"min": 5, "max": 64, "step": 1}},
            optimization={"sampler": "tpe", "trials": trials},
            benchmark={"repeats": 2},
            analysis={"finalist_validation": {}},
            execution=two_workers(),
        )
    path = write_study(folder, study)
    rng = random.Random(options.seed)
    dealt, launches = soak(study, path, options.kills or kills, longest_life, rng)
    runs = [path.parent for path in latest(study).parent.glob("[0-9]*/run.json")]
    for run in runs:
        check_finished_run(run, trials)
    print(
        f"{dealt.total()} SIGKILLs {dict(dealt)} over {len(runs)} whole runs: "
        f"{launches} launches finished, none lost, none run twice, no process left."
    )


if __name__ == "__main__":
    main()
