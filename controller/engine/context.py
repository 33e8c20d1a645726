"""What the engine is set up with, and what its reconcilers share while it leads."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

from controller.allocation.allocator import Allocator
from controller.engine.scheduling.scheduler import Scheduler, Work
from controller.engine.writes import Outcome, Priority, Write
from controller.launcher.template import Template
from controller.planning.events import EventRecord
from controller.reporting.counts import CountIndex
from controller.state.cluster import Cluster

S = TypeVar("S", contravariant=True)

# The API server's alphabet for generated names. It has no vowels, so it spells no words.
_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"
# The API server's five characters would collide a few times in every 40,000 launchers.
_SUFFIX_LENGTH = 8


@dataclass(frozen=True)
class Setup:
    """The settings of the loop itself. `Options` has those that decisions depend on."""

    served: tuple[str, ...] = ("",)
    """The namespaces. "" stands for all."""
    max_in_flight: int = 16
    status_interval: float = 1.0
    release: str = ""
    """The value with which we mark the DeviceClasses that we steer."""
    seed: str = ""
    """Seeds the names of new Pods, so it must differ between processes."""
    node_pods_interval: float = 45.0
    """How often to list the Pods of a node with sleepers, to see what other workloads use."""


class LogLine(NamedTuple):
    text: str
    fields: dict[str, str] = {}  # noqa: RUF012
    level: Literal["debug", "info", "warning"] = "warning"
    fault: Exception | None = None
    """An error in our own code."""


class Retry(NamedTuple):
    """Why a write must be tried again."""

    problem: str
    at_least: float = 0.0


@dataclass
class Context:
    setup: Setup
    cluster: Cluster
    scheduler: Scheduler
    allocator: Allocator
    synced: Callable[[str], bool]
    """Whether a namespace's lists are complete, and its history restored."""
    name_seed: str
    counts: CountIndex = field(default_factory=CountIndex)
    events: list[EventRecord] = field(default_factory=list)
    log: list[LogLine] = field(default_factory=list)
    changed_namespaces: set[str] = field(default_factory=set)
    """The namespaces whose statuses may be out of date. "" stands for all."""
    named: int = 0

    def new_name(self, template: Template) -> str:
        """Generates a launcher's name here, so that an uncertain create is safe to repeat."""
        return self.with_suffix(template.pod["metadata"]["generateName"])

    def with_suffix(self, prefix: str) -> str:
        self.named += 1
        digest = hashlib.sha256(f"{self.name_seed}/{self.named}".encode()).digest()
        suffix = "".join(_ALPHABET[x % len(_ALPHABET)] for x in digest[:_SUFFIX_LENGTH])
        return prefix[: 63 - _SUFFIX_LENGTH] + suffix


class Reconciler(Protocol[S]):
    def plan(self, scope: S, cause: Priority, now: float) -> Work:
        """Works out whether the scope needs a write, and when to look again."""

    def begin(self, scope: S, priority: Priority, now: float) -> Write | None:
        """Returns the write that is due now, if one still is, and notes that it is under way."""

    def record(self, outcome: Outcome, now: float) -> Retry | None:
        """Records what the API server answered. Returns a `Retry` if the write must be repeated."""
