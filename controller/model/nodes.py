"""Nodes, reduced to what selection and placement need. A heartbeat changes none of it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from sys import intern

import msgspec
from msgspec import Struct, field

from controller.model import annotations as syntax
from controller.model import names
from controller.model.accelerators import CLASS_PREFIX, Accelerators
from controller.model.annotations import Amount, OptionReader, unknown_options
from controller.model.fields import InvalidError
from controller.model.quantity import UNIT, parse_quantity
from controller.model.wire import Encoded, decode_as

DrainLabels = tuple[tuple[str, str | None], ...]
"""Labels that make idle launchers leave a node. None matches any value."""

# Not `upgrade-required`: nodes wait their turn in that state, perhaps for hours.
_DRIVER_UPGRADE: DrainLabels = tuple(
    ("nvidia.com/gpu-driver-upgrade-state", f"{step}-required")
    for step in ("cordon", "wait-for-jobs", "pod-deletion", "drain", "pod-restart", "validation")
)
_GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_PRODUCT_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "cloud.google.com/gke-tpu-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)


class Taint(Struct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(Struct, frozen=True, omit_defaults=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    seconds: int | None = field(default=None, name="tolerationSeconds")

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator not in ("Gt", "Lt"):
            return self.operator == "Exists" or self.value == taint.value
        try:
            excess = int(taint.value) - int(self.value)
        except ValueError:
            return False
        return excess > 0 if self.operator == "Gt" else excess < 0


CORDON = Taint("node.kubernetes.io/unschedulable", effect="NoSchedule")


class Node(Struct, frozen=True):
    name: str
    labels: Mapping[str, str]
    allocatable: Mapping[str, int]
    """In billionths, with an entry for every accelerator class."""
    taints: tuple[Taint, ...] = ()
    """Only those that keep Pods off the node. A cordon is one of them."""
    deleting: bool = False
    draining: bool = False
    drain_label: str = ""
    """The label that drains it, if the annotation does not."""
    memory_budget: Amount | None = None
    bad_memory_budget: bool = False
    warnings: tuple[str, ...] = ()
    """About our annotations on it."""

    @property
    def shares_per_gpu(self) -> int:
        """How many requesters its device plugin puts on one GPU, as by time-slicing."""
        replicas, cards = (self.number(f"{names.NVIDIA_GPU}.{x}") for x in ("replicas", "count"))
        offered = self.allocatable.get(names.NVIDIA_GPU, 0) // UNIT
        if self.labels.get(_GKE_SHARING):
            replicas = self.number("cloud.google.com/gke-max-shared-clients-per-gpu")
        return max(replicas, offered // cards if cards and not self.is_partitioned else 0, 1)

    @property
    def has_whole_gpus(self) -> bool:
        """Whether each `nvidia.com/gpu` that it offers is a GPU, not a share or a partition."""
        is_shared = self.shares_per_gpu > 1 or self.labels.get(_GKE_SHARING)
        return not (is_shared or self.is_partitioned)

    @property
    def is_partitioned(self) -> bool:
        # `single` is the GPU Operator's default, also on nodes where MIG is off.
        is_single = self.labels.get("nvidia.com/mig.strategy") == "single"
        is_mig = is_single and "-MIG-" in self.labels.get(f"{names.NVIDIA_GPU}.product", "")
        return is_mig or bool(self.labels.get(_GKE_PARTITION))

    @property
    def gpu_mebibytes(self) -> int:
        """The memory of one GPU or partition, or 0 if no label says."""
        if found := re.fullmatch(r"\dg\.(\d{1,3})gb", self.labels.get(_GKE_PARTITION, "")):
            return int(found[1]) * 1024
        return self.number(f"{names.NVIDIA_GPU}.memory")

    def number(self, label: str) -> int:
        text = self.labels.get(label, "")
        return int(text) if text.isdecimal() else 0

    @property
    def hardware(self) -> str:
        """Its architecture, accelerator product and count. Rollouts try one node of each."""
        described = [self.labels.get(key, "") for key in ("kubernetes.io/arch", *_PRODUCT_LABELS)]
        counts = [
            f"{amount // UNIT} {name.removeprefix(CLASS_PREFIX)}"
            for name, amount in self.allocatable.items()
            if amount and name.startswith(CLASS_PREFIX)
        ]
        return intern(", ".join(filter(None, (*described, *(counts or ["no accelerator"])))))


class _Metadata(Struct, rename="camel"):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None


class _Spec(Struct):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _Status(Struct):
    allocatable: dict[str, str | int] = {}


class _Node(Struct):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


_DECODER = msgspec.json.Decoder(_Node)


def decode_node(
    encoded: Encoded, accelerators: Accelerators, drain_labels: DrainLabels = ()
) -> Node:
    """`drain_labels` adds to the labels of NVIDIA's driver upgrade."""
    node = decode_as(_DECODER, encoded)
    meta = node.metadata
    taints = [taint for taint in node.spec.taints if taint.effect in ("NoSchedule", "NoExecute")]
    if node.spec.unschedulable and CORDON not in taints:
        taints.insert(0, CORDON)
    reader = OptionReader(meta.annotations)
    annotated = reader.read(names.DRAIN, syntax.SWITCH)
    budget = reader.read(names.IDLE_MEMORY_BUDGET, syntax.MEMORY)
    drain_label = "" if annotated else _first_of((*_DRIVER_UPGRADE, *drain_labels), meta.labels)
    return Node(
        name=intern(meta.name),
        # A fleet repeats nearly all of its label text, so one copy serves every node.
        labels={intern(key): intern(value) for key, value in meta.labels.items()},
        allocatable=_amounts(tuple(node.status.allocatable.items()), accelerators),
        taints=tuple(taints),
        deleting=meta.deletion_timestamp is not None,
        draining=bool(annotated or drain_label),
        drain_label=drain_label,
        memory_budget=budget,
        bad_memory_budget=names.IDLE_MEMORY_BUDGET in reader.errors,
        warnings=(*reader.errors.values(), *unknown_options(meta.annotations, names.NODE_OPTIONS)),
    )


def _first_of(wanted: DrainLabels, labels: Mapping[str, str]) -> str:
    for key, value in wanted:
        if key in labels and value in (None, labels[key]):
            return f"{key}={labels[key]}"
    return ""


# Each machine may have a slightly different memory, so a large cache fills with departed nodes.
@lru_cache(maxsize=128)
def _amounts(
    allocatable: tuple[tuple[str, str | int], ...], accelerators: Accelerators
) -> Mapping[str, int]:
    amounts = {}
    for name, written in allocatable:
        # One absurd amount must not hide the node's other resources.
        with suppress(InvalidError):
            amounts[intern(name)] = parse_quantity(written).nanos
    classes = accelerators.class_amounts(amounts)
    return amounts | {intern(name): amount for name, amount in classes.items()}
