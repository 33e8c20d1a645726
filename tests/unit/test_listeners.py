"""A simulated Pod's ports are free again once its listeners have stopped."""

import socket

import anyio
import pytest

from controller.sandbox.listeners import Listeners
from controller.sandbox.processes import free_port


@pytest.mark.parametrize("turns", range(1, 8))
async def test_a_stop_while_a_port_is_being_opened_leaves_it_free(turns):
    address = "127.0.0.1", free_port()
    listeners = Listeners(lambda _: [address], None)
    listeners.changed("uid")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listeners.run)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    socket.create_server(address).close()
