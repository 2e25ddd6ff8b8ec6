"""A load generator as an engine would hold it, with what it emitted."""

import os
from collections import Counter

from optiserve.config.benchmark import BenchmarkRun, Generators
from optiserve.load.registry import GENERATORS
from optiserve.records.events import LogText
from optiserve.records.load import Target, Tokenizer
from optiserve.records.traffic import Span, Turn
from optiserve.study.loading import parse_config

KEY = "sk-quite-secret-0123456789"


def workload(concurrency=4, rate=None, **fields):
    load = {"concurrency": concurrency} if rate is None else {"rate": rate}
    sizes = {} if "dataset" in fields else {"prompt_tokens": 64, "output_tokens": 4}
    return {"workload": {"requests": 8, **sizes, "load": load, **fields}}


def conversation(first_text, pause=0.0, new=40, reply=8):
    """Three turns, each of which adds `new` tokens to the one before it and to its reply."""
    spans, turns = (), []
    for number in range(3):
        text, length = first_text + 2 * number, new + (new + reply) * number
        spans += (Span(text, length),)
        turns.append(Turn(length, reply, spans, pause, text + 1 if number < 2 else None))
        spans += (Span(text + 1, length + reply),)
    return tuple(turns)


def serve(standin, *flags, **environment):
    return standin.serve("--served-model-name", "served", *flags, **environment)


def statuses(level):
    return Counter(request.status for request in level.requests)


class Driver:
    def __init__(self, engine, standin, environment=os.environ, command=None, study=None, **env):
        self.model = str(standin.model)
        self.config = parse_config(
            {
                "server": {"model": self.model, "api-key": KEY},
                "env": env,
                "tune": {"max-num-seqs": {"values": [1, 2]}},
                "slo": {"ttft": "150ms", "tpot": "1s"},
                "benchmark": {"engine": engine},
                **workload(),
                **(study or {}),
            }
        )
        self.generators = Generators(GENERATORS, engine)
        command = command or standin.command
        self.generator = self.generators.spec.create(self.config, environment, command, ())
        self.events = []

    def __enter__(self):
        self.generator.warm()
        return self

    def __exit__(self, *_):
        self.generator.close()

    def run(self, url, options, seed=1, timeout=120, drawn=None, **target):
        """Against a stand-in that serves the name `served`, unless `target` says otherwise."""
        self.events = []
        tokenizer = Tokenizer(target.pop("tokenizer", self.model))
        target = Target(url, **{"model": "served", "tokenizer": tokenizer, **target})
        run = BenchmarkRun.model_validate({"name": "test", **options}, context=self.generators)
        run = run.with_value("drawn", drawn) if drawn else run
        return self.generator.run(target, run, seed, timeout, self.events.append)

    @property
    def log(self):
        return "".join(event.text for event in self.events if isinstance(event, LogText))
