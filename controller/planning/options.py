"""The settings that decisions depend on. Durations are in seconds."""

from dataclasses import dataclass, field

from controller.launcher.kai import DEFAULT_SCHEDULER
from controller.model.accelerators import Accelerators
from controller.model.policies import DEFAULT_NODE_LIMIT


@dataclass(frozen=True)
class Options:
    accelerators: Accelerators = field(default_factory=Accelerators)
    max_launchers_per_node: int = DEFAULT_NODE_LIMIT
    kai_scheduler_name: str = DEFAULT_SCHEDULER
    node_grace: float = 90.0
    demand_grace: float = 0.0
    stuck_scheduling_threshold: float = 120.0
    stuck_starting_threshold: float = 450.0
    replace_stuck: bool = False
    replace_backoff: float = 1.0
    replace_backoff_max: float = 300.0
    replace_backoff_reset: float = 60.0
    refusal_backoff_max: float = 20.0
    expectation_timeout: float = 5.0
