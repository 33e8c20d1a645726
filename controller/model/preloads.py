"""A model as a launcher loads it. The controller and the preloader's program share it."""

import base64
import hashlib
from collections.abc import Iterable
from typing import Annotated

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
