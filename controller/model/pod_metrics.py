"""The PodMetrics of the optional API `metrics.k8s.io`."""

from datetime import datetime

import msgspec
from msgspec import Struct

from controller.model.quantity import parse_quantity
from controller.model.wire import Encoded, decode_as


class _Container(Struct):
    usage: dict[str, str] = {}


class _PodMetrics(Struct):
    timestamp: datetime
    containers: tuple[_Container, ...] = ()


_DECODER = msgspec.json.Decoder(_PodMetrics)


def decode_pod_memory(encoded: Encoded) -> tuple[int, float]:
    """Returns the memory of all the Pod's containers, and when it was sampled."""
    metrics = decode_as(_DECODER, encoded)
    amounts = (parse_quantity(each.usage.get("memory", 0)).nanos for each in metrics.containers)
    return sum(amounts), metrics.timestamp.timestamp()
