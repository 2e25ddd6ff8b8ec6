"""The made-up data of the load generators' own options, as sessions that a seed fixes."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from optiserve.records.traffic import Session, Span, Turn


@dataclass(frozen=True)
class Length:
    """A token count: normal if it has a `stdev`, else uniform from `least` to `most`."""

    mean: int
    least: int
    most: int
    stdev: float = 0.0

    @classmethod
    def exactly(cls, tokens: int) -> "Length":
        return cls(tokens, tokens, tokens)

    def draw(self, generator: random.Random) -> int:
        if self.least == self.most:
            return self.least
        if not self.stdev:
            return generator.randint(self.least, self.most)
        return min(max(round(generator.gauss(self.mean, self.stdev)), self.least), self.most)


@dataclass(frozen=True)
class Synthetic:
    """One load level, which ends after `requests` or at `duration`, whichever comes first."""

    prompt: Length
    """The part of the prompt that follows the shared prefix."""
    output: Length
    prefix_tokens: int = 0
    prefixes: int = 1
    streams: int | None = None
    rate: float | None = None
    """The requests a second. With none, a request is sent whenever a stream is free."""
    burstiness: float = 1.0
    """The shape of the gamma-distributed gaps: 1 is Poisson, and infinity a constant rate."""
    requests: int | None = None
    duration: float = math.inf
    warmup: float = 0.0
    """What the window leaves out: below 1 a share of the run, else seconds or requests."""
    cooldown: float = 0.0

    def sessions(self, seed: int) -> Iterator[Session]:
        lengths = random.Random(f"lengths {seed}")
        for index, due in enumerate(self._times(random.Random(f"arrivals {seed}"))):
            prompt = self.prefix_tokens + self.prompt.draw(lengths)
            spans = (Span(index % self.prefixes, self.prefix_tokens),)
            yield Session(due, (Turn(prompt, self.output.draw(lengths), spans),))

    def _times(self, generator: random.Random) -> Iterator[float]:
        turns = itertools.count() if self.requests is None else range(self.requests)
        if self.rate is None:
            return (0.0 for _ in turns)
        shape, rate = self.burstiness, self.rate
        if math.isinf(shape):
            return (turn / rate for turn in turns)
        times = itertools.accumulate(generator.gammavariate(shape, 1 / shape) / rate for _ in turns)
        if self.requests is None or math.isfinite(self.duration):
            return times
        # Conditioned on its count, as the real generators send it: the realised rate is exact.
        drawn = list(times)
        return (time * self.requests / rate / (drawn[-1] or 1.0) for time in drawn)
