"""Mends two races at the end of a level, which GuideLLM 0.8.1 loses on a busy machine.

Its receiving thread announces the end of the level and only then queues the update that ended it.
If the scheduler's poll times out in between, the scheduler leaves without that update.

And it looks for the end only as an update arrives. If the last one comes before the sending thread
has said that it stopped, the level never ends.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from guidellm.scheduler import WorkerProcessGroup

_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.25
"""How long a late update is waited for, and how often the end of a level is looked for."""
_own_updates = WorkerProcessGroup.request_updates


def deliver_every_update() -> None:
    """Replace the method of GuideLLM's worker group, as its scheduler takes no other class."""
    WorkerProcessGroup.request_updates = _every_update


async def _every_update(group: Any) -> AsyncIterator[Any]:
    delivered = 0
    watch = asyncio.create_task(_end_when_over(group.state))
    try:
        async for update in _own_updates(group):
            delivered = max(delivered, update[-1].processed_requests)
            yield update
    finally:
        watch.cancel()
    processed = group.state.update_state().state.processed_requests
    while delivered < processed:
        update = await group.messaging.get(timeout=_PATIENCE_SECONDS)
        delivered = max(delivered, update[-1].processed_requests)
        yield update


async def _end_when_over(level: Any) -> None:
    while not level.shutdown_event.is_set():
        await asyncio.sleep(_POLL_SECONDS)
        if level.send_requests_stopped_event.is_set() and level.constraint_reached_event.is_set():
            state = level.update_state().state
            if state.processed_requests == state.created_requests:
                level.requests_generated_event.set()
                level.shutdown_event.set()
