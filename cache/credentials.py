"""Where the API server is and who we are, from a kubeconfig or the Pod's service account."""

import asyncio
import ipaddress
import math
import os
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import structlog
import yaml
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.incluster_config import InClusterConfigLoader
from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

# The kubelet replaces a projected token minutes before the old one expires.
_REREAD_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_PLUGIN_TIMEOUT_SECONDS = 60.0

log = structlog.get_logger()


class CredentialsError(Exception):
    """The message never holds a secret."""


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
    certificates: tuple[bytes, ...]
    """What TLS was set up from. A change calls for new connections."""

    def __init__(self, source: Source) -> None:
        self.context_namespace = "default"
        self.generation = 0
        self._source = source
        self._context = source.context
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
                self._reload_at = time.time() + _RETRY_SECONDS
                self.generation += 1

    async def _read(self) -> None:
        configuration = Configuration()
        configuration.host = ""  # Left alone it would mean localhost.
        paths = self._source.kubeconfig_paths()
        origin = f"kubeconfig {paths}" if paths else f"the service account {SERVICE_ACCOUNT}"
        try:
            with anyio.fail_after(_PLUGIN_TIMEOUT_SECONDS):
                if paths:
                    reload_at = await self._read_kubeconfig(paths, configuration)
                else:
                    reload_at = self._read_service_account(configuration)
            files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
            certificates = tuple(Path(file).read_bytes() for file in files if file)
        except CredentialsError:
            raise
        except Exception as error:  # The loader raises whatever a malformed file makes it raise.
            raise CredentialsError(f"cannot use {origin}: {_without_secrets(error)}") from None
        if not configuration.host.startswith(("https://", "http://")):
            raise CredentialsError(f"cannot use {origin}: its cluster has no server URL")
        if self.generation and configuration.host != self.configuration.host:
            raise CredentialsError(f"{origin} now names another server; restart to use it")

        # aiohttp would look the proxy up again on each request, in a thread.
        configuration.trust_env = False
        configuration.proxy = configuration.proxy or _proxy_for(configuration.host)
        # Python 3.13 refuses many cluster CAs that kubectl accepts.
        configuration.disable_strict_ssl_verification = True
        self.configuration, self.certificates = configuration, certificates
        self.authorization = configuration.api_key.get("BearerToken", "").strip()
        self._reload_at = reload_at
        self.generation += 1

    def _read_service_account(self, configuration: Configuration) -> float:
        folder = self._source.service_account
        loader = InClusterConfigLoader(str(folder / "token"), str(folder / "ca.crt"), False)
        loader.load_and_set(configuration)
        return time.time() + _REREAD_SECONDS

    async def _read_kubeconfig(self, paths: str, configuration: Configuration) -> float:
        if not any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
            raise CredentialsError(
                f"kubeconfig {paths} does not exist; pass --kubeconfig, or run inside a cluster"
            )
        merger = KubeConfigMerger(paths)
        merged: Any = merger.config
        # Kept for later reloads, so that `kubectl config use-context` cannot move us.
        self._context = self._context or next(
            filter(None, (file.get("current-context") for file in merger.config_files.values())), ""
        )
        if not self._context:
            raise CredentialsError(f"kubeconfig {paths} has no current context; pass --context")
        context = _entry(merged, "context", self._context)["context"]
        for part, name in (("user", self._source.user), ("cluster", self._source.cluster)):
            if name:
                _entry(merged, part, name)
                context[part] = name
        self.context_namespace = context.get("namespace") or "default"

        loader = KubeConfigLoader(merged, self._context, config_base_path=None)
        await loader.load_and_set(configuration)
        if expiry := getattr(loader, "exec_plugin_expiry", None):
            return max(float(expiry.timestamp()) - _REREAD_SECONDS, time.time() + _RETRY_SECONDS)
        user = merged["users"].get_with_name(context.get("user"), safe=True)
        is_plugin = user is not None and "exec" in (user.value.get("user") or {})
        return math.inf if is_plugin else time.time() + _REREAD_SECONDS


def _entry(kubeconfig: Any, part: str, name: str) -> Any:
    entries = {each["name"]: each.value for each in kubeconfig[f"{part}s"].value}
    if name not in entries:
        known = ", ".join(map(str, entries)) or "none"
        raise CredentialsError(f'the kubeconfig has no {part} "{name}"; it has {known}')
    return entries[name]


def _without_secrets(error: Exception) -> str:
    """The YAML parser quotes the faulty line, and the loader prints whole entries in braces."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"it is not valid YAML, near line {error.problem_mark.line + 1}"
    if isinstance(error, TypeError | AttributeError | KeyError | UnicodeError):
        return "it is not laid out as a kubeconfig"
    return str(error).partition("{")[0] or type(error).__name__


def _proxy_for(server: str) -> str | None:
    """Follows Go, where loopback is never proxied and NO_PROXY may hold address ranges."""
    url = urlsplit(server)
    host = url.hostname or ""
    proxies = urllib.request.getproxies_environment()
    if host == "localhost" or urllib.request.proxy_bypass(url.netloc):
        return None
    for exempt in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
