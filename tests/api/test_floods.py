"""Reading a watch in batches, over the API server's own TLS and on both event loops."""

import asyncio
import uuid

import pytest
import uvloop

from cache import lines
from cache.protocol import identify, read_event
from controller.sandbox.admin import connect, resource_of
from tests.support.waiting import background, eventually


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_a_flood_is_read_in_batches_and_nothing_is_lost_or_left_unread(
    plane, new_loop, monkeypatch
):
    stop_reading, pauses = lines._stop_reading, []

    async def noting(transport, seconds):
        await stop_reading(transport, seconds)
        pauses.append(seconds)

    monkeypatch.setattr(lines, "_stop_reading", noting)

    async def flood():
        async with connect(plane.api.kubeconfig(), f"flood-{uuid.uuid4()}") as admin:
            await admin.create_namespace()
            sent, seen = [], []

            async def create(size):
                metadata = {"name": f"map-{len(sent)}", "labels": {"flood": "true"}}
                item = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
                sent.append(metadata["name"])
                return await admin.create(item | {"data": {"filler": "x" * size}})

            async def follow(stream):
                async for line in stream:
                    seen.append(identify(read_event(line).object).name)

            version = (await create(1))["metadata"]["resourceVersion"]
            query = {"watch": "true", "resourceVersion": version, "labelSelector": "flood"}
            path = resource_of("ConfigMap").path(admin.namespace)
            async with (
                admin.client.stream(path, query, 120, gather=2.0) as stream,
                background(follow(stream)),
            ):
                # The large ones exceed the socket's buffer and that of TLS.
                for size in (10, 10, 10, 10, 5000, 700_000) * 5:
                    await create(size)
                await eventually(lambda: seen, sent[1:])
                await create(1)
                await eventually(lambda: seen, sent[1:])

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(flood())
    assert pauses
    assert max(pauses) <= 2.0
