"""Where the API server is and who we are, from a kubeconfig or the Pod's service account."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

import structlog
from kubernetes_asyncio.client import Configuration

from cache.auth import service_account
from cache.auth.kubeconfig import Kubeconfig, User
from cache.auth.kubeconfig_login import log_in
from cache.auth.login import RETRY_SECONDS, Login
from cache.auth.memory_file import MemoryFile
from cache.auth.proxies import proxy_for
from cache.errors import CredentialsError

__all__ = ["SERVICE_ACCOUNT", "Credentials", "CredentialsError", "Source"]

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

log = structlog.get_logger()


@dataclass(frozen=True)
class Source:
    """Empty fields take kubectl's defaults."""

    kubeconfig: str = ""
    context: str = ""
    user: str = ""
    cluster: str = ""
    service_account: Path = SERVICE_ACCOUNT

    def kubeconfig_paths(self) -> str:
        """Empty means the service account."""
        if given := self.kubeconfig or os.environ.get("KUBECONFIG"):
            return given
        default = os.path.expanduser("~/.kube/config")
        in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        return "" if in_cluster and not os.path.exists(default) else default

    def pod_namespace(self) -> str:
        """The namespace that this process runs in, if it runs in a Pod."""
        if namespace := os.environ.get("POD_NAMESPACE"):
            return namespace
        try:
            return (self.service_account / "namespace").read_text().strip()
        except OSError:
            return ""


class Credentials:
    """Reloads itself when a token is due to expire, and once for each token that is refused."""

    configuration: Configuration
    authorization: str
    impersonation: tuple[tuple[str, str], ...]
    """The headers that every request must carry, for a kubeconfig user with `as`."""
    certificates: tuple[bytes, ...]
    """What TLS was set up from. A change calls for new connections."""

    def __init__(self, source: Source) -> None:
        self.context_namespace = "default"
        self.generation = 0
        self._source = source
        self._context = source.context
        self._files: dict[bytes, MemoryFile] = {}
        self._reload_at = 0.0
        self._lock = asyncio.Lock()
        self._refreshing: asyncio.Task[None] | None = None

    @classmethod
    async def load(cls, source: Source) -> "Credentials":
        credentials = cls(source)
        await credentials._read()
        return credentials

    @property
    def due(self) -> bool:
        return time.time() >= self._reload_at

    def refresh_in_background(self) -> None:
        """The old token still works, so a slow plugin must not hold up a Lease renewal."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self.refresh(self.generation))

    def stop_refreshing(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()

    async def refresh(self, seen_generation: int) -> None:
        async with self._lock:
            if self.generation != seen_generation:
                return
            try:
                await self._read()
            except CredentialsError as error:
                log.warning("cannot refresh the credentials; keeping the old", error=str(error))
                self._reload_at = time.time() + RETRY_SECONDS
                self.generation += 1

    async def _read(self) -> None:
        paths, folder = self._source.kubeconfig_paths(), self._source.service_account
        origin = f"kubeconfig {paths}" if paths else f"the service account {folder}"
        try:
            login = await self._log_in(paths) if paths else service_account.log_in(folder)
            if self.generation and login.server != self.configuration.host:
                raise CredentialsError("it now names another server; restart to use it")
            # OpenSSL would ask for the passphrase on the terminal, and block the event loop.
            if b"ENCRYPTED PRIVATE KEY-" in login.key or b"4,ENCRYPTED" in login.key:
                raise CredentialsError("its client-key is encrypted")
            self._adopt(login)
        except (CredentialsError, OSError, ValueError) as error:
            raise CredentialsError(f"cannot use {origin}: {error}") from None

    async def _log_in(self, paths: str) -> Login:
        kubeconfig, source = Kubeconfig(paths), self._source
        # Kept for later reloads, so that `kubectl config use-context` cannot move us.
        self._context = self._context or kubeconfig.current_context
        if not self._context:
            raise CredentialsError("it has no current context; pass --context")
        context = kubeconfig.context(self._context)
        self.context_namespace = context.namespace or "default"
        cluster = kubeconfig.cluster(source.cluster or context.cluster)
        if source.user or kubeconfig.has_user(context.user):
            return await log_in(cluster, kubeconfig.user(source.user or context.user))
        return await log_in(cluster, User())

    def _adopt(self, login: Login) -> None:
        certificates = (login.authority, login.certificate, login.key)
        files = {pem: self._files.get(pem) or MemoryFile(pem) for pem in certificates if pem}
        configuration = Configuration(login.server)
        configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file = (
            files[pem].path if pem else None for pem in certificates
        )
        configuration.verify_ssl = not login.insecure
        configuration.tls_server_name = login.tls_server_name or None
        # Python 3.13 refuses many cluster CAs that kubectl accepts.
        configuration.disable_strict_ssl_verification = True
        # aiohttp would look the proxy up again on each request, in a thread.
        configuration.trust_env = False
        configuration.proxy = login.proxy or proxy_for(login.server)
        if login.authorization:
            configuration.api_key["BearerToken"] = login.authorization
        self.configuration, self._files = configuration, files
        self.certificates = tuple(filter(None, certificates))
        self.authorization, self.impersonation = login.authorization, login.impersonation
        self._reload_at = login.reload_at
        self.generation += 1
