"""Works out each model's GPUs, size and value, from what was declared and what was seen."""

import math
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from controller.launcher.template import memory_limit
from controller.model.configs import Config
from controller.model.names import Ref
from controller.model.pods import Launcher, Models
from controller.model.quantity import MIB
from controller.model.requests import MEMORY
from controller.model.server_configs import ServerConfig
from controller.state.history import History
from controller.state.inventory import Inventory
from controller.state.model_facts import NO_FACTS
from controller.state.revisions import Revision

# From llm-d's figures for a 32B model. The first is replaced by the time of the model's own load.
DEFAULT_LOAD_SECONDS, WAKE_SECONDS = 86.0, 4.0
# A model that has never started is valued as one that starts every ten hours.
_STARTS_AN_HOUR_OF_ANY_MODEL = 0.1


class SizeSource(StrEnum):
    MEASURED = "measured"
    DECLARED = "declared"
    BOUNDED = "bounded"
    """The upper bound from the instance's log."""
    LIMIT = "limit"
    """A guess: the launcher's memory limit, divided by `maxInstances`."""
    UNKNOWN = "unknown"


class Size(Struct, frozen=True, gc=False):
    """The host memory of one instance, awake or asleep, in billionths of a byte."""

    amount: int
    source: SizeSource
    least: int = 0
    """What it takes at the very least."""
    awaits_metrics: bool = False
    """It is a guess, which the metrics API may yet replace."""

    @property
    def is_guess(self) -> bool:
        return self.source in (SizeSource.LIMIT, SizeSource.UNKNOWN)


# Every instance of a model has the same size, and a large fleet has tens of thousands.
_shared_size = lru_cache(maxsize=4096)(Size)


class ModelProfile(NamedTuple):
    gpus: int
    size: Size
    was_preloaded: bool


class Profiles:
    """Looks up each model's profile.

    Facts are kept by `modelServerConfig`, so an edit resets them.
    """

    def __init__(
        self,
        inventory: Inventory,
        history: History,
        configs: Mapping[Ref, Config],
        revisions: Mapping[Ref, Revision],
    ) -> None:
        self._inventory, self._history = inventory, history
        self._configs, self._revisions = configs, revisions

    def of(self, model: ServerConfig) -> ModelProfile:
        facts = self._history.facts.get((model.config_ref, model.digest), NO_FACTS)
        size = self.size(model.config_ref, model.digest)
        return ModelProfile(facts.gpus or model.gpus, size, was_preloaded=facts.load_seconds > 0)

    def size(self, config: Ref, digest: str) -> Size:
        """Returns the size of an instance from the best source that we have."""
        facts = self._history.facts.get((config, digest), NO_FACTS)
        if measured := facts.measured_mebibytes * MIB:
            return _shared_size(measured, SizeSource.MEASURED, measured)
        models = self._inventory.models_with(config, digest)
        least, most = facts.size_bounds(models[0].gpus if models else 1)
        sizes = (each.preload.sleep_memory or 0 for each in models)
        declared = max(sizes, default=facts.declared_mebibytes * MIB)
        revision = self._revisions.get(config)
        limit = memory_limit(revision.template) if revision and revision.template else math.inf
        if declared and declared >= least:
            # No instance can pass its launcher's limit, so a typo cannot fill the node.
            return _shared_size(int(min(declared, limit)), SizeSource.DECLARED, least or declared)
        if most:
            return _shared_size(most, SizeSource.BOUNDED, least)
        if limit < math.inf:
            guess = int(limit) // self._configs[config].max_instances
            return _shared_size(guess, SizeSource.LIMIT, awaits_metrics=not facts.is_unmeasurable)
        return _shared_size(0, SizeSource.UNKNOWN)

    def could_be(self, config: Ref, digest: str, memory: int) -> bool:
        """Whether a measurement is plausible: at least the weights that the log reported."""
        facts = self._history.facts.get((config, digest), NO_FACTS)
        return memory >= max(facts.backed_up_mebibytes, 1) * MIB

    def memory_of(self, launcher: Launcher) -> int:
        """Returns the memory of the launcher's instances.

        Unknown contents count as one instance.
        """
        config, inventory = launcher.config_ref, self._inventory
        if (revision := self._revisions.get(config)) and not revision.options.is_steered:
            # An unsteered launcher keeps no inventory, so only its request survives a restart.
            return dict(launcher.requests).get(MEMORY, 0)
        if launcher.models is Models.SOME and launcher.uid not in inventory.contents:
            return self.size(config, "").amount
        return sum(self.size(config, each.digest).amount for each in inventory.instances(launcher))

    def starts_an_hour(self, model: Ref, now: float) -> float:
        usage = self._history.usage.get(model)
        return usage.rate(now) if usage else 0.0

    def value(self, model: ServerConfig, now: float) -> float:
        """Returns the seconds of waiting that the model's first sleeper saves in an hour."""
        facts = self._history.facts.get((model.config_ref, model.digest), NO_FACTS)
        saved = max((facts.load_seconds or DEFAULT_LOAD_SECONDS) - WAKE_SECONDS, 1.0)
        return (self.starts_an_hour(model.ref, now) + _STARTS_AN_HOUR_OF_ANY_MODEL) * saved
