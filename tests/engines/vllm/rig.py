"""A study of the stand-in, small enough to run in a moment."""

import contextlib
import os

from optiserve.engines.vllm.engine import VllmEngine
from optiserve.records.candidate import BASELINE
from optiserve.records.events import LogText
from optiserve.records.machine import Slot
from optiserve.study.loading import parse_config


def study_of(standin, faults="", *, server=None, env=None, execution=None, **sections):
    return parse_config(
        {
            "server": {"model": str(standin.model), **(server or {})},
            "env": {
                "STANDIN_FAULTS": faults,
                "OPTISERVE_CACHE_DIR": str(standin.program.parent / "cache"),
                "VLLM_CACHE_ROOT": str(standin.program.parent / "cache" / "vllm"),
                **(env or {}),
            },
            "workload": {
                "prompt_tokens": 64,
                "output_tokens": 4,
                "requests": 8,
                "load": {"concurrency": 4},
            },
            "benchmark": {"engine": "vllm"},
            "execution": {
                "vllm_command": standin.command,
                "shutdown_grace": 0.3,
                **(execution or {}),
            },
            **sections,
        }
    )


class Rig:
    """An engine in this process, with what it has emitted."""

    def __init__(self, config, slot=None, environment=None):
        self.config, self.run, self.events = config, config.benchmark.runs[0], []
        environment = dict(os.environ) if environment is None else environment
        self.engine = VllmEngine(config, slot or Slot("worker-0"), environment, self.events.append)

    def launch(self, candidate=BASELINE, seed=0):
        return self.engine.launch(self.config.launch(candidate), seed)

    def log(self):
        return "".join(event.text for event in self.events if isinstance(event, LogText))


@contextlib.contextmanager
def rig(config, slot=None, environment=None):
    made = Rig(config, slot, environment)
    with contextlib.closing(made.engine):
        yield made
