"""What loads and starts have shown about one `modelServerConfig`. The history stores it."""

from typing import Annotated

from msgspec import Meta, Struct

from controller.model.preload_jobs import Mebibytes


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


NO_FACTS = ModelFacts()
