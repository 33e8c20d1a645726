"""Nodes, reduced to what selection and placement need. A heartbeat changes none of it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from sys import intern

import msgspec
from msgspec import Struct, field

from controller.model import names
from controller.model.accelerators import Accelerators
from controller.model.fields import InvalidError
from controller.model.quantity import parse_quantity
from controller.model.wire import Encoded, decode_as


class Taint(Struct, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or self.value == taint.value)
        )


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


class _Annotations(Struct):
    drain: str = field(default="", name=names.DRAIN)


class _Metadata(Struct, rename="camel"):
    name: str
    labels: dict[str, str] = {}
    annotations: _Annotations = field(default_factory=_Annotations)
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


def decode_node(encoded: Encoded, accelerators: Accelerators) -> Node:
    node = decode_as(_DECODER, encoded)
    taints = [taint for taint in node.spec.taints if taint.effect in ("NoSchedule", "NoExecute")]
    if node.spec.unschedulable and CORDON not in taints:
        taints.insert(0, CORDON)
    return Node(
        name=intern(node.metadata.name),
        # A fleet repeats nearly all of its label text, so one copy serves every node.
        labels={intern(key): intern(value) for key, value in node.metadata.labels.items()},
        allocatable=_amounts(tuple(node.status.allocatable.items()), accelerators),
        taints=tuple(taints),
        deleting=node.metadata.deletion_timestamp is not None,
        draining=node.metadata.annotations.drain == "true",
    )


@lru_cache(maxsize=1024)
def _amounts(
    allocatable: tuple[tuple[str, str | int], ...], accelerators: Accelerators
) -> Mapping[str, int]:
    amounts = {}
    for name, written in allocatable:
        # One absurd amount must not hide the node's other resources.
        with suppress(InvalidError):
            amounts[name] = parse_quantity(written).nanos
    return amounts | accelerators.class_amounts(amounts)
