"""What a preloader is told to do, and what it reports. The controller and the program share it."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from controller.model.preloads import MOST_LOADS, Gpus, ModelSpec

Mebibytes = Annotated[int, Meta(ge=0, le=2**26)]


class HiddenLauncher(Struct, frozen=True):
    """An empty launcher that the binder cannot see until its load has ended."""

    uid: str
    address: str


class Job(Struct, frozen=True):
    """Load one model into each of some launchers, on GPUs that the preloader's Pod holds."""

    version: Literal[2]
    name: str
    node: str
    config: str
    template_hash: str
    model: ModelSpec
    gpus: Annotated[int, Meta(ge=1, le=64)]
    """How many the Pod asks for."""
    gpus_each: Annotated[int, Meta(ge=1, le=64)]
    """How many one instance takes."""
    launchers: Annotated[tuple[HiddenLauncher, ...], Meta(min_length=1, max_length=MOST_LOADS)]
    expected: Gpus = ()
    """The GPUs that its DRA claim selects. Empty with a device plugin, which may give it any."""
    skip: Gpus = ()
    """The GPUs on which the model sleeps already."""

    def assign(self, held: list[str]) -> list[tuple[str, ...]]:
        """Returns the GPUs of each launcher's instance, or none for a launcher that is not needed.

        `held` are the Pod's GPUs, in the order of nvidia-smi.
        """
        lacking, size = [gpu for gpu in held if gpu not in self.skip], self.gpus_each
        sets = (tuple(lacking[at * size : (at + 1) * size]) for at in range(len(self.launchers)))
        return [gpus if len(gpus) == size else () for gpus in sets]


class Status(StrEnum):
    LOADED = "loaded"
    SKIPPED = "skipped"
    """The launcher was not needed or not empty, or the preloader was told to stop."""
    FAILED = "failed"


class Result(Struct, frozen=True, array_like=True):
    status: Status
    message: str = ""


class Report(Struct, frozen=True):
    """The termination message, of which a kubelet keeps 4 KiB. A figure of 0 is unknown."""

    version: Literal[2]
    gpus: Gpus = ()
    """In the order of nvidia-smi."""
    results: Annotated[tuple[Result, ...], Meta(max_length=MOST_LOADS)] = ()
    """One for each of the job's launchers."""
    node_fault: str = ""
    """Set if no model could have loaded: nvidia-smi failed, or a launcher is out of reach or
    does not see the GPUs. The failed results are then not the model's fault."""
    gpu_mebibytes: Mebibytes = 0
    """The memory of one of the GPUs."""
    backed_up_mebibytes: Mebibytes = 0
    """What one instance copied to host memory for each of its GPUs, by its log."""
    seconds: Annotated[float, Meta(ge=0, le=86400)] = 0.0
    """How long an instance took to load, without its sleep."""
