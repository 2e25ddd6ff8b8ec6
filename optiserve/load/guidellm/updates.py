"""Mends a race in GuideLLM 0.8.1 that loses the last request of a level on a busy machine.

Its receiving thread announces the end of the level and only then queues the update that ended it.
If the scheduler's poll times out in between, the scheduler leaves without that update.
"""

from collections.abc import AsyncIterator
from typing import Any

from guidellm.scheduler import WorkerProcessGroup

_PATIENCE_SECONDS = 30.0
_own_updates = WorkerProcessGroup.request_updates


def deliver_every_update() -> None:
    """GuideLLM's scheduler takes no other class of group, so its method is replaced."""
    WorkerProcessGroup.request_updates = _every_update


async def _every_update(group: Any) -> AsyncIterator[Any]:
    delivered = 0
    async for update in _own_updates(group):
        delivered = max(delivered, update[-1].processed_requests)
        yield update
    processed = group.state.update_state().state.processed_requests
    while delivered < processed:
        update = await group.messaging.get(timeout=_PATIENCE_SECONDS)
        delivered = max(delivered, update[-1].processed_requests)
        yield update
