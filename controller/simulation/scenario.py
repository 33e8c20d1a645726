"""All that a simulation is given, besides its arrivals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from controller.model.fields import Json
from controller.model.names import Ref
from controller.state.options import Options

GpuOrder = Literal["lowest", "random", "dra"]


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
    """What is true of a model, and unknown to the controller. A 0 stands for the default."""

    size: int = 0
    """The host memory of a sleeper, in billionths. Else its `sleep-memory`, else 31 GiB."""
    load: float = 0.0
    wake: float = 0.0
    error: str = ""
    """With which each of its loads fails."""


class Rollout(NamedTuple):
    """A new image for every config."""

    after: float
    """In seconds from the first arrival."""
    staged: bool


@dataclass(frozen=True)
class Scenario:
    """The objects are as the API server would store them, each with its namespace."""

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
    has_metrics_api: bool = True
