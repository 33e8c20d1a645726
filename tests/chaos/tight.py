"""A third namespace, with totals, on nodes that have a memory budget and are short of room.

The main namespace keeps one launcher on each of these nodes, within its even share. So whatever
happens here, the judge of deletions finds any loss of one.
"""

from collections import Counter
from contextlib import suppress
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects
from tests.chaos.operations import CONFIG, GPU, pool_policy, template
from tests.support.evictions import evict
from tests.support.launchers import requesting

NODES = ("tight0", "tight1", "tight2")
BUDGET_GIB, TENANT_GIB = 17.6, 4
SIZES = {"small": 2, "large": 8, "huge": 20}
TOTALS = {"small": 4, "large": 2}
"""At the end of the run. They fit the budget wherever they are placed."""
_DISRUPTION_BUDGET = "launcher-populator-bound-launchers"


def sized(name, gibibytes, tag="1"):
    config = template(name, tag, {"keep-alive": "5s"})
    config["spec"]["podTemplate"]["spec"]["containers"][0] |= requesting(memory=f"{gibibytes}Gi")
    return config


def total(name, launchers):
    policy = pool_policy(name, {name: 2}, ["tight"])
    policy["metadata"]["annotations"] = {objects.OURS + "total": str(launchers)}
    return policy


class TightNodes:
    def __init__(self, cluster, random, tally):
        self._cluster, self._admin, self._history = cluster, cluster.tight, cluster.tight_history
        self._random, self._tally, self._numbers = random, tally, count()
        self.violations = []

    async def set_up(self):
        for name in NODES:
            node = objects.node(name, {"memory": "32Gi", GPU: 8}, {"pool": "tight"})
            node["metadata"]["annotations"] = {objects.OURS + "idle-memory-budget": "55%"}
            await self._admin.create(node)
        await self._cluster.admin.apply(sized("tenant", TENANT_GIB))
        await self._cluster.admin.apply(pool_policy("tenant", {"tenant": 1}, ["tight"]))
        for port, name in enumerate(SIZES, start=8005):
            await self._admin.apply(objects.server_config(name, name, port))
        await self.put_in_order()

    async def put_in_order(self):
        for pod in self._history.pods(lambda pod: not pod.config):
            await self._admin.delete("Pod", pod.name)
        for name, size in SIZES.items():
            await self._admin.apply(sized(name, size))
        for name, launchers in TOTALS.items():
            await self._admin.apply(total(name, launchers))

    async def run(self):
        menu = (
            *[self.edit_total, self.come_or_go] * 3,
            self.resize,
            self.replace_config,
            self.evict_a_bound_launcher,
        )
        while True:
            operation = self._random.choice(menu)
            with suppress(ApiError):
                await operation()
                self._tally[f"on tight nodes: {operation.__name__}"] += 1
            await anyio.sleep(self._random.uniform(0, 3))

    async def edit_total(self):
        await self._admin.apply(total(self._random.choice([*TOTALS]), self._random.randint(1, 6)))

    async def resize(self):
        name, pick = self._random.choice([*TOTALS]), self._random.choice
        await self._admin.apply(sized(name, pick([SIZES[name], 12, 16, 40]), pick("12")))

    async def come_or_go(self):
        """A requester, or a Pod that is none of FMA's."""
        node, name = self._random.choice(NODES), f"t{next(self._numbers)}"
        present = self._history.pods(lambda pod: pod.node == node and not pod.config)
        if len(present) > self._random.randrange(3):
            await self._admin.delete("Pod", self._random.choice(present).name)
        elif self._random.random() < 0.7:
            await self._admin.create(objects.requester(name, node, self._random.choice([*SIZES])))
        else:
            container = {"name": "c", "image": "example.test/other"} | requesting(memory="8Gi")
            spec = {"nodeName": node, "containers": [container]}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
            await self._admin.create(pod)

    async def replace_config(self):
        """As a GitOps prune does."""
        await self._admin.delete(CONFIG, name := self._random.choice([*SIZES]))
        await anyio.sleep(1)
        await self._admin.apply(sized(name, SIZES[name]))

    async def evict_a_bound_launcher(self):
        """As a dry run, since a launcher has no protection until a leader has made the budget."""

        async def protection(launcher):
            budget = await self._admin.get("PodDisruptionBudget", _DISRUPTION_BUDGET)
            pod = await self._admin.get("Pod", launcher)
            requester = await self._admin.get("Pod", objects.label(pod, "dual") or "none")
            versions = (each["metadata"]["resourceVersion"] for each in (budget, pod))
            return objects.is_live(pod) and objects.is_live(requester) and [*versions]

        for pod in self._history.pods(lambda pod: pod.bound and pod.ready)[:1]:
            before = await protection(pod.name)
            try:
                await evict(self._admin, pod.name, dryRun=["All"])
            except ApiError:
                return
            if before and before == await protection(pod.name):
                self.violations.append(f"the disruption budget let a drain evict {pod.name}")


def unsettled(state):
    """For the state after `put_in_order`."""
    launchers = [pod for pod in state["Pod"].values() if pod.config and pod.live]
    ready = Counter(pod.config for pod in launchers if pod.ready)
    problems = [] if ready == TOTALS else [f"the totals are {TOTALS}, and {dict(ready)} are Ready"]
    for node in NODES:
        idle = TENANT_GIB + sum(SIZES[pod.config] for pod in launchers if pod.node == node)
        if idle > BUDGET_GIB:
            problems.append(f"{idle}Gi is idle on {node}, over its budget")
    return problems
