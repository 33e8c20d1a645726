"""The controller under test, known only by its command line and by what Linux says of it."""

import shlex
import signal
from pathlib import Path

from controller.sandbox.processes import Process, free_port
from tests.bench.fleet import NAMESPACE
from tests.support.replica import fetch, samples, total
from tests.support.waiting import eventually

STALL = "fma_populator_longest_stall_seconds"


class Subject(Process):
    def __init__(self, command, plane):
        self.port = free_port()
        values = {
            "kubeconfig": plane.api.kubeconfig("populator"),
            "namespace": NAMESPACE,
            "port": self.port,
        }
        words = [word.format(**values) for word in shlex.split(command)]
        super().__init__(words, plane.folder / "subject.log")

    def check(self):
        assert self.exit_code is None, f"the subject exited:\n{self.last_lines()}"

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def mebibytes(self, field):
        """VmRSS is the memory now, and VmHWM its peak."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    async def metric(self, name, **labels):
        """None if the subject has no such metric."""
        return total(samples((await fetch(self.port, "/metrics"))[1]), name, **labels)

    async def ready(self):
        return (await fetch(self.port, "/readyz"))[0] == 200

    async def terminate(self):
        self.signal(signal.SIGTERM)
        await eventually(lambda: self.exit_code is not None)
