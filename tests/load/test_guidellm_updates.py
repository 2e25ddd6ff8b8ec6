"""The end of a level, staged on GuideLLM's own state: the real race is too rare to wait for."""

import asyncio
import threading
import time
from types import SimpleNamespace

from guidellm.scheduler import SynchronousStrategy
from guidellm.scheduler.worker_group import WorkerGroupState
from guidellm.schemas import RequestInfo

from optiserve.load.guidellm.updates import _every_update

EVENTS = (
    "stop_send_requests_event",
    "send_requests_stopped_event",
    "requests_generated_event",
    "constraint_reached_event",
    "shutdown_event",
    "error_event",
)


def test_a_level_ends_when_its_last_update_beats_the_sending_thread():
    async def stage():
        updates = asyncio.Queue()
        messaging = SimpleNamespace(get=lambda timeout: asyncio.wait_for(updates.get(), timeout))
        events = {name: threading.Event() for name in EVENTS}
        level = WorkerGroupState(
            time.time(), [], SynchronousStrategy(), {}, messaging=messaging, **events
        )
        group = SimpleNamespace(state=level, messaging=messaging, **events)
        level.update_state(RequestInfo(request_id="last", status="queued"))
        level.constraint_reached_event.set()
        last = RequestInfo(request_id="last", status="cancelled")
        updates.put_nowait(level.received_callback((None, "last", last)))
        level.stop_send_requests_event.set()
        level.send_requests_stopped_event.set()
        assert not level.shutdown_event.is_set()
        return [update[1] async for update in _every_update(group)]

    assert asyncio.run(asyncio.wait_for(stage(), 30)) == ["last"]
