"""What users and nodes do to the cluster during a chaos run."""

from contextlib import suppress
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects

NODES = [f"n{number}" for number in range(6)]
CONFIGS = ["red", "blue"]
POLICIES = ["p0", "p1", "p2"]
POOLS = ["a", "b"]
GPU = "nvidia.com/gpu"
MOST_REQUESTERS = 10


def _policy(name, counts, pools, operator="In", ranges=None):
    expression = {"key": "pool", "operator": operator, "values": pools}
    return objects.policy(name, counts, expressions=[expression], ranges=ranges)


class Operations:
    def __init__(self, admin, history, proxies, random, tally):
        self._admin, self._history, self._proxies = admin, history, proxies
        self._random, self._tally = random, tally
        self._numbers = count()

    async def set_up(self):
        """The steady key always wants 3, so that a single extra create there is seen at once."""
        for name in (*CONFIGS, "steady", "race"):
            await self._admin.apply(objects.config(name))
            await self._admin.apply(objects.server_config(name, name))
        for name in ("steady", "race"):
            await self._admin.create(objects.node(name, {GPU: 8}, {"pool": name}))
        await self._admin.apply(_policy("steady", {"steady": 3}, ["steady"]))
        await self.put_in_order()

    async def put_in_order(self):
        for name in NODES:
            with suppress(ApiError):
                await self._add_node(name)
            await self._admin.patch("Node", name, {"spec": {"unschedulable": None}})
        for name in CONFIGS:
            await self._admin.apply(objects.config(name))
        for name in POLICIES:
            await self._admin.apply(_policy(name, self._counts(), POOLS))

    async def run(self):
        menu = (
            *[self.edit_policy, self.add_requester, self.remove_requester, self.kill_launcher] * 4,
            *[self.relabel_node, self.change_gpus, self.evict_launcher] * 2,
            self.edit_config,
            self.cordon_or_uncordon,
            self.add_or_remove_node,
        )
        while True:
            operation = self._random.choice(menu)
            with suppress(ApiError):
                if await operation() is not False:
                    self._tally[operation.__name__] += 1
            await anyio.sleep(self._random.uniform(0, 0.4))

    async def race_binds_against_deletes(self):
        """Shrinks a policy while no replica can see that its launchers have just been bound."""
        while True:
            await self._admin.apply(_policy("race", {"race": 2}, ["race"]))
            await self._until(
                lambda pods: sum(p.ready and p.live and not p.bound for p in pods) == 2
            )
            for proxy in self._proxies:
                proxy.hold("pods")
            name = f"racer-{next(self._numbers)}"
            await self._admin.create(objects.requester(name, "race", "race"))
            await self._until(lambda pods: any(pod.bound for pod in pods))
            await self._admin.apply(_policy("race", {"race": 0}, ["race"]))
            await anyio.sleep(1)
            for proxy in self._proxies:
                proxy.release("pods")
            await self._admin.delete("Pod", name)
            self._tally["race_a_bind"] += 1
            await anyio.sleep(self._random.uniform(2, 8))

    async def edit_policy(self):
        name, pick = self._random.choice(POLICIES), self._random.choice
        fault = pick([None] * 12 + ["operator", "count", "delete"])
        if fault == "delete":
            await self._admin.delete("LauncherPopulationPolicy", name)
            return
        counts = {pick(CONFIGS): 3758096384} if fault == "count" else self._counts()
        operator = "in" if fault == "operator" else "In"
        ranges = pick([None, {GPU: {"min": 4}}])
        await self._admin.apply(
            _policy(name, counts, pick([["a"], ["b"], POOLS]), operator, ranges)
        )

    async def edit_config(self):
        tag = self._random.choice(["1", "1", "1", "2", "2", "missing", "crashes"])
        broken = {"volumeMounts": [{"name": "none", "mountPath": "/x"}]}
        container = self._random.choice([None] * 6 + [broken])
        name = self._random.choice(CONFIGS)
        await self._admin.apply(objects.config(name, f"example.test/launcher:{tag}", container))

    async def relabel_node(self):
        labels = {"pool": self._random.choice(POOLS)}
        await self._admin.patch(
            "Node", self._random.choice(NODES), {"metadata": {"labels": labels}}
        )

    async def change_gpus(self):
        status = {"allocatable": {GPU: self._random.choice(["0", "8", "8"])}}
        await self._admin.patch("Node", self._random.choice(NODES), {"status": status}, "status")

    async def cordon_or_uncordon(self):
        spec = {"unschedulable": self._random.random() < 0.25}
        await self._admin.patch("Node", self._random.choice(NODES), {"spec": spec})

    async def add_or_remove_node(self):
        missing = [name for name in NODES if name not in self._history.now["Node"]]
        if missing:
            await self._add_node(missing[0])
        else:
            await self._admin.delete("Node", self._random.choice(NODES))

    async def add_requester(self):
        if len(self._pods(lambda pod: pod.model)) >= MOST_REQUESTERS:
            return False
        node, model = self._random.choice(NODES), self._random.choice(CONFIGS)
        return await self._admin.create(objects.requester(f"r{next(self._numbers)}", node, model))

    async def remove_requester(self):
        pod = self._any_pod(lambda pod: pod.model in CONFIGS)
        return bool(pod) and await self._admin.delete("Pod", pod.name)

    async def kill_launcher(self):
        """Only idle ones, so that the history holds no deletion of a bound launcher but ours."""
        configs = self._random.choice([CONFIGS, ["steady"]])
        pod = self._any_pod(lambda pod: pod.config in configs and not pod.bound)
        return bool(pod) and await self._admin.delete(
            "Pod", pod.name, preconditions={"resourceVersion": pod.version}
        )

    async def evict_launcher(self):
        pod = self._any_pod(lambda pod: pod.config and pod.ready)
        status = {"phase": "Failed", "reason": "Evicted", "conditions": []}
        return bool(pod) and await self._admin.patch("Pod", pod.name, {"status": status}, "status")

    def _counts(self):
        named = self._random.sample(CONFIGS, self._random.choice([1, 2]))
        return {config: self._random.randrange(4) for config in named}

    async def _add_node(self, name):
        await self._admin.create(objects.node(name, {GPU: 8}, {"pool": self._random.choice(POOLS)}))

    def _pods(self, test):
        return [pod for pod in self._history.now["Pod"].values() if pod.live and test(pod)]

    def _any_pod(self, test):
        return self._random.choice(self._pods(test) or [None])

    async def _until(self, test):
        with anyio.move_on_after(10):
            while not test(self._pods(lambda pod: pod.config == "race")):
                await anyio.sleep(0.05)
