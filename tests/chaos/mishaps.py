"""Typos, rollouts and maintenance, one at a time on keys that nothing else disturbs.

Where policies change every second, some recent state excuses almost any deletion. Each of these
keys rests for longer than the judge remembers, so a launcher that is lost there shows.
"""

from contextlib import suppress
from functools import partial

import anyio

from cache.errors import ApiError
from tests.chaos.faults import until
from tests.chaos.judge import MEMORY_SECONDS
from tests.chaos.operations import GPU, POLICY, TYPOS, Actions, pool_policy, template
from tests.support.evictions import evict

KEYS = [f"quiet{number}" for number in range(4)]
"""Each is the name of a node, a config and a policy."""
LAUNCHERS = 2


def _policy(key, typo=None):
    return pool_policy(key, {key: LAUNCHERS}, [key], ranges={GPU: {"min": 8}}, typo=typo)


class Mishaps(Actions):
    def __init__(self, cluster, random, tally):
        super().__init__(cluster, random, tally)
        self._tags = dict.fromkeys(KEYS, 1)
        self._cards = []

    async def set_up(self):
        for key in KEYS:
            await self._add_node(key, key)
        await self.put_in_order()

    async def put_in_order(self):
        for key in KEYS:
            await self._revert(key)

    async def run(self):
        async with anyio.create_task_group() as tasks:
            for number, key in enumerate(KEYS):
                tasks.start_soon(self._visit, key, number * MEMORY_SECONDS / len(KEYS))

    async def _visit(self, key, delay):
        await anyio.sleep(delay)
        while True:
            await until(partial(self._is_warm, key), MEMORY_SECONDS)
            name, mishap = self._next_card()
            with suppress(ApiError):
                await mishap(key)
                await anyio.sleep(self._random.uniform(1, 5))
                await self._revert(key)
                self._tally[f"on a quiet key: {name}"] += 1
            await anyio.sleep(MEMORY_SECONDS + 1)
            # An API server that was down, or a restore of etcd, can have undone the revert.
            with suppress(ApiError):
                await self._revert(key)

    def _next_card(self):
        if not self._cards:
            deck = {
                **{f"mistyped {typo}": partial(self._mistype, typo) for typo in TYPOS},
                **{
                    f"{flaw} template": partial(self._edit, flaw)
                    for flaw in ("missing", "mistyped-resource", "oversized")
                },
                "policy replaced by force": self._replace_policy,
                "GPUs gone for a moment": self._lose_gpus,
                "direct edit": self._roll,
                "staged and promoted": self._promote,
                "staged and aborted": lambda key: self._stage(key, self._tags[key] + 1),
                "staged a missing image": lambda key: self._stage(key, "missing"),
                "staged an image that crashes": lambda key: self._stage(key, "crashes"),
                "each staged launcher evicted": self._evict_the_staged,
                "a new image, and then a typo": self._roll_and_mistype,
                "drained while malformed": self._drain_while_malformed,
                "drain": lambda key: self._annotate("Node", key, "drain", True),
                "driver upgrade": lambda key: self._set_upgrade_state(key, "drain-required"),
                "driver upgrade queued": lambda k: self._set_upgrade_state(k, "upgrade-required"),
            }
            self._cards = self._random.sample(list(deck.items()), len(deck))
        return self._cards.pop()

    async def _mistype(self, typo, key):
        await self._admin.apply(_policy(key, typo))

    async def _edit(self, tag, key):
        await self._admin.apply(template(key, tag))

    async def _replace_policy(self, key):
        await self._admin.delete(POLICY, key)
        await anyio.sleep(0.5)
        await self._admin.apply(_policy(key))

    async def _lose_gpus(self, key):
        await self._set_gpus(key, "0")
        await anyio.sleep(1)
        await self._set_gpus(key, "8")

    async def _roll(self, key):
        self._tags[key] += 1
        await self._edit(self._tags[key], key)

    async def _promote(self, key):
        await self._stage(key, self._tags[key] + 1)
        await until(partial(self._is_warm, key, ahead=1), 15)
        await self._roll(key)

    async def _evict_the_staged(self, key):
        await self._stage(key, tag := self._tags[key] + 1)
        for _ in range(20):
            for pod in self._history.pods(
                lambda p: p.config == key and p.image.endswith(f":{tag}")
            ):
                with suppress(ApiError):
                    await evict(self._admin, pod.name, **self._as_seen_idle(pod))
            await anyio.sleep(0.2)

    async def _roll_and_mistype(self, key):
        await self._roll(key)
        await until(partial(self._is_warm, key), 15)
        await self._edit("missing", key)

    async def _drain_while_malformed(self, key):
        await self._edit("malformed", key)
        await self._annotate("Node", key, "drain", True)

    async def _revert(self, key):
        await self._edit(self._tags[key], key)
        await self._admin.apply(_policy(key))
        await self._unstage(key)
        await self._set_gpus(key, "8")
        await self._reopen(key)

    def _is_warm(self, key, ahead=0):
        tag = f":{self._tags[key] + ahead}"
        pods = self._history.pods(lambda p: p.config == key and p.ready and p.image.endswith(tag))
        return len(pods) >= LAUNCHERS
