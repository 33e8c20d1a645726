"""What users and nodes do to the cluster during a chaos run."""

from contextlib import suppress
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects
from tests.chaos.faults import until
from tests.chaos.history import UPGRADE_STATE, UPGRADING
from tests.support.evictions import evict

NODES = [f"n{number}" for number in range(6)]
CONFIGS = ["red", "blue"]
POLICIES = ["p0", "p1", "p2"]
POOLS = ["a", "b"]
GPU = "nvidia.com/gpu"
MOST_REQUESTERS = 10
POLICY, CONFIG = "LauncherPopulationPolicy", "LauncherConfig"
TYPOS = ("label value", "config name", "count-per")
_FLAWS = {
    "invalid": {"volumeMounts": [{"name": "none", "mountPath": "/x"}]},
    "mistyped-resource": {"resources": {"limits": {"nvidia.com/gpus": 1}}},
    "malformed": {"name": "misnamed"},
    "oversized": {"resources": {"requests": {"memory": "5Ti"}}},
}


def pool_policy(name, counts, pools, operator="In", ranges=None, typo=None):
    """A typo leaves it valid."""
    pools = [pool + "x" for pool in pools] if typo == "label value" else pools
    counts = {c + "x": n for c, n in counts.items()} if typo == "config name" else counts
    notes = {"count-per": "nvidia.com/gpus"} if typo == "count-per" else None
    expression = {"key": "pool", "operator": operator, "values": pools}
    return objects.policy(name, counts, expressions=[expression], ranges=ranges, annotations=notes)


def template(name, tag="1", annotations=None):
    """The tag tells templates apart, and names the flaw of one that has any."""
    image = f"example.test/launcher:{tag}"
    notes = {"rollback-window": "4s", **(annotations or {})}
    return objects.config(name, image, _FLAWS.get(tag), annotations=notes)


class Actions:
    """The steps that users take, at random or in a set order."""

    def __init__(self, cluster, random, tally):
        self._cluster, self._admin, self._history = cluster, cluster.admin, cluster.history
        self._random, self._tally = random, tally

    async def _add_node(self, name, pool):
        await self._admin.create(objects.node(name, {GPU: 8}, {"pool": pool}))

    async def _set_gpus(self, node, amount):
        await self._admin.patch("Node", node, {"status": {"allocatable": {GPU: amount}}}, "status")

    async def _cordon(self, node, on):
        await self._admin.patch("Node", node, {"spec": {"unschedulable": on}})

    async def _annotate(self, kind, name, option, on):
        notes = {objects.OURS + option: "true" if on else None}
        await self._admin.patch(kind, name, {"metadata": {"annotations": notes}})

    async def _set_upgrade_state(self, node, state):
        await self._admin.patch("Node", node, {"metadata": {"labels": {UPGRADE_STATE: state}}})

    async def _reopen(self, node):
        await self._cordon(node, False)
        await self._annotate("Node", node, "drain", False)
        await self._set_upgrade_state(node, "upgrade-done")

    async def _stage(self, config, tag):
        await self._admin.apply(template(f"{config}-next", tag, {"next-for": config}))

    async def _unstage(self, config):
        await self._admin.delete(CONFIG, f"{config}-next")

    def _tag_of(self, config):
        return self._history.now[CONFIG].get(config, {"image": ""})["image"].rpartition(":")[2]

    def _as_seen_idle(self, pod):
        """So that the history holds no deletion of a bound launcher but the controller's."""
        self._cluster.removed_by_users.add((pod.name, pod.version))
        return {"preconditions": {"resourceVersion": pod.version}}


class Operations(Actions):
    def __init__(self, cluster, random, tally):
        super().__init__(cluster, random, tally)
        self._numbers = count()

    async def set_up(self):
        """The steady key always wants 3, so that a single extra create there is seen at once."""
        for port, name in enumerate((*CONFIGS, "steady", "race"), start=8005):
            await self._admin.apply(template(name))
            await self._admin.apply(objects.server_config(name, name, port))
        for name in ("steady", "race", "healthy"):
            await self._add_node(name, name)
        await self._admin.apply(pool_policy("steady", {"steady": 3}, ["steady"]))
        await self._cluster.healthy.apply(objects.config("healthy"))
        await self._cluster.healthy.apply(pool_policy("healthy", {"healthy": 1}, ["healthy"]))
        await self.put_in_order()

    async def put_in_order(self):
        for name in NODES:
            with suppress(ApiError):
                await self._add_node(name, self._random.choice(POOLS))
            await self._reopen(name)
        for name in CONFIGS:
            await self._admin.apply(template(name))
            await self._unstage(name)
            await self._annotate(CONFIG, name, "steer", name == CONFIGS[0])
        for name in POLICIES:
            await self._admin.apply(pool_policy(name, self._counts(), POOLS))

    async def run(self):
        menu = (
            *[self.edit_policy, self.add_requester, self.remove_requester, self.kill_launcher] * 4,
            *[self.relabel_node, self.change_gpus, self.evict_launcher] * 2,
            self.edit_config,
            self.cordon_or_uncordon,
            self.add_or_remove_node,
            self.steer_or_stop,
            self.stage_promote_or_abort,
            self.drain_upgrade_or_reopen,
        )
        while True:
            operation = self._random.choice(menu)
            with suppress(ApiError):
                if await operation() is not False:
                    self._tally[operation.__name__] += 1
            await anyio.sleep(self._random.uniform(0, 0.4))

    async def race_binds_against_deletes(self):
        while True:
            with suppress(ApiError):
                await self._race_a_bind()
                self._tally["race_a_bind"] += 1
            await anyio.sleep(self._random.uniform(2, 8))

    async def keep_the_healthy_namespace_busy(self):
        cluster = self._cluster
        while True:
            await anyio.sleep(1)
            for pod in cluster.healthy_history.pods(lambda pod: pod.ready):
                with suppress(ApiError):
                    await cluster.healthy.delete("Pod", pod.name, **self._as_seen_idle(pod))
                    self._tally["kill_a_healthy_namespaces_launcher"] += 1

    async def _race_a_bind(self):
        """Shrinks a policy while no replica can see that its launchers have just been bound."""

        def racing(test):
            return self._history.pods(lambda pod: pod.config == "race" and test(pod))

        await self._admin.apply(pool_policy("race", {"race": 2}, ["race"]))
        await until(lambda: len(racing(lambda pod: pod.ready and not pod.bound)) == 2, 10)
        async with self._cluster.truce.disturbance():
            for proxy in self._cluster.proxies:
                proxy.hold("pods")
            try:
                name = f"racer-{next(self._numbers)}"
                await self._admin.create(objects.requester(name, "race", "race"))
                await until(lambda: racing(lambda pod: pod.bound), 10)
                await self._admin.apply(pool_policy("race", {"race": 0}, ["race"]))
                await anyio.sleep(1)
            finally:
                for proxy in self._cluster.proxies:
                    proxy.release("pods")
        # A restore of etcd can bring earlier ones back.
        for racer in self._history.pods(lambda pod: pod.model == "race"):
            await self._admin.delete("Pod", racer.name)

    async def edit_policy(self):
        name, pick = self._random.choice(POLICIES), self._random.choice
        fault = pick([None] * 12 + ["operator", "count", "delete", *TYPOS])
        if fault == "delete":
            await self._admin.delete(POLICY, name)
            return
        counts = {pick(CONFIGS): 3758096384} if fault == "count" else self._counts()
        operator = "in" if fault == "operator" else "In"
        ranges = pick([None, {GPU: {"min": 4}}])
        await self._admin.apply(
            pool_policy(name, counts, pick([["a"], ["b"], POOLS]), operator, ranges, fault)
        )

    async def edit_config(self):
        tag = self._random.choice([*"11112222", "missing", "crashes", *_FLAWS])
        await self._admin.apply(template(self._random.choice(CONFIGS), tag))

    async def steer_or_stop(self):
        on = self._random.random() < 0.7
        await self._annotate(CONFIG, self._random.choice(CONFIGS), "steer", on)

    async def stage_promote_or_abort(self):
        config = self._random.choice(CONFIGS)
        if not (staged := self._tag_of(f"{config}-next")):
            await self._stage(config, self._random.choice([*"123", "missing", "crashes"]))
        elif staged != self._tag_of(config) and self._random.random() < 0.6:
            await self._admin.apply(template(config, staged))
        else:
            await self._unstage(config)

    async def drain_upgrade_or_reopen(self):
        nodes, how = self._history.now["Node"], self._random.randrange(3)
        node = self._random.choice(NODES)
        if drained := [name for name in NODES if name in nodes and nodes[name]["drained"]]:
            await self._reopen(drained[0])
        elif how == 0:
            await self._annotate("Node", node, "drain", True)
        elif how == 1:
            await self._set_upgrade_state(node, self._random.choice(UPGRADING))
        else:
            await self._cordon(node, True)
            for pod in self._history.pods(lambda p: p.node == node and p.config and not p.bound):
                await self._evict(pod)

    async def relabel_node(self):
        labels = {"pool": self._random.choice(POOLS)}
        await self._admin.patch(
            "Node", self._random.choice(NODES), {"metadata": {"labels": labels}}
        )

    async def change_gpus(self):
        await self._set_gpus(self._random.choice(NODES), self._random.choice(["0", "8", "8"]))

    async def cordon_or_uncordon(self):
        await self._cordon(self._random.choice(NODES), self._random.random() < 0.25)

    async def add_or_remove_node(self):
        missing = [name for name in NODES if name not in self._history.now["Node"]]
        if missing:
            await self._add_node(missing[0], self._random.choice(POOLS))
        else:
            await self._admin.delete("Node", self._random.choice(NODES))

    async def add_requester(self):
        if len(self._history.pods(lambda pod: pod.model)) >= MOST_REQUESTERS:
            return False
        node, model = self._random.choice(NODES), self._random.choice(CONFIGS)
        return await self._admin.create(objects.requester(f"r{next(self._numbers)}", node, model))

    async def remove_requester(self):
        pod = self._any_pod(lambda pod: pod.model in CONFIGS)
        return bool(pod) and await self._admin.delete("Pod", pod.name)

    async def kill_launcher(self):
        configs = self._random.choice([CONFIGS, ["steady"]])
        pod = self._any_pod(lambda pod: pod.config in configs and not pod.bound)
        return bool(pod) and await self._admin.delete("Pod", pod.name, **self._as_seen_idle(pod))

    async def evict_launcher(self):
        pod = self._any_pod(lambda pod: pod.config in (*CONFIGS, "steady", "race") and pod.ready)
        status = {"phase": "Failed", "reason": "Evicted", "conditions": []}
        return bool(pod) and await self._admin.patch("Pod", pod.name, {"status": status}, "status")

    def _counts(self):
        named = self._random.sample(CONFIGS, self._random.choice([1, 2]))
        return {config: self._random.randrange(4) for config in named}

    async def _evict(self, pod):
        await evict(self._admin, pod.name, **self._as_seen_idle(pod))

    def _any_pod(self, test):
        return self._random.choice(self._history.pods(test) or [None])
