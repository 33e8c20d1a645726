"""Stands in for metrics-server: serves launchers' PodMetrics through a real APIService."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime

import anyio
from aiohttp import web

from cache.errors import ApiError
from controller.sandbox.admin import Admin, Json
from controller.sandbox.control_plane import ControlPlane
from controller.sandbox.hardware import Hardware
from controller.sandbox.objects import SERVER
from controller.sandbox.processes import free_port

_GROUP, _VERSION = "metrics.k8s.io", "v1beta1"
_API = f"{_GROUP}/{_VERSION}"
_SIDECAR_KIBIBYTES = 40 * 1024


class MetricsApi:
    def __init__(self, hardware: Hardware, resolution: float = 15.0) -> None:
        """It scrapes every `resolution` seconds, so its figures are up to that old."""
        self.asked: list[str] = []
        """The name of the Pod in each request."""
        self._hardware, self._resolution = hardware, resolution
        self._scraped_at = datetime.now(UTC)
        self._scraped: set[str] = set()
        self._metrics: dict[tuple[str, str], Json] = {}

    def scrape(self) -> None:
        """Takes new figures. A Pod has none before its second scrape, as a rate needs two."""
        now, launchers = datetime.now(UTC), self._hardware.launchers
        self._metrics = {}
        for uid in launchers.keys() & self._scraped:
            pod, _ = launchers[uid]
            namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
            self._metrics[namespace, name] = {
                "apiVersion": _API,
                "kind": "PodMetrics",
                "metadata": {"name": name, "namespace": namespace},
                "timestamp": now.strftime("%Y-%m-%dT%H:%M:%SZ"),
                "window": f"{(now - self._scraped_at).total_seconds():.3f}s",
                "containers": [self._usage(uid, x["name"]) for x in pod["spec"]["containers"]],
            }
        self._scraped_at, self._scraped = now, set(launchers)

    @asynccontextmanager
    async def serving(self, plane: ControlPlane, admin: Admin) -> AsyncIterator[None]:
        """Registers the API for the whole cluster, and removes it at the end."""
        app, port = web.Application(), free_port()
        app.router.add_get(f"/apis/{_API}", _discovery)
        app.router.add_get(f"/apis/{_API}/namespaces/{{namespace}}/pods/{{name}}", self._answer)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(plane.certificate, plane.certificate.with_suffix(".key"))
        async with AsyncExitStack() as stack:
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
            stack.callback(asyncio.create_task(self._keep_scraping()).cancel)
            for item in _registration(admin.namespace, port):
                await admin.apply(item)
                stack.push_async_callback(admin.remove, item)
            await _until_served(admin)
            yield

    async def _keep_scraping(self) -> None:
        while True:
            self.scrape()
            await anyio.sleep(self._resolution)

    def _usage(self, uid: str, container: str) -> Json:
        used = self._hardware.launcher_memory(uid) * 2**20
        kibibytes = round(used) if container == SERVER else _SIDECAR_KIBIBYTES
        return {"name": container, "usage": {"cpu": "1500000n", "memory": f"{kibibytes}Ki"}}

    async def _answer(self, request: web.Request) -> web.Response:
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        self.asked.append(name)
        if metrics := self._metrics.get((namespace, name)):
            return web.json_response(metrics)
        status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound"}
        message = f'podmetrics.{_GROUP} "{namespace}/{name}" not found'
        return web.json_response(status | {"code": 404, "message": message}, status=404)


async def _discovery(_: web.Request) -> web.Response:
    pods = {"name": "pods", "namespaced": True, "kind": "PodMetrics", "verbs": ["get"]}
    return web.json_response(
        {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": _API, "resources": [pods]}
    )


async def _until_served(admin: Admin) -> None:
    with anyio.fail_after(60):
        while True:
            with suppress(ApiError):
                await admin.client.request("GET", f"/apis/{_API}")
                return
            await anyio.sleep(0.05)


def _registration(namespace: str, port: int) -> list[Json]:
    """Endpoints may not be on loopback, but an ExternalName may."""
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics-server"}}
    api_service = {
        "apiVersion": "apiregistration.k8s.io/v1",
        "kind": "APIService",
        "metadata": {"name": f"{_VERSION}.{_GROUP}"},
        "spec": {
            "group": _GROUP,
            "version": _VERSION,
            "service": {"namespace": namespace, "name": "metrics-server", "port": port},
            "insecureSkipTLSVerify": True,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
        },
    }
    return [service | {"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}, api_service]
