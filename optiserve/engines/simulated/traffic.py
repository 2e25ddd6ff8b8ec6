"""One load level of a benchmark run, as lengths and arrival times that a seed fixes."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

from optiserve.simulation.sequence import Sequence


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
class Traffic:
    """It ends with `requests` or at `duration`, whichever comes first."""

    prompt: Length
    """After the prefix."""
    output: Length
    prefix_tokens: int = 0
    prefixes: int = 1
    streams: int | None = None
    rate: float | None = None
    """With none, a request is sent whenever a stream is free."""
    burstiness: float = 1.0
    """The shape of the gamma-distributed gaps: 1 is Poisson, and infinity a constant rate."""
    requests: int | None = None
    duration: float = math.inf
    warmup: float = 0.0
    """Left out of the window: a share of the run below 1, else seconds or requests."""
    cooldown: float = 0.0

    def sequences(self, seed: int) -> Iterator[Sequence]:
        lengths = random.Random(f"lengths {seed}")
        for index, due in enumerate(self._arrivals(random.Random(f"arrivals {seed}"))):
            prompt = self.prefix_tokens + self.prompt.draw(lengths)
            output = self.output.draw(lengths)
            yield Sequence(prompt, output, self.prefix_tokens, index % self.prefixes, due)

    def _arrivals(self, generator: random.Random) -> Iterator[float]:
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
