"""DRA's ResourceSlices and ResourceClaims, and the DeviceClasses that users ask us to steer."""

from typing import Any

import msgspec
from msgspec import Struct, field

from controller.model import annotations as syntax
from controller.model import names
from controller.model.annotations import OptionReader, Syntax
from controller.model.names import Ref
from controller.model.quantity import parse_quantity
from controller.model.sharing import intern
from controller.model.wire import Encoded, Metadata, decode_as, version_number

NVIDIA_DRIVER = "gpu.nvidia.com"
_GPU_DRIVERS = (NVIDIA_DRIVER, "gpu.amd.com", "gpu.intel.com")


class ResourceSlice(Struct, frozen=True):
    name: str
    node: str
    pool: tuple[str, str]
    """The driver and the pool's name."""
    generation: int
    slices_in_pool: int
    gpus: tuple[str, ...]
    """What counts toward the `gpu` class: a card, or a MIG partition that overlaps no other."""
    uuids: tuple[str, ...]
    """The NVIDIA devices that a selector can name."""
    devices: tuple[str, ...] = ()
    """The name of each of those in its pool."""
    gpu_memory: int = 0
    """The least memory that any of those has, or 0 if the slice does not say."""


class DeviceClaim(Struct, frozen=True):
    """The NVIDIA devices that a ResourceClaim of any workload has to itself."""

    devices: tuple[tuple[str, str], ...]
    """Each as its pool and its name."""
    holders: tuple[str, ...] = ()
    """The UIDs of its Pods."""
    is_preloaders: bool = False


class DeviceClass(Struct, frozen=True):
    name: str
    version: int
    expressions: tuple[str, ...]
    asleep: Ref | None = None
    """The InferenceServerConfig whose sleepers it selects. None for an `uncrowded` class."""
    writer: str = ""
    error: str = ""


class _Attribute(Struct, gc=False):
    string: str = ""


class _Attributes(Struct, gc=False):
    type: _Attribute = field(default_factory=_Attribute)
    uuid: _Attribute = field(default_factory=_Attribute)
    parent: _Attribute = field(default_factory=_Attribute, name="parentUUID")


class _Amount(Struct, gc=False):
    value: str | int = 0


class _Capacity(Struct, gc=False):
    memory: _Amount = field(default_factory=_Amount)


class _Device(Struct, rename="camel", gc=False):
    name: str = ""
    attributes: _Attributes = field(default_factory=_Attributes)
    capacity: _Capacity = field(default_factory=_Capacity)
    consumes_counters: tuple[msgspec.Raw, ...] = ()


class _Pool(Struct, rename="camel"):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(Struct, rename="camel"):
    driver: str = ""
    node_name: str = ""
    pool: _Pool = field(default_factory=_Pool)
    devices: tuple[_Device, ...] | None = None


class _Slice(Struct):
    metadata: Metadata
    spec: _SliceSpec = field(default_factory=_SliceSpec)


class _ClassSpec(Struct):
    selectors: tuple[dict[str, dict[str, Any]], ...] = ()


class _Class(Struct):
    metadata: Metadata
    spec: _ClassSpec = field(default_factory=_ClassSpec)


class _Allocated(Struct, rename="camel"):
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")


class _Devices(Struct):
    results: tuple[_Allocated, ...] = ()


class _Allocation(Struct):
    devices: _Devices = field(default_factory=_Devices)


class _Consumer(Struct):
    uid: str = ""


class _ClaimStatus(Struct, rename="camel"):
    reserved_for: tuple[_Consumer, ...] = ()
    allocation: _Allocation = field(default_factory=_Allocation)


class _ClaimMetadata(Struct):
    labels: dict[str, str] = {}


class _Claim(Struct):
    metadata: _ClaimMetadata = field(default_factory=_ClaimMetadata)
    status: _ClaimStatus = field(default_factory=_ClaimStatus)


_CLAIM = msgspec.json.Decoder(_Claim)
_SLICE = msgspec.json.Decoder(_Slice)
_CLASS = msgspec.json.Decoder(_Class)


def decode_slice(encoded: Encoded) -> ResourceSlice | None:
    """Returns None for a slice that is not one node's GPUs."""
    item = decode_as(_SLICE, encoded)
    spec, devices = item.spec, item.spec.devices or ()
    if spec.driver not in _GPU_DRIVERS or not spec.node_name:
        return None
    usable = [each for each in devices if each.attributes.type.string != "vfio"]
    named = [
        each for each in usable if spec.driver == NVIDIA_DRIVER and each.attributes.uuid.string
    ]
    gpus = tuple(dict.fromkeys(map(_card_of, usable)))
    uuids = tuple(intern(each.attributes.uuid.string) for each in named)
    return ResourceSlice(
        item.metadata.name,
        intern(spec.node_name),
        (intern(spec.driver), intern(spec.pool.name)),
        spec.pool.generation,
        spec.pool.resource_slice_count,
        gpus,
        gpus if gpus == uuids else uuids,
        tuple(intern(each.name) for each in named),
        min((parse_quantity(each.capacity.memory.value).nanos for each in named), default=0),
    )


def decode_claim(encoded: Encoded) -> DeviceClaim | None:
    """Returns None for one that keeps no GPU from others."""
    claim = decode_as(_CLAIM, encoded)
    status, is_ours = claim.status, claim.metadata.labels.get(names.MANAGED_BY) == names.PROGRAM
    own = [
        each
        for each in status.allocation.devices.results
        if each.driver in _GPU_DRIVERS and not (each.admin_access or each.share_id)
    ]
    devices = tuple((intern(x.pool), intern(x.device)) for x in own if x.driver == NVIDIA_DRIVER)
    holders = tuple(each.uid for each in status.reserved_for)
    return DeviceClaim(devices, holders, is_ours) if own else None


def _card_of(device: _Device) -> str:
    """Dynamic MIG lists every partition that could be made, so those count as their card."""
    attributes = device.attributes
    parent = attributes.parent.string if device.consumes_counters else ""
    return intern(parent or attributes.uuid.string or device.name)


def _model_ref(text: str) -> Ref:
    namespace, _, name = text.partition("/")
    if not (names.is_object_name(namespace) and names.is_object_name(name)):
        raise ValueError
    return Ref(namespace, name)


_MODEL = Syntax(_model_ref, 'an InferenceServerConfig as "<namespace>/<name>"')


def decode_device_class(encoded: Encoded) -> DeviceClass | None:
    """Returns None for a class that nobody has asked us to steer."""
    item = decode_as(_CLASS, encoded)
    meta, reader = item.metadata, OptionReader(item.metadata.annotations)
    asleep = reader.read(names.ASLEEP, _MODEL)
    uncrowded = reader.read(names.UNCROWDED, syntax.SWITCH)
    errors = list(reader.errors.values())
    if asleep and uncrowded:
        errors.append(f"it has both {names.ASLEEP} and {names.UNCROWDED}; give it one")
    if not (asleep or uncrowded or errors):
        return None
    return DeviceClass(
        meta.name,
        version_number(meta.resource_version),
        tuple(str(each.get("cel", {}).get("expression")) for each in item.spec.selectors),
        asleep,
        meta.annotations.get(names.WRITER, ""),
        "; ".join(errors),
    )
