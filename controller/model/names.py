"""The labels, annotations and names that we share with FMA, KAI and Kubernetes."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

API_VERSION = "fma.llm-d.ai/v1alpha1"
PROGRAM = "launcher-populator"

APP_NAME = "app.kubernetes.io/name"
COMPONENT = "app.kubernetes.io/component"
MANAGED_BY = "app.kubernetes.io/managed-by"
HOSTNAME = "kubernetes.io/hostname"
LAUNCHER = "launcher"
INFERENCE_CONTAINER = "inference-server"
NVIDIA_GPU = "nvidia.com/gpu"

_FMA = "dual-pods.llm-d.ai/"
CONFIG_NAME = _FMA + "launcher-config-name"
NODE_NAME = _FMA + "node-name"
SLEEPING = _FMA + "sleeping"
STUCK = _FMA + "launcher-stuck"
REQUESTER = _FMA + "requester"
DUAL = _FMA + "dual"
ACCELERATORS = _FMA + "accelerators"
INSTANCE_ID = _FMA + "instance-id"
VLLM_CONFIG = _FMA + "vllm-config"
SERVER_CONFIG = _FMA + "inference-server-config"
BINDER_STATUS = _FMA + "status"
SIGNATURE = _FMA + "vllm-instance-signature"
TEMPLATE_HASH = _FMA + "launcher-populator-template-hash"
CONFIG_HASH = _FMA + "launcher-config-hash"

OURS = "populator.fma.llm-d.ai/"

# Options that users give as annotations.
CONFIG_OPTIONS = (
    GANG := OURS + "gang",
    STEER := OURS + "steer",
    KEEP_ALIVE := OURS + "keep-alive",
    NEXT_FOR := OURS + "next-for",
    MAX_SURGE := OURS + "max-surge",
    PAUSED := OURS + "paused",
    ROLLBACK_WINDOW := OURS + "rollback-window",
    ALLOW_SCALE_DOWN := OURS + "allow-scale-down",
    PRELOAD := OURS + "preload",
    MAX_SLEEPERS_PER_GPU := OURS + "max-sleepers-per-gpu",
)
POLICY_OPTIONS = (
    COUNT_PER := OURS + "count-per",
    SPARE := OURS + "spare",
    TOTAL := OURS + "total",
    SPREAD_BY := OURS + "spread-by",
    SCHEDULE := OURS + "schedule",
    DURATION := OURS + "duration",
)
MODEL_OPTIONS = (
    PRELOAD,
    SLEEP_MEMORY := OURS + "sleep-memory",
    PRELOAD_NODES := OURS + "preload-nodes",
    SCHEDULE,
    DURATION,
    SCHEDULED_PRELOAD := OURS + "scheduled-preload",
)
NODE_OPTIONS = (DRAIN := OURS + "drain", IDLE_MEMORY_BUDGET := OURS + "idle-memory-budget")
ASLEEP = OURS + "asleep"
UNCROWDED = OURS + "uncrowded"

# What we write on launchers, PodGroups and DeviceClasses.
FULL_NODE_NAME = OURS + "node-name"
GANG_SETTINGS = OURS + "gang-settings"
INVENTORY = OURS + "inventory"
SCALE_DOWN_MARK = OURS + "scale-down"
FORMAT = OURS + "format"
WRITER = OURS + "writer"
WARM = OURS + "warm"
ASLEEP_PREFIX, NEXT_PREFIX, FAILED_PREFIX = (f"{x}.{OURS}" for x in ("asleep", "next", "failed"))
PRELOADER = OURS + "preloader"
PRELOAD_JOB = OURS + "preload-job"
LOADING = OURS + "loading"

POD_GROUP = "pod-group-name"

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
_DNS_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


class Ref(NamedTuple):
    namespace: str
    name: str


class Key(NamedTuple):
    """The unit of work: the launchers of one LauncherConfig on one node."""

    namespace: str
    node: str
    config: str

    @property
    def config_ref(self) -> Ref:
        return Ref(self.namespace, self.config)

    def __str__(self) -> str:
        return f"{title(self.config_ref)} on {self.node}"


def is_label_value(text: str) -> bool:
    return _LABEL_VALUE.fullmatch(text) is not None


def is_object_name(text: str) -> bool:
    return len(text) <= 253 and _DNS_SUBDOMAIN.fullmatch(text) is not None


def is_qualified_name(text: str) -> bool:
    """Whether this can be a label key or a resource name."""
    prefix, slash, name = text.rpartition("/")
    return bool(name) and is_label_value(name) and (not slash or is_object_name(prefix))


def shortened(stem: str, identity: str) -> str:
    """A valid label value and object name that starts like `stem` and is unique to `identity`."""
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return f"{stem[:46].rstrip('-.')}-{digest}"


def node_label(node: str) -> str:
    """The value of the node-name label. Node names run to 253 characters, label values to 63."""
    return node if is_label_value(node) else shortened(node, node)


def asleep_label(model: str, prefix: str = ASLEEP_PREFIX) -> str:
    """The label of a launcher in which this InferenceServerConfig's model sleeps."""
    return prefix + node_label(model)


def is_steering_label(label: str) -> bool:
    return label == WARM or label.startswith((ASLEEP_PREFIX, NEXT_PREFIX, FAILED_PREFIX))


def title(ref: tuple[str, str], namespaces: Sequence[str] = ()) -> str:
    """Returns `namespace/name`, or the name alone if `namespaces` holds only its namespace."""
    return ref[1] if tuple(namespaces) == ref[:1] else "/".join(ref)
