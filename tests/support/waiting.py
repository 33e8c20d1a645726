"""Waiting for an outcome, and running things in the background."""

import asyncio
import inspect
import time
from contextlib import asynccontextmanager, suppress

_TRUTHY = object()


async def eventually(probe, expected=_TRUTHY, *, seconds=60):
    """The limit only bounds a failure. It is no claim about speed."""
    deadline = time.monotonic() + seconds
    while True:
        value = probe()
        value = await value if inspect.isawaitable(value) else value
        if value if expected is _TRUTHY else value == expected:
            return value
        wanted = "something true" if expected is _TRUTHY else repr(expected)
        assert time.monotonic() < deadline, f"wanted {wanted}, last saw {value!r}"
        await asyncio.sleep(0.03)


@asynccontextmanager
async def background(coroutine):
    """A plain task, since pytest enters and leaves a fixture in different tasks."""
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
