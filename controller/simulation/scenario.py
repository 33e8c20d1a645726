"""All that a simulation is given, besides its arrivals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import structs
from msgspec.json import encode

from controller.model.devices import decode_slice
from controller.model.fields import Json
from controller.model.names import NVIDIA_GPU, Ref
from controller.model.nodes import Node, decode_node
from controller.model.placements import Placement
from controller.model.quantity import MIB
from controller.state.options import Options
from controller.state.slices import Slices

GpuOrder = Literal["random", "dra"]
GPU_MEMORY = f"{NVIDIA_GPU}.memory"


class Times(NamedTuple):
    """In seconds. The first three follow from llm-d's figures for Qwen3-32B on an H100."""

    boot: float = 69.0
    load: float = 86.0
    wake: float = 4.0
    label_lag: float = 0.1
    """From a decision of ours to the scheduler's seeing it."""
    signature_lag: float = 1.0
    """FMA's sidecar polls every 2 s."""
    preloader: float = 3.0
    """From its scheduling to its first call."""
    sleep: float = 0.0
    """What a preloader's sleep call adds to `load`."""
    stop: float = 1.0
    """From a preloader's deletion to the end of its instances and of its Pod."""


class Traits(NamedTuple):
    """A model's true size and times, which the controller does not know."""

    size: int = 0
    """The host memory of a sleeper, in billionths. Else its `sleep-memory`, else 31 GiB."""
    load: float | None = None
    wake: float | None = None
    error: str = ""
    """If set, each load of the model fails with this message."""
    placement: Placement | None = None
    """Where its requesters may run. By default, where its launchers may."""


class Rollout(NamedTuple):
    """A new image for every config."""

    after: float
    """In seconds from the first arrival."""
    staged: bool


@dataclass(frozen=True)
class Scenario:
    """The objects and settings of a simulation. Each config, policy and model has a namespace."""

    nodes: list[Json]
    configs: list[Json]
    policies: list[Json]
    models: list[Json]
    gpu_order: GpuOrder = "random"
    times: Times = field(default_factory=Times)
    rollout: Rollout | None = None
    options: Options = field(default_factory=Options)
    seed: int = 1
    selects_any_node: bool = False
    """For made-up nodes, which have none of the labels that the objects select by."""
    traits: Mapping[Ref, Traits] = field(default_factory=dict)
    omits_namespace: bool = False
    """The objects in `default` were written with no namespace."""
    slices: list[Json] = field(default_factory=list)
    """ResourceSlices, for nodes whose GPUs are not among their allocatable resources."""

    def fleet(self) -> list[Node]:
        """Returns the nodes, with the GPUs and the GPU memory that their ResourceSlices list."""
        slices, nodes = Slices(), []
        for item in self.slices:
            slices.apply(None, decode_slice(encode(item)))
        for item in self.nodes:
            node = decode_node(encode(item), self.options.accelerators, self.options.drain_labels)
            node = slices.with_gpus(node)
            if memory := slices.gpu_memory(node.name):
                labels = {**node.labels, GPU_MEMORY: str(memory // MIB)}
                node = structs.replace(node, labels=labels)
            nodes.append(node)
        return nodes
