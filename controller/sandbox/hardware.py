"""The GPUs and memory of the simulated nodes, and what the instances on them use.

The kubelet and the launchers of every namespace share one. It is also the record for tests.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from controller.sandbox import vllm
from controller.sandbox.admin import Json
from controller.sandbox.instances import Instance
from controller.sandbox.objects import SERVER

H100_MEBIBYTES = 81559
_EMPTY_LAUNCHER = 0.6
_UNITS = {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class Failure(NamedTuple):
    kind: Literal["load", "wake", "OOMKilled", "Evicted"]
    node: str
    launcher: str
    message: str


class Hardware:
    def __init__(self) -> None:
        self.sizes: dict[str, vllm.Size] = {}
        """By the model's name. Any other model takes no host memory."""
        self.gpu_mebibytes: dict[str, int] = {}
        """By node. On any other node, a GPU is an H100 whose memory is never used."""
        self.broken_nvidia_smi: set[str] = set()
        """The nodes on which nvidia-smi fails."""
        self.hidden_gpus: set[str] = set()
        """The nodes whose launchers see no GPU, as without NVIDIA's runtime class."""
        self.failures: list[Failure] = []
        self.launchers: dict[str, tuple[Json, list[Instance]]] = {}
        """The Pod and the instances of each launcher that runs, by UID."""
        self.watchers: list[Callable[[], None]] = []

    def update(self, uid: str, running: tuple[Json, list[Instance]] | None) -> None:
        if running:
            self.launchers[uid] = running
        else:
            self.launchers.pop(uid, None)
        for watcher in self.watchers:
            watcher()

    def size(self, instance: Instance) -> vllm.Size:
        return self.sizes.get(instance.model, vllm.Size())

    def awake(self) -> Counter[str]:
        """Counts the instances that are loading or awake, by GPU."""
        awake = (x for x in self._instances() if x.state in ("loading", "awake"))
        return Counter(gpu for each in awake for gpu in each.gpus)

    def sleepers(self) -> Counter[str]:
        """Counts the sleepers by GPU."""
        return Counter(gpu for x in self._instances() if x.state == "asleep" for gpu in x.gpus)

    def gpu_used(self, node: str, gpu: str, but: Instance | None = None) -> float:
        """Returns the GiB in use on a GPU."""
        if not (total := self.gpu_mebibytes.get(node, 0) / 1024):
            return 0.0
        users = (each for each in self._instances() if gpu in each.gpus and each is not but)
        return min(sum(vllm.gpu_memory(each, self.size(each), total) for each in users), total)

    def refusal(self, node: str, instance: Instance) -> str:
        """Returns the error with which an instance fails to load or wake, if its GPU is crowded."""
        if not (total := self.gpu_mebibytes.get(node, 0) / 1024):
            return ""
        used = max((self.gpu_used(node, gpu, but=instance) for gpu in instance.gpus), default=0)
        return vllm.refusal(instance, total, total - used)

    def launcher_memory(self, uid: str) -> float:
        """Returns the GiB of host memory that a launcher uses."""
        _, held = self.launchers[uid]
        return _EMPTY_LAUNCHER + sum(vllm.host_memory(each, self.size(each)) for each in held)

    def launchers_on(self, node: str) -> list[str]:
        return [uid for uid, (pod, _) in self.launchers.items() if node_of(pod) == node]

    def node_memory(self, node: str) -> float:
        """Returns the GiB of host memory that a node's launchers use."""
        return sum(map(self.launcher_memory, self.launchers_on(node)))

    def first_to_evict(self, node: str) -> Json:
        """Returns the launcher that is furthest over its request, as a kubelet ranks them."""

        def excess(uid: str) -> float:
            return self.launcher_memory(uid) - memory_of(self.launchers[uid][0], "requests")

        return self.launchers[max(self.launchers_on(node), key=excess)][0]

    def _instances(self) -> Iterator[Instance]:
        return (each for _, held in self.launchers.values() for each in held)


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def memory_of(launcher: Json, field: Literal["requests", "limits"]) -> float:
    """Returns the inference server's request or limit in GiB, or 0 if it has none."""
    (server,) = (x for x in launcher["spec"]["containers"] if x["name"] == SERVER)
    return gibibytes(server.get("resources", {}).get(field, {}).get("memory", "0"))


def gibibytes(quantity: str) -> float:
    ((number, unit),) = re.findall(r"^([\d.e]+)(\D*)$", quantity)
    return float(number) * _UNITS[unit] / 2**30
