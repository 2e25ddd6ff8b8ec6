"""The study's time: the wall clock, or a virtual one for engines that only compute durations."""

import asyncio
import heapq
import itertools
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Clock:
    """The wall clock. The loop waits only through its three awaitables."""

    def __init__(self) -> None:
        self._origin = -self._ticks()

    def now(self) -> float:
        """Return the seconds into the study."""
        return self._origin + self._ticks()

    def credit(self, seconds: float) -> None:
        """Count the time that an earlier session of this study took."""
        self._origin += seconds

    async def wait(self, work: Awaitable[T]) -> T:
        """Wait for a worker."""
        return await work

    async def elapse(self, seconds: float) -> None:
        """Let a step's duration pass. On the wall clock, it has passed already."""

    async def compute(self, work: Callable[[], T]) -> T:
        """Do the driver's own slow work, such as fitting a model, without stalling the workers."""
        return await asyncio.to_thread(work)

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` to its end. An interrupt cancels it, and is raised once it has cleaned up.

        The loop gets a thread of its own, since a notebook's thread is running one already.
        """
        loop = self._new_loop()
        task = loop.create_task(main)
        finished = threading.Event()

        def serve() -> None:
            try:
                with suppress(BaseException):  # `task.result()` raises it in the caller's thread
                    loop.run_until_complete(task)
                loop.run_until_complete(loop.shutdown_asyncgens())
                loop.run_until_complete(loop.shutdown_default_executor())
            finally:
                loop.close()
                finished.set()

        threading.Thread(target=serve, name="optiserve-study", daemon=True).start()
        try:
            # In slices, because a signal that lands on another thread does not end a wait.
            while not finished.wait(0.2):
                pass
        except KeyboardInterrupt:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
            finished.wait()
            raise
        return task.result()

    def _ticks(self) -> float:
        return time.monotonic()

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop()


class VirtualClock(Clock):
    """A clock that stands still while anything computes, then jumps to the end of the next step."""

    def __init__(self) -> None:
        self._time = 0.0
        self._awaited = 0
        self._sleepers: list[tuple[float, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        super().__init__()

    async def wait(self, work: Awaitable[T]) -> T:
        self._awaited += 1
        try:
            return await work
        finally:
            self._awaited -= 1

    async def elapse(self, seconds: float) -> None:
        alarm = asyncio.get_running_loop().create_future()
        heapq.heappush(self._sleepers, (self._time + seconds, next(self._order), alarm))
        await alarm

    async def compute(self, work: Callable[[], T]) -> T:
        return work()

    def _ticks(self) -> float:
        return self._time

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.SelectorEventLoop(_IdleSelector(self._jump))

    def _jump(self) -> bool:
        while self._sleepers and not self._awaited:
            due, _, alarm = heapq.heappop(self._sleepers)
            if not alarm.cancelled():
                self._time = due
                alarm.set_result(None)
                return True
        return False


class _IdleSelector(selectors.DefaultSelector):
    """An event loop blocks in its selector just when no task can run: the moment to jump."""

    def __init__(self, jump: Callable[[], bool]) -> None:
        super().__init__()
        self._jump = jump

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0 if timeout != 0 and self._jump() else timeout)
