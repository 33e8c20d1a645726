"""What a preloader is told to do, and what it reports. The controller and the program share it."""

import base64
import hashlib
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

LAUNCHER_PORT = 8001
JOB_VARIABLE = "PRELOAD_JOB"
LOAD_SECONDS = 1800.0
"""How long a model may take to load."""
MOST_LOADS = 16

Gpus = Annotated[
    tuple[Annotated[str, Meta(pattern=r"(?a)^[-\w./:]{1,80}\Z")], ...], Meta(max_length=64)
]
Name = Annotated[str, Meta(max_length=253)]


class ModelSpec(Struct, frozen=True):
    name: Name
    digest: Name
    yaml: str
    """Its `modelServerConfig` as the binder encodes it, which goes into the instance's ID."""
    options: str
    port: int
    env_vars: dict[str, str] = {}

    def instance_id(self, gpus: Iterable[str]) -> str:
        """Returns the ID that the binder computes. The GPUs are in the order of nvidia-smi."""
        digest = hashlib.sha256(f"{self.yaml};gpus={','.join(gpus)}".encode()).digest()
        return f"I{base64.urlsafe_b64encode(digest).decode().rstrip('=')}i"


class Victim(Struct, frozen=True):
    """A sleeper to delete first, if the preloader holds its GPUs. Nobody can wake it then."""

    address: str
    id: str
    model: Name


class Load(Struct, frozen=True):
    """One model for one launcher. It is done only if the preloader is given these GPUs."""

    model: ModelSpec
    launcher: str
    """Its UID."""
    address: str
    gpus: Gpus
    victims: tuple[Victim, ...] = ()


class Cleanup(Struct, frozen=True):
    """Remove what another preloader left in a launcher."""

    launcher: str
    address: str
    preloader: str


class Job(Struct, frozen=True):
    """With no load and no cleanup, it only finds out which GPUs the node hands out."""

    version: Literal[1]
    name: str
    node: str
    config: str
    gpus: Annotated[int, Meta(ge=0, le=1024)]
    """How many the Pod asks for."""
    loads: Annotated[tuple[Load, ...], Meta(max_length=MOST_LOADS)] = ()
    max_instances: int = 1
    template_hash: str = ""
    staged: bool = False
    expected: Gpus = ()
    """The GPUs that it should be given, if we can tell."""
    cleanup: Cleanup | None = None
    wanted_for: Name = ""
    """The model that it is placed like."""


class Status(StrEnum):
    LOADED = "loaded"
    SKIPPED = "skipped"
    """It was given other GPUs, the binder came first, or it was told to stop."""
    FAILED = "failed"
    LEFT = "left"
    """The instance may be awake, and could not be removed."""


class Result(Struct, frozen=True, array_like=True):
    status: Status
    message: str = ""


class Report(Struct, frozen=True):
    """The termination message, of which a kubelet keeps 4 KiB."""

    version: Literal[1]
    gpus: Gpus = ()
    """In the order of nvidia-smi."""
    results: tuple[Result, ...] = ()
    """One for each load."""
    error: str = ""
    cleaned: bool = False
    """Whether a cleanup has left none of the instances that it was sent for."""
