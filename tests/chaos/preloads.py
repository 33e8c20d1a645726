"""A namespace whose models are preloaded, while requesters preempt and preloaders are killed."""

import signal
from contextlib import suppress
from itertools import count

import anyio

from cache.errors import ApiError
from controller.sandbox import objects
from tests.support.preloading import PRELOADERS, PRIORITY_CLASS, harm_done, left_awake, model

NODES = [f"preloaded{number}" for number in range(3)]
_POOL = {"preloaded": "true"}
_MODELS = [f"model{number}" for number in range(4)]


class Preloads:
    def __init__(self, cluster, random, tally):
        self._cluster, self._admin = cluster, cluster.preloaded
        self._random, self._tally, self._numbers = random, tally, count()

    async def set_up(self):
        for name in NODES:
            await self._admin.create(objects.node(name, {objects.GPU: 2}, _POOL))
        config = objects.config("vllm", annotations={"preload": "auto"}, max_instances=3)
        for item in (PRIORITY_CLASS, config, objects.policy("pool", {"vllm": 2}, _POOL)):
            await self._admin.apply(item)
        for name in _MODELS:
            await self._edit(name)

    async def run(self):
        """One at a time. A preloader that is killed just as it is stopped is beyond saving."""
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
        return [text for binder in self._cluster.preloaded_binders for text in harm_done(binder)]

    async def _edit(self, name):
        index, options = _MODELS.index(name), f"--seed {next(self._numbers)}"
        await self._admin.apply(model(name, 8100 + index, 1 if index < 2 else None, options))

    async def _busy_preloader(self):
        await self._edit(self._random.choice(_MODELS[:2]))
        with anyio.move_on_after(5):
            while not left_awake(self._cluster.preloaded_binders[-1]):
                await anyio.sleep(0.05)
        return next(iter(self._cluster.kubelet.containers.values()), None)

    async def _kill(self):
        if container := await self._busy_preloader():
            container.process.signal(signal.SIGKILL)
            with anyio.move_on_after(20):
                while container in self._cluster.kubelet.containers.values():
                    await anyio.sleep(0.1)
        return bool(container)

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
