"""ResourceQuotas, reduced to what a preloader and a requester compete for."""

from contextlib import suppress

import msgspec
from msgspec import Struct, field

from controller.model import names
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import InvalidError
from controller.model.quantity import UNIT, parse_quantity
from controller.model.wire import Encoded, Metadata, decode_as

_GPUS = (f"requests.{names.NVIDIA_GPU}", f"{NVIDIA_DRIVER}.deviceclass.resource.k8s.io/devices")
_OBJECTS = ("pods", "count/pods", "count/resourceclaims.resource.k8s.io")


class Limit(Struct, frozen=True):
    counts_gpus: bool
    hard: int
    used: int


class Quota(Struct, frozen=True):
    namespace: str
    name: str
    limits: tuple[Limit, ...]


class _Status(Struct):
    hard: dict[str, str | int] = {}
    used: dict[str, str | int] = {}


class _Quota(Struct):
    metadata: Metadata
    status: _Status = field(default_factory=_Status)


_DECODER = msgspec.json.Decoder(_Quota)


def decode_quota(encoded: Encoded) -> Quota | None:
    """Returns None for one that limits neither GPUs nor the number of Pods."""
    quota, limits = decode_as(_DECODER, encoded), []
    for resource in (each for each in (*_GPUS, *_OBJECTS) if each in quota.status.hard):
        with suppress(InvalidError):
            amounts = quota.status.hard[resource], quota.status.used.get(resource, 0)
            limits.append(
                Limit(resource in _GPUS, *(parse_quantity(x).nanos // UNIT for x in amounts))
            )
    return Quota(*quota.metadata.ref, tuple(limits)) if limits else None
