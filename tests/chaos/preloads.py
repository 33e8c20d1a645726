"""A namespace whose models are preloaded, while requesters preempt and preloaders are killed."""

import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects, vllm
from controller.sandbox.instances import signature
from tests.chaos import sleepers
from tests.chaos.faults import until
from tests.chaos.sleepers import GPU_MEBIBYTES, GPUS, INSTANCE_GIB, MAX_INSTANCES, NODE_GIB, Held
from tests.support.preloading import PRIORITY_CLASS, left_awake

_POOL = {"preloaded": "true"}
_DECLARED = ["solo-0", "shared-0"]
_MODELS = [*_DECLARED, "solo-1", "solo-2", "solo-3", "shared-1"]
"""Each is named after its config. Only the declared ones are edited, so other sleepers pile up."""


def limit(hardware):
    """Turns on the limits of this namespace's GPUs and memory."""
    hardware.gpu_mebibytes |= dict.fromkeys(NODE_GIB, GPU_MEBIBYTES)
    hardware.sizes |= dict.fromkeys(_MODELS, vllm.QWEN_7B)


def _config(name, max_instances):
    limits = {"memory": f"{(INSTANCE_GIB + 1) * max_instances}Gi"}
    container = {"resources": {"requests": {"memory": "1Gi"}, "limits": limits}}
    notes = {"preload": "auto"} if name == "solo" else {}
    return objects.config(name, container=container, annotations=notes, max_instances=max_instances)


class Record:
    """What the namespace's launchers have really held, and when something was wrong there."""

    def __init__(self, history):
        self.contents = {}
        """The instances for each signature."""
        self.cut_short = set()
        """The names of the preloaders that were killed or force-deleted."""
        self.spans = defaultdict(list)
        """From when to when each Trouble was seen."""
        self.current = set()
        self._history, self._hardware = history, None

    def follow(self, hardware):
        self._hardware = hardware
        hardware.watchers.append(self.look)

    async def keep_looking(self):
        while True:
            self.look()
            await anyio.sleep(0.2)

    def look(self):
        held = {}
        for pod, instances in self._hardware.launchers.values():
            if pod["spec"]["nodeName"] in NODE_GIB:
                held[objects.name_of(pod)] = [_held(each) for each in instances]
                self._note_signature(instances)
        now = time.monotonic()
        found = sleepers.troubles(self._history.now["Pod"], held, self.cut_short)
        for trouble in found:
            since = self.spans[trouble].pop()[0] if trouble in self.current else now
            self.spans[trouble].append((since, now))
        self.current = found

    def _note_signature(self, instances):
        stopped = {each.id for each in instances if each.state == "stopped"}
        self.contents[signature((each.id for each in instances), stopped)] = [
            Held(x.id, frozenset(x.gpus), "stopped" if x.id in stopped else "asleep")
            for x in instances
        ]


def _held(instance):
    is_a_load = instance.config and not instance.has_slept
    preloader = instance.config["annotations"]["preloader"] if is_a_load else ""
    return Held(instance.id, frozenset(instance.gpus), instance.state, preloader)


class Preloads:
    def __init__(self, cluster, random, tally):
        self._cluster, self._admin = cluster, cluster.preloaded
        self._history, self._record = cluster.preloaded_history, cluster.record
        self._random, self._tally, self._numbers = random, tally, count()

    async def set_up(self):
        labels = _POOL | {objects.GPU_MEMORY: str(GPU_MEBIBYTES)}
        for name, memory in NODE_GIB.items():
            resources = {objects.GPU: GPUS, "memory": f"{memory}Gi"}
            await self._admin.create(objects.node(name, resources, labels))
        configs = (_config(*each) for each in MAX_INSTANCES.items())
        policy = objects.policy("pool", dict.fromkeys(MAX_INSTANCES, sleepers.POLICY_COUNT), _POOL)
        for item in (PRIORITY_CLASS, *configs, policy):
            await self._admin.apply(item)
        for name in _MODELS:
            await self._edit(name)

    async def run(self):
        """Requesters have a deck of their own, so they come whatever befalls a preloader."""
        preloaders = {
            "a preloader crashed": partial(self._strike, self._crash),
            "a preloader deleted": partial(self._strike, self._delete),
            "a preloader force-deleted": partial(self._strike, self._force_delete),
            "a preloader killed while it stops": partial(self._strike, self._kill_while_stopping),
        }
        requesters = {
            "every GPU requested": partial(self._request, GPUS * len(NODE_GIB)),
            "two GPUs requested": partial(self._request, 2),
            "one GPU requested": partial(self._request, 1),
        }
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._deal, preloaders, (0.5, 4))
            tasks.start_soon(self._deal, requesters, (0.3, 5))

    async def free_stranded_launchers(self):
        """Deletes the dead instances that FMA cannot put to sleep, as an operator would have to."""
        while True:
            binder = self._cluster.preloaded_binders[-1]
            for uid, held in list(binder.instances.items()):
                requester = objects.annotation(binder.pods[uid], "requester").partition(" ")[0]
                if requester in binder.pods and not objects.is_live(binder.pods[requester]):
                    binder.drop(uid, {each.id for each in held if each.state == "stopped"})
            await anyio.sleep(1)

    async def put_in_order(self):
        for pod in await self._admin.items("Pod"):
            if objects.annotation(pod, "inference-server-config"):
                await self._admin.delete("Pod", objects.name_of(pod))

    def unsettled(self):
        return [
            *left_awake(self._cluster.preloaded_binders[-1]),
            *(each.text for each in self._record.current),
            *sleepers.wrong_pool_sizes(self._history.now["Pod"], self._record.contents),
        ]

    def judge(self, bound, report):
        record, binders = self._record, self._cluster.preloaded_binders
        reasons, violations = sleepers.judge_pool(self._history.changes, record.contents)
        failures = [each for binder in binders for each in binder.hardware.failures]
        report.violations += [
            *violations,
            *sleepers.lasting_troubles(record.spans, self._cluster.spells, bound),
            *(text for binder in binders for text in binder.api.harmed),
            *(
                f"{x.launcher} was OOMKilled: {x.message}"
                for x in failures
                if x.kind == "OOMKilled"
            ),
        ]

        def longest(words):
            spans = (x for each, times in record.spans.items() if words in each.text for x in times)
            return round(max((to - since for since, to in spans), default=0), 1)

        kinds = Counter(each.kind for each in failures)
        report.observed |= {
            "models preloaded": sum(len(each.api.created) for each in binders),
            "starts beside preloads": sum(len(each.starts) for each in binders),
            **{f"with preloads, deleted: {reason}": n for reason, n in sorted(reasons.items())},
            "loads and wakes that failed on a full GPU": kinds["load"] + kinds["wake"],
            "launchers evicted from a full node": kinds["Evicted"],
            "most seconds past a limit": longest("past its limit"),
            "times that two instances were awake on a GPU": sum(len(x.clashes) for x in binders),
            "most seconds that they were": longest("awake on one GPU"),
        }

    async def _deal(self, deck, pause):
        while True:
            for name, act in self._random.sample(list(deck.items()), len(deck)):
                await anyio.sleep(self._random.uniform(*pause))
                with suppress(ApiError):
                    self._tally[f"with preloads: {name}"] += await act() is not False

    async def _edit(self, name):
        config = name.partition("-")[0]
        port = 8100 + (_MODELS.index(name) if MAX_INSTANCES[config] > 1 else 0)
        options = f"--model {name} --enable-sleep-mode --seed {next(self._numbers)}"
        notes = {"sleep-memory": f"{INSTANCE_GIB}Gi"}
        if name in _DECLARED:
            notes["preload"] = "1"
        await self._admin.apply(objects.server_config(name, config, port, options, notes))

    def _loading(self):
        """Returns the name and the container of each preloader whose instance is on a GPU."""
        kubelet, awake = self._cluster.kubelet, self._cluster.preloaded_binders[-1].awake()
        names = {_held(instance).preloader for _, instance in awake}
        running = ((objects.name_of(kubelet.pods[uid]), x) for uid, x in kubelet.containers.items())
        return [(name, container) for name, container in running if name in names]

    async def _strike(self, blow):
        """Strikes a preloader in mid-load. The edit of a model brings one about."""
        if not self._loading():
            await self._edit(self._random.choice(_DECLARED))
            await until(self._loading, 10)
        if loading := self._loading():
            await blow(*self._random.choice(loading))
        return bool(loading)

    async def _crash(self, name, container):
        # It may be in the middle of a stop, and then it is not restarted.
        self._record.cut_short.add(name)
        container.process.signal(signal.SIGKILL)

    async def _delete(self, name, _):
        await self._admin.delete("Pod", name)

    async def _force_delete(self, name, _):
        self._record.cut_short.add(name)
        await self._admin.delete("Pod", name, gracePeriodSeconds=0)

    async def _kill_while_stopping(self, name, container):
        container.process.signal(signal.SIGSTOP)
        try:
            await self._delete(name, container)
        finally:
            await self._crash(name, container)

    async def _request(self, requesters):
        for _ in range(requesters):
            name, wanted = f"requester-{next(self._numbers)}", self._random.choice(_MODELS)
            await self._admin.create(
                objects.gpu_requester(name, wanted, steered=True, node_labels=_POOL)
            )
        await anyio.sleep(self._random.uniform(2, 4))
        await self.put_in_order()
