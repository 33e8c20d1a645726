"""The engine alone, with 1,000 models under `auto`, and 6 sleepers in each node's 8 launchers."""

import gc
import resource
import time
from contextlib import contextmanager
from statistics import median

from prometheus_client import CollectorRegistry, generate_latest

from controller.runtime.telemetry.families import Families
from controller.state import saved
from tests.unit.sleeping_fleet import SleepingFleet

MODELS, UNBINDS, LOADS = 1000, 20, 5
FEWEST_NODES = 200
ROWS = (
    ("Take over, and list and measure all", "start", "s"),
    ("Memory for it, beyond a standby's", "memory", "MiB"),
    ("One unbind", "unbind", "ms"),
    ("One load's end", "load", "ms"),
    ("Saving the history", "save", "ms"),
    ("One scrape of the metrics", "scrape", "ms"),
    ("Longest call of the engine", "longest", "ms"),
)


class Meter:
    """Adds up the CPU time in an engine's calls, without that of the modelled cluster."""

    def __init__(self, fleet):
        self.seconds = self.longest = 0.0
        fleet.around_engine(self._timing)

    def seconds_for(self, event, *arguments):
        before = self.seconds
        event(*arguments)
        return self.seconds - before

    @contextmanager
    def _timing(self):
        started = time.process_time()
        yield
        spent = time.process_time() - started
        self.seconds, self.longest = self.seconds + spent, max(self.longest, spent)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(nodes):
    fleet = SleepingFleet(nodes, MODELS)
    # The modelled cluster's objects must not lengthen the engine's collections.
    gc.freeze()
    before, meter = peak_mib(), Meter(fleet)
    figures = {"nodes": nodes, "start": meter.seconds_for(fleet.take_over)}
    figures["memory"] = peak_mib() - before
    unbinds, loads = [], []
    for number in range(UNBINDS):
        unbinds.append(meter.seconds_for(fleet.put_to_sleep, fleet.wake(f"n{number}")))
    for model in (f"new{number}" for number in range(LOADS)):
        fleet.begin_load(model)
        loads.append(meter.seconds_for(fleet.end_load, model))
    # An edit of any policy has every model's spares worked out again.
    fleet.tenant("other")
    fleet.after(2)
    figures["save"] = _seconds(lambda: saved.encode(fleet.engine.leader_loop.history(fleet.now)))
    figures["scrape"] = _seconds(lambda: _scrape(fleet))
    return figures | {"unbind": median(unbinds), "load": median(loads), "longest": meter.longest}


def _scrape(fleet):
    families, cluster, leader_loop = (
        Families(spans_namespaces=True),
        fleet.cluster,
        fleet.engine.leader_loop,
    )

    class Collector:
        def collect(self):
            yield from families.pool(cluster, leader_loop.context.counts, fleet.now)
            yield from families.models(cluster, leader_loop.starts, fleet.now)
            yield from families.spares(cluster, leader_loop)

    registry = CollectorRegistry()
    registry.register(Collector())
    generate_latest(registry)


def _seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started
