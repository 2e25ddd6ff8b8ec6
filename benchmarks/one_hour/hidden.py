"""A step time that the product is not told, and that its model cannot express exactly.

The figures are drawn from a study's name, so nobody chose them. They describe no real card.
"""

import functools
import math
import random
from dataclasses import dataclass, replace

from optiserve.gpus.catalogue import Card
from optiserve.plan.engine_args import EngineArgs
from optiserve.plan.shape import ModelShape
from optiserve.plan.speed_constants import FITTED, SpeedConstants
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import Settings
from optiserve.simulation.scheduler import StepCost

FLAG, FLAG_ON, FLAG_OFF = "performance-mode", "interactivity", "balanced"
"""The tuned flag that has an effect of its own, and its values with and without that effect."""
GAIN, NOTHING, LOSS = -1, 0, 1
"""The directions in which the flag may move a step's time."""

_MOST_OFF = 0.3
"""Each of the constants below differs from the planner's by up to this share."""
_EFFICIENCIES = ("memory", "cache", "compute", "attention", "expert")
_DURATIONS = ("layer", "launch", "sequence", "routing")
_TILES = (64, 128)
_CLIFF_TOKENS = (200, 3000)
"""The range in which the cliff lies, evenly on a log scale. It spans the useful token budgets."""
_CLIFF_HEIGHT = (0.1, 0.25)
_FLAG_EFFECT = (0.06, 0.15)
_FLAG_FADES = 256
"""The flag's effect falls towards half as steps grow, and is halfway there at so many tokens."""


@dataclass(frozen=True)
class Hidden:
    """How one study's server differs from the planner's idea of it."""

    constants: SpeedConstants
    tile: int
    """Matrix products cost the same for all steps that fill as many tiles of this many tokens."""
    cliff_tokens: int
    cliff_height: float
    """A step of more than `cliff_tokens` takes longer by this share."""
    flag_effect: float
    """With the flag on, a small step takes longer by this share. Below 0, it is a gain."""

    @classmethod
    def drawn(cls, name: str, flag_direction: int) -> "Hidden":
        draws = random.Random(f"hidden {name}")

        def off(field: str) -> float:
            return float(getattr(FITTED, field)) * draws.uniform(1 - _MOST_OFF, 1 + _MOST_OFF)

        changed = {f"{x}_efficiency": min(1.0, off(f"{x}_efficiency")) for x in _EFFICIENCIES}
        changed |= {f"{x}_seconds": off(f"{x}_seconds") for x in _DURATIONS}
        return cls(
            constants=replace(FITTED, activation_passes=off("activation_passes"), **changed),
            tile=draws.choice(_TILES),
            cliff_tokens=round(math.exp(draws.uniform(*map(math.log, _CLIFF_TOKENS)))),
            cliff_height=draws.uniform(*_CLIFF_HEIGHT),
            flag_effect=flag_direction * draws.uniform(*_FLAG_EFFECT),
        )

    def effect(self, settings: Settings) -> float:
        """Return the flag's effect on a server with these settings."""
        return self.flag_effect if settings.get(FLAG) == FLAG_ON else 0.0

    def step_cost(
        self, shape: ModelShape, card: Card, args: EngineArgs, settings: Settings
    ) -> StepCost:
        """Return the step time. Its additions depend only on a step's number of tokens."""
        smooth = StepTime(shape, card, args, self.constants).seconds
        # With no launch time, padding cannot push a step out of its CUDA graph.
        kernels = StepTime(shape, card, args, replace(self.constants, launch_seconds=0.0)).seconds
        effect = self.effect(settings)

        @functools.cache
        def padding_and_factor(tokens: float) -> tuple[float, float]:
            padded = tokens if tokens <= self.tile / 2 else self.tile * -(-tokens // self.tile)
            padding = kernels(0, 0, 1, padded) - kernels(0, 0, 1, tokens)
            cliff = self.cliff_height if tokens > self.cliff_tokens else 0.0
            flag = effect * (1 + _FLAG_FADES / (_FLAG_FADES + tokens)) / 2
            return padding, (1 + cliff) * (1 + flag)

        def seconds(
            decodes: float, context: float, chunks: float = 0, prefill: float = 0, seen: float = 0
        ) -> float:
            padding, factor = padding_and_factor(decodes + prefill)
            return (smooth(decodes, context, chunks, prefill, seen) + padding) * factor

        return seconds
