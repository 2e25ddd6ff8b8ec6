"""Kill a study's driver again and again, and check that nothing is lost, repeated or left.

python -m tests.soak           30 SIGKILLs of a two-worker study on the stand-in
python -m tests.soak --real    the `vllm` on PATH, with one worker
"""

import argparse
import contextlib
import hashlib
import random
import subprocess
import tempfile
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
    stored = optuna.load_study(study_name=None, storage=f"sqlite:///{run.layout.database}")
    assert [trial.value for trial in stored.trials] == [result.score for result in run.searched]


def soak(study, path, kills, longest_life, rng):
    """A study that gets through is followed by a new one, until all kills are dealt."""
    kept, dealt, sittings = {}, 0, 0
    with Family() as family:
        while True:
            sittings += 1
            log = path.with_name(f"sitting-{sittings}.log")
            driver = family.start(optiserve("study", path), log)
            life = rng.uniform(0, longest_life) if dealt < kills else None
            with contextlib.suppress(subprocess.TimeoutExpired):
                assert driver.wait(life) == 0, log.read_text()
            killed = driver.poll() is None
            driver.kill()
            driver.wait()
            dealt += killed

            left = family.survivors(within=30)
            assert not left, f"processes were left: {left}"
            now = finished_trials(study)
            changed = [folder for folder, digest in kept.items() if now.get(folder) != digest]
            assert not changed, f"finished trials were lost or run again: {changed}"
            kept = now
            ending = f"kill {dealt} after {life:.1f} s" if killed else "ran to its end"
            print(f"{ending}: {len(kept)} finished launches kept, no process left", flush=True)
            if life is None:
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
        trials, kills, longest_life = 1, 3, 150
        study = real_study(folder, analysis={"finalist_validation": {"top_k": 1, "rounds": 1}})
    else:
        trials, kills, longest_life = 24, 30, 16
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
        f"{dealt} SIGKILLs over {len(runs)} whole runs: {launches} launches finished, "
        "none lost, none run twice, no process left."
    )


if __name__ == "__main__":
    main()
