"""The settings that decisions depend on. Durations are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec

from controller.launcher.kai import DEFAULT_SCHEDULER
from controller.launcher.versions import AUTO
from controller.model.accelerators import Accelerators, parse_rows
from controller.model.annotations import Amount
from controller.model.fields import InvalidError
from controller.model.nodes import DrainLabels
from controller.model.population_policies import DEFAULT_NODE_LIMIT

_LONGEST = 1e10


@dataclass(frozen=True)
class Options:
    accelerators: Accelerators = field(default_factory=Accelerators)
    max_launchers_per_node: int = DEFAULT_NODE_LIMIT
    kai_scheduler_name: str = DEFAULT_SCHEDULER
    node_grace: float = 90.0
    demand_grace: float = 600.0
    stuck_scheduling_threshold: float = 120.0
    stuck_starting_threshold: float = 450.0
    replace_stuck: bool = False
    replace_backoff: float = 1.0
    replace_backoff_max: float = 300.0
    replace_backoff_reset: float = 60.0
    refusal_backoff_max: float = 20.0
    expectation_timeout: float = 5.0
    policy_grace: float = 10.0
    suspect_grace: float = 600.0
    min_ready: float = 30.0
    max_keys: int = 250_000
    controller_owner: bool = True
    bound_launcher_budget: bool = True
    drain_labels: DrainLabels = ()
    idle_memory_budget: Amount | None = None
    reclaim_across_namespaces: bool = False
    steer_devices: bool = False
    preloader_image: str = ""
    preloader_priority_class: str = ""
    preloader_pull_secrets: tuple[str, ...] = ()
    fma_version: str = AUTO

    def shared_with_commands(self) -> dict[str, Any]:
        """Returns the options as plain values, which `from_shared` reads."""
        shared = {each.name: getattr(self, each.name) for each in fields(self)}
        shared["accelerators"] = self.accelerators.extra_rows
        return dict(msgspec.json.decode(msgspec.json.encode(shared)))

    @classmethod
    def from_shared(cls, shared: Mapping[str, Any]) -> "Options":
        """Builds options from plain values. Ignores unknown ones, and raises InvalidError."""
        types = {each.name: each.type for each in fields(cls) if each.name != "accelerators"}
        try:
            given = {k: msgspec.convert(shared[k], types[k]) for k in shared.keys() & types}
        except msgspec.ValidationError as error:
            raise InvalidError(str(error)) from None
        if any(not 0 <= each <= _LONGEST for each in given.values() if isinstance(each, float)):
            raise InvalidError("a duration is out of range")
        return cls(Accelerators(parse_rows(shared.get("accelerators", ()))), **given)
