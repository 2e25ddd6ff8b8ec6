"""Writing a run folder. Only the driver does, and only while it holds the claim."""

import shlex
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna

from optiserve.records.events import LogText
from optiserve.records.measurement import Measurement
from optiserve.records.run import RunState
from optiserve.records.trial import Repeat, Trial, TrialResult
from optiserve.store.database import attach_logs
from optiserve.store.files import replace_file, write_record, writing
from optiserve.store.layout import REQUESTS_FILE, TRIAL_FILE, Layout
from optiserve.store.memory import MemoryRun
from optiserve.store.result import result_json
from optiserve.store.stored import StoredRun
from optiserve.store.tables import results_csv


class RunFolder(MemoryRun):
    """A trial is finished once its `trial.json` exists, and that is written before all else."""

    def __init__(self, layout: Layout, state: RunState) -> None:
        super().__init__(state)
        self.layout = layout
        self.study: optuna.Study | None = None
        """Once set, each trial's logs are attached to its Optuna trial."""

    @classmethod
    def reopen(cls, stored: StoredRun) -> "RunFolder":
        if stored.damaged:
            raise stored.damaged[0]
        run = cls(stored.layout, stored.state)
        run.searched = sorted(stored.searched, key=lambda result: result.started + result.seconds)
        run.reruns = list(stored.reruns)
        return run

    def update(self, **changes: Any) -> None:
        super().update(**changes)
        write_record(self.layout.state, self.state)
        replace_file(self.layout.result, result_json(self.state, self.searched, self.reruns))
        if self.state.status != "running":
            results = [*sorted(self.searched, key=lambda result: result.number), *self.reruns]
            replace_file(self.layout.table, results_csv(results, self.state.engine))

    def record(self, result: TrialResult, seconds: float) -> None:
        folder = self._folder(result.trial)
        write_record(folder / TRIAL_FILE, result)
        super().record(result, seconds)
        if result.server and result.server.command:
            command = shlex.join(result.server.command) + "\n"
            replace_file(folder / "command.txt", command, durable=False)
        if self.study is not None and result.trial.round is None and result.launched:
            with writing(self.layout.artifacts):
                attach_logs(self.study, result.number, folder, self.layout.artifacts)

    def begin(self, trial: Trial) -> None:
        folder = self._folder(trial)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / "server.log").exists() and not (folder / "benchmarks").exists():
                return
            # What a broken or interrupted attempt measured is kept, apart from what is scored.
            aside = folder / f"attempt-{len(list(folder.glob('attempt-*'))) + 1}"
            earlier = [path for path in folder.iterdir() if not path.name.startswith("attempt-")]
            aside.mkdir()
            for path in earlier:
                shutil.move(path, aside)

    def log(self, trial: Trial, text: LogText) -> None:
        path = self._folder(trial) / f"{text.stream}.log"
        lines = text.text if text.text.endswith("\n") else f"{text.text}\n"
        # A full disk is reported by the next write of a result, where the study can stop cleanly.
        with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(lines)

    def keep(self, trial: Trial, repeat: Repeat, measurement: Measurement) -> None:
        folder = self.layout.repeat(trial, len(self.searched), repeat)
        write_record(folder / REQUESTS_FILE, measurement.levels)
        for name, text in measurement.files.items():
            replace_file(folder / Path(name).name, text, durable=False)
        failed = [
            asdict(request)
            for level in measurement.levels
            for request in level.requests
            if request.status == "error"
        ]
        if failed:
            write_record(folder / "failed_requests.json", failed)

    def _folder(self, trial: Trial) -> Path:
        return self.layout.trial(trial, len(self.searched))
