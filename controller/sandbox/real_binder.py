"""Runs FMA's own dual-pods-controller against the simulated launchers and requesters."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import anyio
from aiohttp import web

from controller.sandbox.admin import Admin, Json
from controller.sandbox.binaries import SandboxError
from controller.sandbox.hardware import Hardware
from controller.sandbox.kubelet import gpus_of, ready_status
from controller.sandbox.launchers import Launchers, Start
from controller.sandbox.listeners import Address, Listeners
from controller.sandbox.objects import FMA, annotation, is_ready, name_of, uid_of
from controller.sandbox.processes import Process, free_port

_REQUESTER_PORT = 8081


class RealBinder(Launchers):
    """That program serves its metrics and its debug port on all interfaces. No flag stops it."""

    def __init__(
        self,
        admin: Admin,
        program: Path,
        kubeconfig: Path,
        *,
        signature_lag: float = 0.1,
        on_start: Callable[[Start], object] = lambda _: None,
        hardware: Hardware | None = None,
    ) -> None:
        super().__init__(
            admin,
            signature_lag=signature_lag,
            serves_http=True,
            on_start=on_start,
            hardware=hardware,
        )
        self._program, self._kubeconfig = program, kubeconfig
        self._requesters = Listeners(self._requester_ports, self._answer)
        self._arrivals: dict[str, tuple[float, set[str]]] = {}  # with the launchers that were up

    async def run(self) -> None:
        flags = (
            f"--kubeconfig={self._kubeconfig}",
            f"--namespace={self.admin.namespace}",
            f"--metrics-port={free_port()}",
            f"--debug-port={free_port()}",
            "--debug-accelerator-memory=false",
        )
        log = self._kubeconfig.with_name(f"binder-{self.admin.namespace}.log")
        process = Process([str(self._program), *flags], log)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._requesters.run)
                tasks.start_soon(super().run)
                while process.exit_code is None:
                    await anyio.sleep(0.2)
                raise SandboxError(f"{self._program} has exited:\n{process.last_lines()}")
        finally:
            process.kill()

    def notice(self, old: Json | None, new: Json | None) -> None:
        super().notice(old, new)
        pod = new or old or {}
        if annotation(pod, "inference-server-config"):
            self._requesters.changed(uid_of(pod))
            if new and new["spec"].get("nodeName") and not (old and old["spec"].get("nodeName")):
                self._arrivals[uid_of(pod)] = time.monotonic(), set(self.instances)

    def _requester_ports(self, uid: str) -> Iterator[Address]:
        if (pod := self.pods.get(uid)) and (host := pod["status"].get("podIP")):
            yield host, int(annotation(pod, "admin-port") or _REQUESTER_PORT)

    async def _answer(self, uid: str, _: int, request: web.BaseRequest) -> web.StreamResponse:
        pod = self.pods[uid]
        if request.path == "/v1/dual-pods/accelerators":
            return web.json_response(gpus_of(pod))
        if request.path == "/v1/dual-pods/accelerator-memory-usage":
            return web.json_response(dict.fromkeys(gpus_of(pod), 0))
        if request.path == "/v1/become-ready":
            if not is_ready(pod):
                await self.admin.patch("Pod", name_of(pod), {"status": ready_status(pod)}, "status")
            await self._count(pod)
        return web.Response(text="OK\n")

    async def _count(self, requester: Json) -> None:
        """A start is hot if its instance is older than its requester's place on the node."""
        if (arrival := self._arrivals.pop(uid_of(requester), None)) is None:
            return
        (since, ready), name = arrival, name_of(requester)
        for launcher in await self.admin.items("Pod", f"{FMA}dual={name}"):
            instance = self.instance(uid_of(launcher), annotation(launcher, "instance-id"))
            self.note_start(
                Start(
                    name,
                    annotation(requester, "inference-server-config"),
                    requester["spec"]["nodeName"],
                    name_of(launcher),
                    "hot" if instance and instance.created < since else "warm",
                    uid_of(launcher) not in ready,
                    time.monotonic() - since,
                )
            )
