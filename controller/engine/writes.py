"""What the engine asks the API server for, and what comes back."""

from enum import Enum, IntEnum, StrEnum, auto
from typing import Literal

from msgspec import Struct

from controller.launcher.template import Template
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.fields import Json
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.occupants import Occupant
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.planning.actions import Action
from controller.state.refusals import QuotaLack
from controller.state.revisions import DryRun


class Priority(IntEnum):
    WAITING_REQUESTER = 0
    REPAIR = 1
    CONTROL = 2
    """Dry runs, statuses and other writes that are few, and that a fill must not hold up."""
    BULK = 3
    SWEEP = 4
    """A key that is planned in a pass over all keys, and probably needs nothing. Also staging."""
    RETRY = 5
    """Last, so that neither a failing key nor housekeeping delays a launcher."""


class QueueName(StrEnum):
    """The write queues. Each has its own slots, so a hung webhook blocks only one kind of write."""

    LAUNCHERS = "write"
    DRY_RUNS = "dry_run"
    CONFIG_STATUSES = "config_status"
    POLICY_STATUSES = "policy_status"
    DEVICE_CLASSES = "device_class"
    NODE_PODS = "node_pods"
    BUDGETS = "disruption_budget"
    PRELOADERS = "preloader"
    MEASUREMENTS = "measurement"


class Subject(Struct, frozen=True, gc=False):
    """An object that the engine reconciles, other than a key's launchers."""

    queue: QueueName
    namespace: str
    name: str

    @property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.name)


Scope = Key | Subject
"""What a change or a timer makes dirty. Each has at most one write under way."""


def queue_of(scope: Scope) -> QueueName:
    return QueueName.LAUNCHERS if isinstance(scope, Key) else scope.queue


class TryPod(Struct, frozen=True):
    """Create a Pod as a dry run."""

    key: Key
    sample_pod: str = ""
    """A launcher to read if a quota refuses, as the reply then hides what admission adds."""


StatusKind = Literal["config", "policy"]


class PatchStatus(Struct, frozen=True):
    kind: StatusKind


class ReadColumns(Struct, frozen=True):
    """List a kind as a table, whose columns tell our CRD from FMA's."""

    kind: StatusKind


class PatchSelector(Struct, frozen=True):
    version: int


class ListPods(Struct, frozen=True):
    """List the Pods of one node, in all namespaces."""


class PutBudget(Struct, frozen=True):
    """Create or patch our PodDisruptionBudget, or with no body delete it."""

    existing: DisruptionBudget | None


class CreatePreloader(Struct, frozen=True):
    claim: Json | None
    """Under DRA, the ResourceClaim to create for the Pod."""


class DeletePreloader(Struct, frozen=True):
    uid: str


class ReadMemory(Struct, frozen=True):
    """Ask the metrics API how much memory a launcher takes."""

    launcher: Launcher


Request = (
    Action
    | ReadMemory
    | CreatePreloader
    | DeletePreloader
    | PutBudget
    | ListPods
    | TryPod
    | PatchStatus
    | ReadColumns
    | PatchSelector
)


class Write(Struct, frozen=True):
    """One API request, with all that is needed to send it. A few of them only read."""

    scope: Scope
    request: Request
    priority: Priority = Priority.BULK
    name: str = ""
    body: Json | None = None
    config: Ref = Ref("", "")
    """The config whose template the body is built from: the key's own, or its next."""
    template: Template | None = None
    node: Node | None = None
    """As the cache has it, for a delete that checks the node."""
    sleepers: tuple[str, ...] = ()
    """The models that a delete loses."""
    repeated: bool = False
    """An earlier create of this name may have been stored."""
    may_be_slow: bool = False
    """Admission is slow here, so the request may take all the time that the server allows."""

    @property
    def key(self) -> Key:
        """The key of the Pod or PodGroup that it is about."""
        scope = self.request.key if isinstance(self.request, TryPod) else self.scope
        assert isinstance(scope, Key)
        return scope


class FailureKind(Enum):
    INVALID = auto()
    """The object itself is wrong."""
    DENIED = auto()
    """The server refused on purpose, as for RBAC or admission. Users should see the message."""
    TIMEOUT = auto()
    TRANSIENT = auto()


class Failure(Struct, frozen=True):
    kind: FailureKind
    message: str
    uncertain: bool = False
    """The write may have been stored all the same."""
    outdated: bool = False
    """The object is gone, or has changed since we saw it."""
    retry_after: float = 0.0
    by_admission: bool = False
    lacks_permission: bool = False
    quota: QuotaLack | None = None


class Outcome(Struct, frozen=True):
    write: Write
    failure: Failure | None = None
    seconds: float = 0.0
    seen: bool = False
    """The API server showed the Pod, in its reply or when it was read after a failure."""
    pod: Launcher | None = None
    """That Pod, or None if it does not exist."""
    intact: bool = True
    """Its labels still mark it as a launcher of its key."""
    admitted: DryRun | None = None
    """What admission made of the Pod."""
    group: PodGroup | None = None
    status: Json | None = None
    """As the server stored it, at `version`."""
    version: int = 0
    columns: tuple[str, ...] = ()
    occupants: tuple[Occupant, ...] = ()
    memory: int = 0
    """What the metrics API measured at `sampled_at`, in billionths of a byte."""
    sampled_at: float = 0.0
