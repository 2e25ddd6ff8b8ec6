"""A launched simulated engine, in a line."""

from optiserve.engines.simulated.engine import simulated_factory
from optiserve.records.machine import Slot
from optiserve.scoring.metrics import summarize
from optiserve.study.loading import parse_config


def study(settings=None, gpu="H100", count=1, **sections):
    if "benchmark" not in sections:
        sections.setdefault("workload", workload())
    return parse_config(
        {
            "server": {"model": "Qwen/Qwen3-8B", "max-model-len": 8192, **(settings or {})},
            "engine": {"kind": "simulated", "gpu": gpu, "count": count},
            "tune": {"block-size": {"values": [64]}},
            **sections,
        }
    )


def workload(prompt=1024, output=64, requests=200, shared=0, **load):
    return {
        "prompt_tokens": prompt,
        "output_tokens": output,
        "shared_prefix_tokens": shared,
        "requests": requests,
        "load": load or {"concurrency": 16},
    }


def engine_of(config):
    return simulated_factory(config)(Slot("w"), {}, lambda event: None)


class Launched:
    def __init__(self, settings=None, seed=0, **sections):
        self.config = study(settings, **sections)
        self.run = self.config.benchmark.runs[0]
        self.engine = engine_of(self.config)
        self.facts = self.engine.launch(self.config.launch(), seed)

    def measure(self, seed=0, give_up=None):
        return self.engine.measure(self.run, seed, give_up)

    def metrics(self, seed=0):
        return summarize(self.measure(seed).levels, self.config.slo)
