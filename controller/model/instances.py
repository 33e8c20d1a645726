"""The vLLM instances in a launcher: the binder's record of one, and our saved list of them."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field, structs

from controller.model.preloads import Gpus, Name
from controller.model.sharing import intern

MOST_INSTANCES = 16
"""How many we remember for one launcher. It bounds the annotation and the signature search."""

_Id = Annotated[str, Meta(pattern=r"(?a)^[-\w]{1,64}\Z")]


class Binding(Struct, frozen=True, gc=False):
    """The instance that a bound launcher serves, as the binder wrote it down."""

    id: str
    model: str
    gpus: tuple[str, ...]
    options: str

    @property
    def port(self) -> int:
        """The port with which the binder ends the options, or 0 if they are garbled."""
        port = self.options.rpartition(" ")[2]
        return int(port) if port.isdecimal() and len(port) <= 5 else 0


class Instance(Struct, frozen=True, gc=False, array_like=True):
    id: _Id
    model: Name
    """The InferenceServerConfig that it was last bound for."""
    digest: Name
    """That object's digest at the time, or empty if we could not tell."""
    gpus: Gpus
    uses: Annotated[int, Meta(ge=0, le=2**31)]
    last_used: Annotated[int, Meta(ge=0, le=2**35)]
    wake_failed: bool = False


class _Notes(Struct):
    model: Name = field(name="isc-name")


class _VllmConfig(Struct):
    annotations: _Notes
    options: str = ""
    gpu_uuids: Gpus = ()


class _SavedInventory(Struct):
    version: Literal[1]
    instances: Annotated[tuple[Instance, ...], Meta(max_length=MOST_INSTANCES)]


def decode_binding(instance_id: str, vllm_config: str) -> Binding | None:
    """Returns None if either annotation is garbled."""
    if not re.fullmatch(r"[-\w]{1,64}", instance_id, re.ASCII):
        return None
    try:
        config = msgspec.json.decode(vllm_config, type=_VllmConfig)
    except (msgspec.DecodeError, RecursionError):
        return None
    gpus = tuple(map(intern, config.gpu_uuids))
    return Binding(instance_id, intern(config.annotations.model), gpus, intern(config.options))


def decode_saved(annotation: str) -> tuple[Instance, ...]:
    """Returns no instances for a garbled list, or one of a version that we do not know."""
    try:
        saved = msgspec.json.decode(annotation, type=_SavedInventory)
    except (msgspec.DecodeError, RecursionError):
        return ()
    # Most of this text repeats across a fleet.
    return tuple(
        structs.replace(x, model=intern(x.model), digest=intern(x.digest), gpus=_shared(x.gpus))
        for x in saved.instances
    )


def encode_inventory(instances: tuple[Instance, ...]) -> str:
    rows = [structs.astuple(each)[: None if each.wake_failed else -1] for each in instances]
    return msgspec.json.encode({"version": 1, "instances": rows}).decode()


def _shared(gpus: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(intern, gpus))
