"""Runs an engine until it has nothing more to do, for callers that need no event loop."""

from collections.abc import Callable

from controller.engine.engine import Engine
from controller.engine.writes import Write
from controller.planning.events import EventRecord


def run_until_idle(
    engine: Engine, now: float, send: Callable[[Write], None] | None = None, *, raises: bool = True
) -> list[EventRecord]:
    """Steps the engine until it is idle, and returns the Events that it produced.

    `send` must record each write's outcome, at once or later. Without it, nothing is written. With
    `raises`, an error in our own code is raised, not only logged.
    """
    events = []
    while True:
        step = engine.step(now) if send else engine.step(now, most_writes=0)
        events += step.events
        if raises and (fault := next((x.fault for x in step.log if x.fault), None)):
            raise fault
        for write in step.writes:
            assert send
            send(write)
        wake_at = engine.next_wake()
        if not step.writes and (wake_at is None or wake_at > now):
            return events
