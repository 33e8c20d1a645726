"""A pool that is fed seeded random changes, with an API server that sometimes says no."""

import random
from functools import cache
from itertools import product

from msgspec import structs

from controller.engine.changes import Availability
from controller.engine.writes import Failure, FailureKind
from controller.model.annotations import Amount
from controller.model.names import OURS, Key
from controller.model.nodes import Taint
from controller.model.pod_groups import PodGroup, group_name
from controller.model.pods import Models
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.state.cluster import OptionalApi
from controller.state.options import Options
from controller.state.refusals import QuotaLack
from controller.state.revisions import revise
from tests.unit import builders
from tests.unit.pool import Pool, identity

NAMESPACES, NODES, CONFIGS = ("ns", "other"), ("n1", "n2", "n3"), ("c", "d")
KEYS = [Key(*parts) for parts in product(NAMESPACES, NODES, CONFIGS)]
TIMERS = {"demand_grace": 30, "suspect_grace": 60, "stuck_starting_threshold": 100}
OPTIONS = Options(**TIMERS)
NO_GANGS = Availability(OptionalApi.POD_GROUPS, "", "gangs need KAI's PodGroups")
GPU = "nvidia.com/gpu"
KINDS = ("node", "policy", "config", "server_config", "pod", "group")
SIZED = {"resources": {"limits": {"memory": "100Gi"}}}
REFUSALS = (
    Failure(FailureKind.DENIED, 'admission webhook "w" denied the request', by_admission=True),
    Failure(FailureKind.DENIED, "exceeded quota: q", quota=QuotaLack(("pods",), 9)),
    Failure(FailureKind.INVALID, "spec: Invalid value"),
)


@cache
def revision_of(namespace, config, image):
    return revise(builders.config(config, image, SIZED, namespace=namespace), None, OPTIONS)


class RandomCluster(Pool):
    def __init__(self, seed):
        super().__init__(**TIMERS)
        self.random, self.has_gangs = random.Random(seed), seed % 3 > 0
        self.admit = lambda _: self.pick(*REFUSALS) if self.random.random() < 0.15 else None
        self.boot = lambda new: structs.replace(new, scheduled_at=None, ready_since=None)
        self.start()

    def start(self, history=None, *, writing=True):
        if not self.has_gangs:
            self.engine.apply(NO_GANGS, self.now)
        return super().start(history, writing=writing)

    def step(self):
        """Makes one change or a few writes, and lets the engine plan."""
        self.now += self.pick(0, 0, 1, 20)
        kind = self.pick(*KINDS, "pod", "node", "policy", *["write", "write", "kubelet"] * 3)
        if kind in KINDS:
            record = getattr(self, kind)(self.pick("ns", "ns", "ns", "other"))
            if identity(record) in self.records and (kind == "pod" or self.random.random() < 0.15):
                self.remove(record)
            else:
                self.put(record)
        else:
            getattr(self, kind)()
        self.settle(writing=False)

    def of_kind(self, kind):
        return {name[1:]: record for name, record in self.records.items() if name[0] == kind}

    def pick(self, *choices):
        return self.random.choice(choices)

    def write(self):
        for write in self.engine.step(self.now, self.pick(1, 3, 9)).writes:
            self.send(write)

    def kubelet(self):
        if not self.launchers:
            return
        pod = self.pick(*sorted(self.launchers.values(), key=lambda x: (x.ready, x.name))[:6])
        changes = self.pick(
            *[{"scheduled_at": self.now, "ready_since": self.now, "unschedulable": ""}] * 6,
            {"ready_since": None, "unready_since": self.now},
            {"ready_since": None, "finished": "Failed"},
            {"ready_since": None, "scheduled_at": None, "unschedulable": "1 Insufficient memory."},
        )
        self.change(pod.name, **changes)

    def node(self, _):
        name = self.pick(*NODES)
        labels = {key: self.pick("a", "b", "", None) for key in ("zone", "tier")}
        resources = self.pick({}, {GPU: 0}, {GPU: 2}, {GPU: 8}, {"amd.com/gpu": 2})
        node = builders.node(name, resources, labels, unschedulable=self.pick(*[False] * 5, True))
        budget = {"memory_budget": Amount(50, percent=True)}
        tainted = {"taints": (Taint("k", effect="NoSchedule"),)}
        return structs.replace(node, **self.pick({}, {}, {}, budget, tainted, {"draining": True}))

    def policy(self, namespace):
        name, expressions = self.pick("p", "q", "r"), []
        for _ in range(self.pick(0, 0, 1, 1, 2)):
            operator = self.pick(*("In", "NotIn", "Exists", "DoesNotExist") * 3, "typo")
            values = self.random.sample(["a", "b", "", "n1"], self.pick(1, 2))
            key = self.pick("zone", "tier", "kubernetes.io/hostname")
            expressions.append(
                {"key": key, "operator": operator, "values": values * ("In" in operator)}
            )
        ranges = self.pick({}, {}, {GPU: {"min": 1}}, {"accelerator.fma.llm-d.ai/gpu": {"max": 2}})
        named = self.pick(*[CONFIGS, ("c",), ("d",)] * 4, ("c", "gone"), ("Unreadable",))
        counts = {config: self.pick(0, 1, 3) for config in named}
        total = {"total": self.pick("2", "5"), "spread-by": "zone"}
        annotations = self.pick({}, {}, {"count-per": GPU}, {"spare": "1"}, total)
        return builders.policy(
            name,
            counts,
            expressions=expressions,
            ranges=ranges,
            annotations=annotations,
            namespace=namespace,
        )

    def config(self, namespace):
        name = self.pick(*CONFIGS, *CONFIGS, "next")
        container = self.pick(*[SIZED] * 8, {"name": "misnamed"})
        options = self.pick(
            {}, {}, {"max-surge": "1"}, {"rollback-window": "30s"}, {"gang": "true"}
        )
        options = {"next-for": self.pick("c", "c", "d")} if name == "next" else options
        return builders.config(
            name,
            self.pick("one", "one", "two"),
            container,
            namespace=namespace,
            annotations={OURS + option: value for option, value in options.items()},
            **({"schedulerName": "kai-scheduler"} if "gang" in options else {}),
        )

    def server_config(self, namespace):
        name = self.pick("m1", "m2")
        return ServerConfig(namespace, name, self.pick(*CONFIGS))

    def group(self, namespace):
        key = Key(namespace, self.pick(*NODES), self.pick(*CONFIGS))
        name = group_name(key, self.pick("old", "new"))
        return PodGroup(key, name, "uid", 1, self.pick(1, 2))

    def pod(self, namespace):
        name, node = f"{namespace}{self.random.randrange(12)}", self.pick(*NODES)
        if self.pick(True, False, False):
            return Requester(namespace, node, name, name, self.pick("m1", "m2"))
        config, version = self.pick(*CONFIGS), next(self._versions)
        revision = revision_of(namespace, config, self.pick("one", "two"))
        return builders.launcher(
            revision.hash,
            name,
            uid=f"uid{version}",
            version=version,
            namespace=namespace,
            node=node,
            config=config,
            requester=self.pick("", "", f"{namespace}{self.random.randrange(12)} name"),
            ready_since=self.pick(self.now, self.now, None),
            terminating=self.pick(*[False] * 5, True),
            models=self.pick(*Models),
            requests=revision.dry_run.requests,
        )
