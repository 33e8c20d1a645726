"""A small kubectl: plain objects in, plain objects out."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import msgspec
import yaml

from cache.client import Client
from cache.credentials import Credentials, Source
from cache.errors import ApiError
from cache.protocol import pages
from cache.resources import Resource

Json = dict[str, Any]

_CLUSTER_KINDS = {
    "APIService",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeviceClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PriorityClass",
    "Queue",
    "ResourceSlice",
    "RuntimeClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
}
_API_VERSIONS = {
    "Deployment": "apps/v1",
    "DeviceClass": "resource.k8s.io/v1",
    "InferenceServerConfig": "fma.llm-d.ai/v1alpha1",
    "LauncherConfig": "fma.llm-d.ai/v1alpha1",
    "LauncherPopulationPolicy": "fma.llm-d.ai/v1alpha1",
    "Lease": "coordination.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "PodGroup": "scheduling.run.ai/v2alpha2",
    "ResourceClaim": "resource.k8s.io/v1",
    "ResourceClaimTemplate": "resource.k8s.io/v1",
    "ResourceSlice": "resource.k8s.io/v1",
}


def resource_of(kind: str, api_version: str = "") -> Resource:
    name = kind.lower()
    plural = name[:-1] + "ies" if name.endswith("y") else name + ("es" if name[-1] == "s" else "s")
    version = api_version or _API_VERSIONS.get(kind, "v1")
    return Resource(version, plural, namespaced=kind not in _CLUSTER_KINDS)


def our_crds() -> Path:
    return _ours("crds")


def steering_policy() -> list[Json]:
    """The chart's, for all namespaces, in the API version that the sandbox has."""
    items = read_manifests(_ours("steering-policy.yaml"))
    return [each | {"apiVersion": "admissionregistration.k8s.io/v1beta1"} for each in items]


def _ours(name: str) -> Path:
    packaged = Path(__file__).parent / name
    return packaged if packaged.exists() else Path(__file__).parents[2] / "manifests" / name


def read_manifests(*paths: Path) -> list[Json]:
    files = [file for p in paths for file in (sorted(p.glob("*.yaml")) if p.is_dir() else [p])]
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [each for file in files for each in yaml.load_all(file.read_bytes(), loader) if each]


class Admin:
    def __init__(self, client: Client, namespace: str) -> None:
        self.client, self.namespace = client, namespace

    def within(self, namespace: str) -> "Admin":
        return Admin(self.client, namespace)

    async def create(self, item: Json, **query: str) -> Json:
        return await self._send("POST", self._path(item, named=False), item, query=query)

    async def apply(self, item: Json) -> Json:
        return await self._send(
            "PATCH",
            self._path(item),
            item,
            query={"fieldManager": "sandbox", "force": "true"},
            headers={"Content-Type": "application/apply-patch+yaml"},
        )

    async def get(self, kind: str, name: str) -> Json:
        return await self._send("GET", resource_of(kind).path(self.namespace, name))

    async def items(self, kind: str, selector: str = "") -> list[Json]:
        path, query = resource_of(kind).path(self.namespace), {"labelSelector": selector}
        return [
            msgspec.json.decode(item)
            async for page in pages(self.client, path, query, 500)
            for item in page.items or ()
        ]

    async def patch(self, kind: str, name: str, changes: Json, subresource: str = "") -> Json:
        path = resource_of(kind).path(self.namespace, name, subresource)
        return await self._send("PATCH", path, changes)

    async def update(self, kind: str, item: Json) -> Json:
        path = resource_of(kind).path(self.namespace, item["metadata"]["name"])
        return await self._send("PUT", path, item)

    async def delete(self, kind: str, name: str, **options: Any) -> None:
        await self._delete(resource_of(kind).path(self.namespace, name), options)

    async def remove(self, item: Json) -> None:
        await self._delete(self._path(item), {})

    async def create_namespace(self) -> None:
        """With its service account, which Pods need and the controller manager makes late."""
        for kind, name in (("Namespace", self.namespace), ("ServiceAccount", "default")):
            await self.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}})

    async def install_crds(self, definitions: Iterable[Json]) -> None:
        for definition in definitions:
            await self.apply(definition)
            spec = definition["spec"]
            path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
            with anyio.fail_after(60):
                while not await self._is_served(path):
                    await anyio.sleep(0.05)

    async def _is_served(self, path: str) -> bool:
        try:
            await self.client.request("GET", path)
        except ApiError:
            return False
        return True

    async def _delete(self, path: str, options: Json) -> None:
        try:
            await self.client.request("DELETE", path, options or None)
        except ApiError as error:
            if error.status != 404:
                raise

    def _path(self, item: Json, *, named: bool = True) -> str:
        metadata = item["metadata"]
        return resource_of(item["kind"], item["apiVersion"]).path(
            metadata.get("namespace", self.namespace), metadata["name"] if named else ""
        )

    async def _send(self, method: str, path: str, body: object = None, **extras: Any) -> Json:
        reply = await self.client.request(method, path, body, **extras)
        return msgspec.json.decode(reply, type=Json)


@asynccontextmanager
async def connect(kubeconfig: Path, namespace: str = "default") -> AsyncIterator[Admin]:
    async with Client(await Credentials.load(Source(str(kubeconfig))), "sandbox") as client:
        yield Admin(client, namespace)


async def concurrently(jobs: Iterable[Callable[[], Awaitable[object]]], width: int = 16) -> None:
    remaining = iter(jobs)

    async def work() -> None:
        for job in remaining:
            await job()

    async with anyio.create_task_group() as tasks:
        for _ in range(width):
            tasks.start_soon(work)
