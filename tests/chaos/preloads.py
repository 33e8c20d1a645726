"""A namespace whose models are preloaded, while requesters preempt and preloaders are killed."""

import signal
from contextlib import suppress
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects
from tests.chaos.faults import until
from tests.support.preloading import (
    PRELOADERS,
    PRIORITY_CLASS,
    awake_unbound,
    harm_done,
    left_awake,
    model,
)

NODES = [f"preloaded{number}" for number in range(3)]
STRAY_SECONDS = 60
"""Longer than the run's faults can keep every replica from leading."""
_POOL = {"preloaded": "true"}
_MODELS = [f"model{number}" for number in range(4)]


class Preloads:
    def __init__(self, cluster, random, tally):
        self._cluster, self._admin = cluster, cluster.preloaded
        self._random, self._tally, self._numbers = random, tally, count()
        self._late = []

    async def set_up(self):
        for name in NODES:
            await self._admin.create(objects.node(name, {objects.GPU: 2}, _POOL))
        config = objects.config("vllm", annotations={"preload": "auto"}, max_instances=3)
        for item in (PRIORITY_CLASS, config, objects.policy("pool", {"vllm": 2}, _POOL)):
            await self._admin.apply(item)
        for name in _MODELS:
            await self._edit(name)

    async def run(self):
        deck = {
            "a model edited": lambda: self._edit(self._random.choice(_MODELS)),
            "a preloader killed": self._kill,
            "a preloader deleted": self._delete,
            "every GPU requested": lambda: self._request(2 * len(NODES)),
            "one GPU requested": lambda: self._request(1),
        }
        while True:
            for name, act in self._random.sample(list(deck.items()), len(deck)):
                with suppress(ApiError):
                    self._tally[f"with preloads: {name}"] += await act() is not False
                await anyio.sleep(self._random.uniform(0.3, 1.5))

    async def put_in_order(self):
        for pod in await self._admin.items("Pod"):
            if objects.annotation(pod, "inference-server-config"):
                await self._admin.delete("Pod", objects.name_of(pod))

    def unsettled(self):
        return left_awake(self._cluster.preloaded_binders[-1])

    def violations(self):
        binders = self._cluster.preloaded_binders
        return self._late + [text for binder in binders for text in harm_done(binder)]

    async def _edit(self, name):
        index, options = _MODELS.index(name), f"--seed {next(self._numbers)}"
        await self._admin.apply(model(name, 8100 + index, 1 if index < 2 else None, options))

    async def _busy_preloader(self):
        await self._edit(self._random.choice(_MODELS[:2]))
        await until(self.unsettled, 5)
        return next(iter(self._cluster.kubelet.containers.values()), None)

    async def _kill(self):
        if container := await self._busy_preloader():
            container.process.signal(signal.SIGKILL)
            await until(lambda: container not in self._cluster.kubelet.containers.values(), 20)
            # If it was being stopped just then, its GPUs are free and its instance is not gone.
            # Nothing protects a requester until a leader has seen to that.
            await until(lambda: not self._strays(), STRAY_SECONDS)
            self._late += self._strays()
        return bool(container)

    def _strays(self):
        """The instances that use a GPU, though the preloader that created them has gone."""
        binder, pods = self._cluster.preloaded_binders[-1], self._cluster.kubelet.pods.values()
        present = {objects.name_of(pod) for pod in pods}
        return [
            f"{each.model} stayed awake for {STRAY_SECONDS} s after its preloader had gone"
            for _, each in awake_unbound(binder)
            if each.config and each.config["annotations"]["preloader"] not in present
        ]

    async def _delete(self):
        await self._busy_preloader()
        for pod in (pods := await self._admin.items("Pod", PRELOADERS)):
            await self._admin.delete("Pod", objects.name_of(pod))
        return bool(pods)

    async def _request(self, requesters):
        await self._busy_preloader()
        for _ in range(requesters):
            name, wanted = f"requester-{next(self._numbers)}", self._random.choice(_MODELS)
            await self._admin.create(
                objects.gpu_requester(name, wanted, steered=True, node_labels=_POOL)
            )
        await anyio.sleep(self._random.uniform(2, 4))
        await self.put_in_order()
