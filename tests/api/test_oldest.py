"""A short set on the oldest Kubernetes that we support."""

import json
from functools import partial

from controller.sandbox import objects
from controller.sandbox.admin import connect, our_crds, read_manifests
from controller.sandbox.control_plane import control_plane
from tests.support import audit
from tests.support.chart import install
from tests.support.commands import says
from tests.support.launchers import binder_running, with_options
from tests.support.loads import model
from tests.support.preloading import harm_done
from tests.support.steering import steer
from tests.support.waiting import eventually
from tests.support.world import world_on


async def test_the_chart_the_fill_steering_preloading_and_staging_work():
    async with control_plane(audit_policy=audit.POLICY, oldest=True) as plane:
        async with connect(plane.api.kubeconfig()) as admin:
            await admin.install_crds(read_manifests(our_crds()))
            assert json.loads(await admin.client.request("GET", "/version"))["minor"] == "31"
        async with world_on(plane, shared=False) as world:
            _, start = await install(world, kube="1.31.0", settings={"min-ready": "0s"})
            start()
            await world.add_nodes("n1", "n2", "n3", resources={objects.GPU: 1})
            await world.apply(objects.config("vllm"), model("chat", 1))
            await world.set_count(1)
            async with binder_running(world, serves_http=True) as binder:
                await eventually(partial(world.admin.items, "Pod", objects.ASLEEP + "chat"))
                assert await says(world, "no MutatingAdmissionPolicy API", "status")
                staged = objects.config("next", "example.test/launcher:2")
                await world.apply(with_options(staged, next_for="vllm"))
                await eventually(partial(says, world, '"phase": "Staged"', "status"))
                pod = steer("-f", "-", stdin=json.dumps(objects.gpu_requester("r", "chat")))
                assert (await world.kubectl("apply", "-f", "-", stdin=pod)).returncode == 0
                await eventually(lambda: [each.path for each in binder.starts], ["hot"])
                assert harm_done(binder) == []
