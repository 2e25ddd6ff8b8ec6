"""Runs `vllm bench serve`, follows its progress bar, and ends it if it hangs."""

import json
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from optiserve.config.benchmark import Run, Workload
from optiserve.config.secrets import Redactor
from optiserve.config.study import StudyConfig
from optiserve.load import dataset
from optiserve.load.client import Bottleneck, bypass_proxy, client_environment, python_path
from optiserve.load.generator import LoadResult, Target
from optiserve.load.process import Process
from optiserve.load.vllm_bench import arguments, report
from optiserve.records.errors import InputError
from optiserve.records.events import Emit, LogText, Progress
from optiserve.records.failure import FailureKind, StepFailed

_NAME = "`vllm bench serve`"
_REMEDY = "It is one process; with benchmark.engine: guidellm the load is spread over several."
_LOAD_BEGINS = "Starting main benchmark run"
_PROGRESS_BAR = re.compile(r"\| *(\d+)/(\d+) \[")
_PROGRESS_SECONDS = 0.25
_DOWNLOAD_SECONDS = 3600.0
_CAUSE = re.compile(r"[\w.]*(Error|Exception)\b|.*: error: ")
_REFUSAL = re.compile(r"(Value|FileNotFound|NotImplemented)Error\b|.*: error: ")


class _Abandoned(Exception):
    pass


class VllmBench:
    """It writes its records only at its end, so a run that is abandoned keeps none."""

    def __init__(
        self,
        config: StudyConfig,
        environment: Mapping[str, str],
        vllm_command: Sequence[str],
        cores: tuple[int, ...],
    ) -> None:
        self._config = config
        self._command = [*vllm_command, "bench", "serve"]
        self._cores = cores
        self._environment = client_environment({**environment, **config.env})
        self._redactor = Redactor.of(config, environment)
        self._abandoned = threading.Event()
        self._process: Process | None = None
        self._downloads: dict[str, tempfile.TemporaryDirectory[str]] = {}

    def warm(self) -> None:
        """A program that takes its options at its start cannot be started ahead."""

    def run(self, target: Target, run: Run, seed: int, timeout: float, emit: Emit) -> LoadResult:
        self._abandoned.clear()
        with tempfile.TemporaryDirectory(prefix="optiserve-bench-") as folder:
            try:
                return self._run_in(Path(folder), target, run, seed, timeout, emit)
            except _Abandoned:
                return LoadResult([], abandoned=True)

    def abandon(self) -> None:
        self._abandoned.set()

    def close(self) -> None:
        self.abandon()
        if (process := self._process) is not None:
            process.stop()
        while self._downloads:
            self._downloads.popitem()[1].cleanup()

    def _run_in(
        self, folder: Path, target: Target, run: Run, seed: int, timeout: float, emit: Emit
    ) -> LoadResult:
        options = arguments.options(target, run, seed, self._config, folder)
        tokens_due = [arguments.forced_length(options)]
        if run.workload is not None and run.workload.dataset is not None:
            prompts = self._draw(run.workload, seed, target.cache_is_reset)
            rows = ({"prompt": p.text, "output_tokens": p.output_tokens} for p in prompts)
            (folder / arguments.PROMPTS_FILE).write_text("\n".join(map(json.dumps, rows)))
            tokens_due = [prompt.output_tokens for prompt in prompts]

        argv = [*self._command, *arguments.render(options)]
        emit(LogText("benchmark", " ".join(self._redactor.argv(argv)) + "\n"))
        output = _Output(emit, self._redactor, lambda: self._process)
        needs_hub = options.get("dataset-name", "random") not in ("random", "custom")
        process = self._wait_for(argv, self._environment_for(target, needs_hub), timeout, output)
        if process.poll() != 0:
            raise self._failure(process, run, before_load=not output.load_began)
        try:
            result = json.loads((folder / arguments.RESULT_FILE).read_text())
            levels = [report.level_of(result, tokens_due)]
        except (OSError, ValueError, KeyError) as error:
            raise StepFailed(
                FailureKind.CLIENT_FAILED,
                f"{_NAME} left no usable result ({error!r}); a wrapper must share "
                f"{folder.parent} with it, or use benchmark.engine: guidellm",
            ) from None
        files = {arguments.RESULT_FILE: report.raw_json(result)}
        return LoadResult(levels, files, output.bottleneck.warnings(levels))

    def _wait_for(
        self,
        argv: list[str],
        environment: Mapping[str, str],
        timeout: float,
        output: "_Output | None" = None,
    ) -> Process:
        deadline = time.monotonic() + timeout
        try:
            process = Process(argv, environment, output, grace=1.0, cores=self._cores)
        except OSError as error:
            raise StepFailed(FailureKind.CLIENT_FAILED, f"cannot run {_NAME}: {error}") from None
        with process:
            self._process = process
            while process.wait(0.1) is None and not self._abandoned.is_set():
                if time.monotonic() > deadline:
                    raise StepFailed(
                        FailureKind.CLIENT_HUNG,
                        f"{_NAME} did not finish in {timeout:g} s; "
                        "if it needs longer, raise timeouts.benchmark",
                    )
            if process.poll() != 0 and self._abandoned.is_set():
                raise _Abandoned
        return process

    def _draw(self, workload: Workload, seed: int, cache_is_reset: bool) -> list[dataset.Prompt]:
        source = str(workload.dataset)
        if dataset.is_on_hub(source):
            source = self._download(source)
        return dataset.draw_prompts(
            source, workload.output_tokens, workload.request_count, seed, cache_is_reset
        )

    def _download(self, name: str) -> str:
        folder = self._downloads.get(name) or tempfile.TemporaryDirectory(prefix="optiserve-data-")
        self._downloads[name] = folder
        saved = Path(folder.name, f"{Path(name).name}.jsonl")
        if not saved.exists():
            argv = [sys.executable, "-P", "-m", dataset.__name__, name, str(saved)]
            environment = {**self._environment, "PYTHONPATH": python_path(self._environment)}
            process = self._wait_for(argv, environment, _DOWNLOAD_SECONDS)
            if process.poll() != 0:
                raise InputError(self._redactor.text("\n".join(process.tail()[-2:])))
        return str(saved)

    def _environment_for(self, target: Target, needs_hub: bool) -> dict[str, str]:
        environment = bypass_proxy(self._environment, urlsplit(target.base_url).hostname or "")
        # The server gets its own key or none, never one that the user holds for OpenAI.
        environment["OPENAI_API_KEY"] = target.api_key or ""
        if Path(target.tokenizer).is_dir() and not needs_hub:
            environment["HF_HUB_OFFLINE"] = "1"
        return environment

    def _failure(self, process: Process, run: Run, before_load: bool) -> Exception:
        lines = [line.strip() for line in reversed(process.tail()) if line.strip()]
        cause = next(filter(_CAUSE.match, lines), lines[0] if lines else "no output")
        cause = self._redactor.text(cause)
        # Its optional first request raises the same error as a bad option does.
        if before_load and _REFUSAL.match(cause) and "Initial test run" not in cause:
            return InputError(
                f"{_NAME} refuses the run {run.name!r}: {cause}\n"
                "Correct it under benchmark.runs; `vllm bench serve --help=all` lists the options."
            )
        return StepFailed(
            FailureKind.CLIENT_FAILED, f"{_NAME} exited with {process.poll()}: {cause}"
        )


class _Output:
    """Turns the progress bar into events, and passes the other lines on to the log."""

    def __init__(
        self, emit: Emit, redactor: Redactor, process: Callable[[], Process | None]
    ) -> None:
        self._emit = emit
        self._redactor = redactor
        self._reported = 0.0
        self.load_began = False
        self.bottleneck = Bottleneck(lambda: p.pids() if (p := process()) else [], _REMEDY)

    def __call__(self, line: str) -> None:
        self.load_began |= _LOAD_BEGINS in line
        bar = _PROGRESS_BAR.search(line)
        if bar and self.load_began:
            done, total = int(bar[1]), int(bar[2])
            if done == total or time.monotonic() - self._reported >= _PROGRESS_SECONDS:
                self._reported = time.monotonic()
                self.bottleneck.sample()
                self._emit(Progress("measuring", done, total))
        elif line.strip() and not bar:
            self._emit(LogText("benchmark", self._redactor.text(line) + "\n"))
