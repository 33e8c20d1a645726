"""The controller as a real process, seen only from outside."""

import sys

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from controller.sandbox.processes import Process, free_port

COMMAND = (sys.executable, "-m", "controller")
SHORT_LEASE = ("--lease-duration=4s", "--renew-deadline=3s")


async def fetch(port, path, **query):
    """The status and text, or (0, "") while nothing listens."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
            session.get(f"http://127.0.0.1:{port}{path}", params=query) as response,
        ):
            return response.status, await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return 0, ""


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, /, **labels):
    """The sum of the matching samples, or None if there are none."""
    values = [s.value for s in found if s.name == name and labels.items() <= s.labels.items()]
    return sum(values) if values else None


class Replica(Process):
    def __init__(self, folder, kubeconfig, *flags, environment=None, command=COMMAND):
        self.port = free_port()
        loopback = ("--metrics-host=127.0.0.1", f"--metrics-port={self.port}", "--debug-port=0")
        arguments = [*command, f"--kubeconfig={kubeconfig}", *loopback, *flags]
        super().__init__(arguments, folder / f"replica-{self.port}.log", environment)

    async def ready(self):
        return (await fetch(self.port, "/readyz"))[0] == 200

    async def scrape(self):
        return samples((await fetch(self.port, "/metrics"))[1])

    async def metric(self, name, /, **labels):
        return total(await self.scrape(), name, **labels)

    async def leads(self):
        return await self.metric("fma_populator_leader") == 1
