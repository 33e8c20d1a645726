"""The labels, annotations and names that we share with FMA, KAI and Kubernetes."""

import hashlib
import re
from typing import NamedTuple

API_VERSION = "fma.llm-d.ai/v1alpha1"
PROGRAM = "launcher-populator"

COMPONENT = "app.kubernetes.io/component"
MANAGED_BY = "app.kubernetes.io/managed-by"
HOSTNAME = "kubernetes.io/hostname"
LAUNCHER = "launcher"
INFERENCE_CONTAINER = "inference-server"

_FMA = "dual-pods.llm-d.ai/"
CONFIG_NAME = _FMA + "launcher-config-name"
NODE_NAME = _FMA + "node-name"
SLEEPING = _FMA + "sleeping"
STUCK = _FMA + "launcher-stuck"
REQUESTER = _FMA + "requester"
SERVER_CONFIG = _FMA + "inference-server-config"
SIGNATURE = _FMA + "vllm-instance-signature"
TEMPLATE_HASH = _FMA + "launcher-populator-template-hash"
CONFIG_HASH = _FMA + "launcher-config-hash"

OURS = "populator.fma.llm-d.ai/"
FULL_NODE_NAME = OURS + "node-name"
DRAIN = OURS + "drain"
GANG = OURS + "gang"
GANG_SETTINGS = OURS + "gang-settings"
COUNT_PER = OURS + "count-per"
SPARE = OURS + "spare"

POD_GROUP = "pod-group-name"

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)
_DNS_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


class Key(NamedTuple):
    """The unit of work: the launchers of one LauncherConfig on one node."""

    namespace: str
    node: str
    config: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.config} on {self.node}"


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
