"""A real etcd, API server, scheduler and controller manager, on loopback."""

import base64
import json
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from cache.client import Client
from cache.credentials import Credentials, CredentialsError, Source
from cache.errors import ApiError
from controller.sandbox.binaries import (
    OLDEST_CONTROL_PLANE,
    SandboxError,
    control_plane_folder,
    install,
    program,
)
from controller.sandbox.processes import Process, free_port

USERS = {
    "admin": "admin",
    "populator": "populator",
    "populator-b": "populator-b",
    # FMA's admission policies let only a name of this form bind a launcher.
    "binder": "system:serviceaccount:fma:simulated-fma-controllers",
}
# No node lifecycle controller: it would evict everything from nodes that send no heartbeats.
_CONTROLLERS = "serviceaccount,resourcequota,garbagecollector,namespace,resourceclaim-controller"
_MUTATING_POLICIES = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
_START_SECONDS = 90


class ApiServer:
    def __init__(self, plane: "ControlPlane", name: str, audit_policy: Any = None) -> None:
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.audit_log = plane.folder / f"{name}-audit.jsonl"
        self._plane, self._name = plane, name
        self._process: Process | None = None
        self._audit_flags = []
        plane.api_servers.append(self)
        if audit_policy:
            policy = plane.folder / f"{name}-audit-policy.json"
            policy.write_text(json.dumps(audit_policy))
            self._audit_flags = [
                f"--audit-policy-file={policy}",
                f"--audit-log-path={self.audit_log}",
                "--audit-log-maxsize=100000",
            ]

    @property
    def running(self) -> bool:
        return self._process is not None

    def kubeconfig(self, user: str = "admin", *, token: str = "", namespace: str = "") -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self._plane.certificate)}
        path = self._plane.folder / f"{user}-{namespace or 'default'}-{self.port}.kubeconfig"
        write_kubeconfig(path, cluster, {"token": token or self._plane.tokens[user]}, namespace)
        return path

    async def start(self) -> None:
        plane = self._plane
        self._process = plane.launch(
            "kube-apiserver",
            f"--etcd-servers={plane.etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--cert-dir={plane.folder}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={plane.folder / 'accounts.key'}",
            f"--service-account-signing-key-file={plane.folder / 'accounts.key'}",
            f"--token-auth-file={plane.folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=ExtendedResourceToleration",
            "--disable-admission-plugins=TaintNodesByCondition",
            *plane.api_flags,
            *self._audit_flags,
            log=self._name,
        )
        deadline = time.monotonic() + _START_SECONDS
        while not await self._is_ready():
            failed = plane.exited() or (self._process if time.monotonic() > deadline else None)
            if failed:
                raise SandboxError(f"{failed.log.stem} did not start:\n{failed.last_lines()}")
            await anyio.sleep(0.1)

    def stop(self) -> None:
        if self._process:
            self._plane.end(self._process)
            self._process = None

    async def _is_ready(self) -> bool:
        # The server writes its own certificate as it starts.
        with suppress(ApiError, CredentialsError):
            credentials = await Credentials.load(Source(str(self.kubeconfig())))
            async with Client(credentials, "sandbox", timeout=5) as client:
                await client.request("GET", "/readyz")
                return True
        return False


class ControlPlane:
    def __init__(
        self, programs: Path, folder: Path, audit_policy: Any, controllers: Sequence[str] = ()
    ) -> None:
        self.programs, self.folder = programs, folder
        self.certificate = folder / "apiserver.crt"
        self.tokens = {user: secrets.token_hex(16) for user in USERS}
        self.etcd_url = f"http://127.0.0.1:{free_port()}"
        self.api_flags: Sequence[str] = _MUTATING_POLICIES
        self.api_servers: list[ApiServer] = []
        self.api = ApiServer(self, "kube-apiserver", audit_policy)
        self._controllers = ",".join((_CONTROLLERS, *controllers))
        self._peer_url = f"http://127.0.0.1:{free_port()}"
        self._processes: list[Process] = []
        self._scheduling: list[Process] = []
        self._scheduling_api = self.api

    async def start(self, *, scheduling: bool) -> None:
        rows = (
            f"{self.tokens[user]},{name},{user},system:masters\n" for user, name in USERS.items()
        )
        (self.folder / "tokens.csv").write_text("".join(rows))
        (self.folder / "accounts.key").write_text(_new_signing_key())
        self._start_etcd()
        await self.api.start()
        if scheduling:
            self.start_scheduling(self.api)

    def start_scheduling(self, api: ApiServer) -> None:
        shared = (
            f"--kubeconfig={api.kubeconfig()}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
        )
        self._scheduling_api = api
        self._scheduling = [
            self.launch("kube-scheduler", *shared),
            self.launch(
                "kube-controller-manager",
                *shared,
                f"--controllers={self._controllers}",
                "--use-service-account-credentials",
            ),
        ]

    def snapshot(self) -> Path:
        """A copy of etcd's data as it is now, for `restore`."""
        copy = Path(tempfile.mkdtemp(prefix="snapshot-", dir=self.folder))
        self._etcd.pause()
        try:
            # The .tmp file is 64 MiB that etcd has set aside for its next log.
            unused = shutil.ignore_patterns("*.tmp")
            shutil.copytree(self.folder / "etcd", copy, ignore=unused, dirs_exist_ok=True)
        finally:
            self._etcd.signal(signal.SIGCONT)
        return copy

    async def restore(self, snapshot: Path) -> None:
        """Takes the cluster back to a snapshot, resource versions included.

        The whole control plane restarts. Any other client that watches is left ahead of it.
        """
        servers = [server for server in self.api_servers if server.running]
        for process in (*self._scheduling, self._etcd):
            self.end(process)
        for server in servers:
            server.stop()
        shutil.rmtree(self.folder / "etcd")
        shutil.copytree(snapshot, self.folder / "etcd")
        self._start_etcd()
        for server in servers:
            await server.start()
        if self._scheduling:
            self.start_scheduling(self._scheduling_api)

    def launch(self, name: str, *flags: str, log: str = "") -> Process:
        command = [program(self.programs, name), *flags]
        self._processes.append(Process(command, self.folder / f"{log or name}.log"))
        return self._processes[-1]

    def exited(self) -> Process | None:
        return next((each for each in self._processes if each.exit_code is not None), None)

    def end(self, process: Process) -> None:
        """Nothing in here is worth a graceful stop, which can take a minute."""
        process.kill()
        self._processes.remove(process)

    def stop(self) -> None:
        for process in reversed(self._processes.copy()):
            self.end(process)

    def _start_etcd(self) -> None:
        self._etcd = self.launch(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster=default={self._peer_url}",
            f"--quota-backend-bytes={8 * 2**30}",
            "--unsafe-no-fsync",
        )


@asynccontextmanager
async def control_plane(
    *,
    scheduling: bool = True,
    audit_policy: Any = None,
    parent: Path | None = None,
    controllers: Sequence[str] = (),
    oldest: bool = False,
) -> AsyncIterator[ControlPlane]:
    """Without `scheduling` there is only etcd and the API server.

    `controllers` names more of the controller manager's to run, such as "disruption-controller".
    With `oldest`, it is the oldest Kubernetes that we support, with no feature gate.
    """
    programs = await (install(OLDEST_CONTROL_PLANE) if oldest else control_plane_folder())
    folder = Path(tempfile.mkdtemp(prefix="launcher-populator-", dir=parent))
    plane = ControlPlane(programs, folder, audit_policy, controllers)
    if oldest:
        plane.api_flags = ()
    try:
        await plane.start(scheduling=scheduling)
        yield plane
    finally:
        plane.stop()
        shutil.rmtree(folder, ignore_errors=True)


def write_kubeconfig(
    path: Path, cluster: dict[str, str], user: dict[str, Any], namespace: str = ""
) -> None:
    context = {"cluster": "sandbox", "user": "sandbox", "namespace": namespace or "default"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "sandbox",
        "clusters": [{"name": "sandbox", "cluster": cluster}],
        "users": [{"name": "sandbox", "user": user}],
        "contexts": [{"name": "sandbox", "context": context}],
    }
    # Swapped in whole, as a running controller may be rereading it.
    draft = path.with_suffix(".draft")
    draft.touch(0o600)
    draft.write_text(json.dumps(config, indent=1))
    draft.replace(path)


def _new_signing_key() -> str:
    """A P-256 key in the SEC 1 layout. Go derives the public half, so we need no library."""
    scalar = (1 + secrets.randbits(255)).to_bytes(32)
    der = bytes.fromhex("30310201010420") + scalar + bytes.fromhex("a00a06082a8648ce3d030107")
    label = "EC PRIVATE KEY"
    return f"-----BEGIN {label}-----\n{base64.b64encode(der).decode()}\n-----END {label}-----\n"
