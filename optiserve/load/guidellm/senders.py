"""What runs inside GuideLLM's sender processes. It must stay quick to import."""

import asyncio
import os
import random
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

# httpx would import these at its first request, inside the measured window of every run.
import anyio._backends._asyncio  # noqa: F401
import httpcore  # noqa: F401
from guidellm.backends.openai.http import OpenAIHTTPBackend
from guidellm.scheduler import AsyncPoissonStrategy
from pydantic import PrivateAttr

ADAPTER_COLUMN = "adapter"
_adapter: ContextVar[str | None] = ContextVar("adapter", default=None)


class Backend(OpenAIHTTPBackend):  # type: ignore[misc]
    """Sends each request to the LoRA adapter that it names, and never through a proxy."""

    async def process_startup(self) -> None:
        # A sender talks to the server alone; the child keeps the proxy for Hub datasets.
        os.environ["no_proxy"] = "*"
        await super().process_startup()

    async def resolve(self, request: Any, *context: Any) -> AsyncIterator[Any]:
        _adapter.set(request.columns.get(ADAPTER_COLUMN, [None])[0])
        async for update in super().resolve(request, *context):
            yield update

    async def default_model(self) -> str:
        return _adapter.get() or str(await super().default_model())


class OnePoissonStream(AsyncPoissonStrategy):  # type: ignore[misc]
    """A single Poisson process, however many senders there are.

    GuideLLM's senders each draw the same gaps, so requests come in clumps. Here each computes
    the same whole schedule, and a shared counter deals out its arrivals.
    """

    count: int | None = None
    """If set, exactly this many arrive, the last of them at `count / rate`."""

    _arrivals: list[float] = PrivateAttr(default_factory=list)
    _gaps: random.Random | None = PrivateAttr(None)

    async def next_request_time(self, worker_index: int) -> float:
        start: float = await self.get_processes_start_time()
        number: int = self.next_request_index()
        if self.count is not None and number > self.count:
            await asyncio.Event().wait()
        return start + self._arrival(number)

    def _arrival(self, number: int) -> float:
        if self._gaps is None:
            self._gaps = random.Random(self.random_seed)
        arrivals = self._arrivals
        while len(arrivals) < (self.count or number):
            arrivals.append(sum(arrivals[-1:]) + self._gaps.expovariate(self.rate))
        stretch = 1.0 if self.count is None else self.count / self.rate / arrivals[-1]
        return stretch * arrivals[number - 1]
