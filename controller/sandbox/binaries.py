"""Finds the control plane's programs, fetching them from conda-forge the first time."""

import fcntl
import hashlib
import os
import sys
from pathlib import Path

CONTROL_PLANE = ("kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd 3.*")
OLDEST_CONTROL_PLANE = ("kubernetes-server 1.31.*", "kubernetes-client 1.31.*", "etcd 3.*")


class SandboxError(Exception):
    """The sandbox cannot run. The message says why."""


async def control_plane_folder() -> Path:
    if override := os.environ.get("KUBEBUILDER_ASSETS"):
        return Path(override)
    return await install(CONTROL_PLANE)


def program(folder: Path, name: str) -> str:
    if not os.access(folder / name, os.X_OK):
        raise SandboxError(f"{folder} has no {name}; if KUBEBUILDER_ASSETS is set, unset it")
    return str(folder / name)


async def install(packages: tuple[str, ...]) -> Path:
    """Returns the folder of their programs. Later calls find them there, with no network."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "launcher-populator"
    prefix = cache / hashlib.sha256(repr(packages).encode()).hexdigest()[:12]
    finished = prefix / ".installed"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            await _download(packages, prefix)
            finished.touch()
    return prefix / "bin"


async def _download(packages: tuple[str, ...], prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise SandboxError(
            'the sandbox needs the "demo" extra: in a clone, run pip install ".[demo]"'
        ) from None
    print(f"Fetching {', '.join(packages)} from conda-forge, once, into {prefix}", file=sys.stderr)
    try:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
        megabytes = sum(record.size or 0 for record in records) // 2**20
        print(f"Installing {len(records)} packages ({megabytes} MiB)", file=sys.stderr)
        await rattler.install(records, prefix, show_progress=sys.stderr.isatty())
    except Exception as error:  # Its errors have no base class of their own.
        raise SandboxError(
            f"cannot fetch from conda-forge: {error}. Check the network, or set KUBEBUILDER_ASSETS "
            "to a folder with etcd, kube-apiserver, kube-scheduler and kube-controller-manager"
        ) from None
