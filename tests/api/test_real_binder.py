"""The sandbox's side of FMA's own binder. This test makes that program's calls itself."""

import json
from contextlib import suppress
from functools import partial

import aiohttp

from controller.sandbox import objects
from controller.sandbox.instances import instance_notes
from controller.sandbox.real_binder import RealBinder
from tests.support.waiting import eventually


async def test_it_starts_the_program_and_counts_starts_from_its_calls(world, tmp_path):
    world.kubelet.lowest_gpu_first = True
    (program := tmp_path / "binder").write_text(
        f'#!/bin/sh\necho "$@" > {tmp_path}/flags\nexec sleep 60'
    )
    program.chmod(0o755)
    (name,) = await world.warm_pool(1)
    binder = RealBinder(world.admin, program, world.plane.api.kubeconfig("binder"))

    async def call(method, pod, port, path, body=None):
        host = (await world.admin.get("Pod", pod))["status"].get("podIP")
        with suppress(aiohttp.ClientConnectorError):
            if host:
                async with aiohttp.request(
                    method, f"http://{host}:{port}{path}", json=body
                ) as reply:
                    return reply.status, await reply.text()
        return None

    async with binder.running():
        for requester in ("first", "second"):
            await eventually(partial(call, "GET", name, 8001, "/health"))
            await world.admin.create(objects.gpu_requester(requester, "chat"))
            _, gpus = await eventually(
                partial(call, "GET", requester, 8081, "/v1/dual-pods/accelerators")
            )
            notes = instance_notes(objects.server_config("chat", "vllm"), json.loads(gpus))
            changes = {"labels": {objects.FMA + "dual": requester}}
            changes["annotations"] = {objects.FMA + "instance-id": notes["instance-id"]}
            await world.binder.patch("Pod", name, {"metadata": changes})
            path, config = (
                f"/v2/vllm/instances/{notes['instance-id']}",
                json.loads(notes["vllm-config"]),
            )
            status, _ = await call("PUT", name, 8001, path, config)
            assert status == (201 if requester == "first" else 409)
            await eventually(partial(call, "POST", name, 8005, "/wake_up"), (200, ""))
            await call("POST", requester, 8081, "/v1/become-ready")
            assert objects.is_ready(await world.admin.get("Pod", requester))
            await call("POST", name, 8005, "/sleep")
            await world.admin.delete("Pod", requester, gracePeriodSeconds=0)
    assert [each.path for each in binder.starts] == ["warm", "hot"]
    assert f"--namespace={world.namespace}" in (tmp_path / "flags").read_text()
