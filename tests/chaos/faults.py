"""What goes wrong during a chaos run. Faults come from a shuffled deck, so each has its turn."""

import signal
from functools import partial

import anyio

from tests.support.proxy import lose_reply, refuse

WATCHED = ("pods", "pods", "nodes", "launcherpopulationpolicies", "launcherconfigs", "leases")


class Faults:
    def __init__(self, proxies, replicas, api, random, tally):
        self._proxies, self._replicas, self._api = proxies, replicas, api
        self._random, self._tally = random, tally

    async def on_the_network(self):
        deck = {
            "delayed watch": self._delay,
            "cut watch": partial(self._break, "cut"),
            "silent watch": partial(self._break, "silent"),
            "truncated line": partial(self._break, "truncated"),
            "410": partial(self._break, "expired"),
            "expired continue token": self._expire_token,
            "429": partial(self._inject, refuse(429, "TooManyRequests", 1), None),
            "5xx": partial(self._inject, refuse(503), None),
            "lost reply": partial(self._inject, lose_reply(), "create"),
            "504 after a create": partial(self._inject, lose_reply(504), "create"),
            "504 after a delete": partial(self._inject, lose_reply(504), "delete"),
            "lost Lease reply": partial(self._inject, lose_reply(), "update"),
            "rotated token": self._rotate,
        }
        await self._deal(deck, pause=(0.2, 2.0))

    async def on_the_processes(self, pause):
        deck = {
            "leader killed": partial(self._replace_leader, signal.SIGKILL),
            "leader terminated": partial(self._replace_leader, signal.SIGTERM),
            "leader paused": self._pause_leader,
            "API server restarted": self._restart_api,
        }
        await self._deal(deck, pause)

    async def _deal(self, deck, pause):
        while True:
            for name in self._random.sample(list(deck), len(deck)):
                await anyio.sleep(self._random.uniform(*pause))
                # The end of the run must not leave a process stopped or missing.
                with anyio.CancelScope(shield=True):
                    if await deck[name]() is not False:
                        self._tally[name] += 1

    async def _delay(self):
        resource = self._random.choice(WATCHED)
        for proxy in self._proxies:
            proxy.hold(resource)
        await anyio.sleep(self._random.uniform(0.5, 3))
        for proxy in self._proxies:
            proxy.release(resource)

    async def _break(self, fate):
        resource = self._random.choice(WATCHED)
        return sum(proxy.break_watches(fate, resource) for proxy in self._proxies) > 0

    async def _expire_token(self):
        for proxy in self._proxies:
            proxy.inject(refuse(410, "Expired"), "list", when=lambda r: "continue" in r.query)
            proxy.break_watches("expired", "pods")

    async def _inject(self, fault, verb):
        """Only at the leader: a standby would save them all up for its first moments."""
        times = self._random.randint(1, 3)
        index = await self._leader()
        if index is None:
            return False
        self._proxies[index].inject(fault, verb, times=times)
        return True

    async def _rotate(self):
        for proxy in self._proxies:
            proxy.rotate_token()

    async def _leader(self):
        for index, replica in enumerate(self._replicas.running):
            with anyio.move_on_after(0.5):
                if await replica.leads():
                    return index
        return None

    async def _wait_for_a_leader(self):
        with anyio.move_on_after(15):
            while (index := await self._leader()) is None:
                await anyio.sleep(0.2)
            return index
        return None

    async def _replace_leader(self, how):
        if (index := await self._wait_for_a_leader()) is None:
            return False
        await self._replicas.replace(index, how)
        return True

    async def _pause_leader(self):
        if (index := await self._wait_for_a_leader()) is None:
            return False
        leader = self._replicas.running[index]
        leader.signal(signal.SIGSTOP)
        await anyio.sleep(self._random.uniform(4.5, 7))
        leader.signal(signal.SIGCONT)
        return True

    async def _restart_api(self):
        self._api.stop()
        await self._api.start()
