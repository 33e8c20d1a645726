"""Runs an engine until it has nothing more to do, for callers that need no event loop."""

from collections.abc import Callable

from controller.engine.engine import Engine
from controller.engine.writes import Write
from controller.planning.events import EventRecord


def run_until_idle(
    engine: Engine, now: float, send: Callable[[Write], None] | None = None
) -> list[EventRecord]:
    """Returns the Events that came of it, and raises a fault in our own code.

    `send` must record each write's outcome, at once or later. Without it, nothing is written.
    """
    events = []
    while True:
        step = engine.step(now) if send else engine.step(now, most_writes=0)
        events += step.events
        if fault := next((line.fault for line in step.log if line.fault), None):
            raise fault
        for write in step.writes:
            assert send
            send(write)
        wake_at = engine.next_wake()
        if not step.writes and (wake_at is None or wake_at > now):
            return events
