"""What loads and starts have shown about one `modelServerConfig`. The history stores it."""

from typing import Annotated

from msgspec import Meta, Struct

from controller.model.preload_jobs import Mebibytes
from controller.model.quantity import GIB, MIB

# What vLLM takes for each GPU besides the weights. PyTorch may round those up to twice their size.
_OVERHEAD = 3 * GIB


class ModelFacts(Struct, frozen=True, omit_defaults=True):
    """What we have learnt about one model. A figure of 0 is unknown."""

    gpus: Annotated[int, Meta(ge=0, le=64)] = 0
    """How many GPUs its last requester was served with."""
    measured_mebibytes: Mebibytes = 0
    """The memory of a launcher that held only its sleeper."""
    backed_up_mebibytes: Mebibytes = 0
    """What its sleep copied to host memory for each GPU, by its log."""
    declared_mebibytes: Mebibytes = 0
    """The `sleep-memory` of its deleted InferenceServerConfig, for the sleepers that remain."""
    is_unmeasurable: bool = False
    """The metrics API gave no size, so a guess is used until it does."""
    load_seconds: Annotated[float, Meta(ge=0, le=86400)] = 0.0

    def size_bounds(self, gpus_by_options: int) -> tuple[int, int]:
        """Returns the least and the most host memory of an instance by its log, or else zeros."""
        if not (backed_up := self.backed_up_mebibytes * MIB):
            return 0, 0
        gpus = self.gpus or gpus_by_options
        return gpus * (backed_up + _OVERHEAD), gpus * (2 * backed_up + _OVERHEAD)


NO_FACTS = ModelFacts()
