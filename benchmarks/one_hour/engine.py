"""The hidden server: the simulated engine's start-up, cache and noise, on a hidden step time."""

import time
from collections.abc import Mapping
from typing import Any
from unittest import mock

from benchmarks.one_hour.hidden import Hidden
from optiserve.config.benchmark import BenchmarkRun
from optiserve.config.study import StudyConfig
from optiserve.engines.simulated import engine as simulated
from optiserve.gpus.catalogue import find_card
from optiserve.plan.model import read_model
from optiserve.plan.step_time import StepTime
from optiserve.records.candidate import Settings
from optiserve.records.events import Emit
from optiserve.records.machine import Slot
from optiserve.records.measurement import Measurement
from optiserve.simulation.scheduler import StepCost


class HiddenEngine(simulated.SimulatedEngine):
    """An engine that the product drives as it does the simulated one."""

    def __init__(
        self,
        config: StudyConfig,
        hidden: Hidden,
        slot: Slot | None = None,
        environment: Mapping[str, str] = {},
        emit: Emit = lambda event: None,
    ) -> None:
        shape = read_model(config.model, config.server, simulated=True)
        super().__init__(config, shape, slot or Slot("hidden"), environment, emit)
        self._hidden = hidden
        self._hardware = shape, find_card(config.engine.gpu or "")
        self.cpu_seconds = 0.0
        """The time spent on standing in for a GPU, which a real study would not spend."""

    def step_cost(self, step: StepTime, settings: Settings) -> StepCost:
        return self._hidden.step_cost(*self._hardware, step.args, settings)

    def measure(self, run: BenchmarkRun, seed: int, *more: Any, **named: Any) -> Measurement:
        began = time.thread_time()
        try:
            return super().measure(run, seed, *more, **named)
        finally:
            self.cpu_seconds += time.thread_time() - began

    def measure_nominal(self, run: BenchmarkRun) -> Measurement:
        """Serve a load that is already drawn, with no noise in the server's speed."""
        with mock.patch.multiple(simulated, LAUNCH_NOISE=0.0, REPEAT_NOISE=0.0):
            return self.measure(run, seed=0)
