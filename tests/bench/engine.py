"""`make bench-engine`: the engine alone, with no API server and every feature on.

Each node has 2 launchers of each of 4 steered configs, a ResourceSlice and a memory budget. One
config is kept by a total. Plans take effect at once, and launchers are Ready as they are made.
"""

import argparse
import gc
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count, product
from multiprocessing import get_context
from statistics import median
from sys import intern

from msgspec import structs

from controller.engine.engine import Engine
from controller.model import names
from controller.model.annotations import Amount
from controller.model.configs import decode_server_config
from controller.model.devices import decode_slice
from controller.model.instances import Binding, decode_inventory
from controller.model.pods import Models, Requester
from controller.planning.actions import Create, Delete
from controller.reporting.counts import CountIndex
from controller.sandbox import objects
from controller.sandbox.instances import signature
from controller.state.options import Options
from controller.state.revisions import DryRunResult
from tests.bench import report
from tests.unit import builders
from tests.unit.builders import NOW, encoded

CONFIGS, PER_KEY, SAMPLES = ("c0", "c1", "c2", "c3"), 2, 100
ROWS = (
    ("Take in the fleet and plan every key", "start", "s"),
    ("Memory for it", "memory", "MiB"),
    ("One unbind", "unbind", "µs"),
    ("One node joins a total", "join", "µs"),
    ("One step of a staged rollout", "step", "µs"),
)


class Fleet:
    def __init__(self, nodes):
        budget = Amount(50, percent=True)
        self.engine = Engine(Options(idle_memory_budget=budget, steer_devices=True))
        self.totals, self.dirty, self.versions = CountIndex(), set(), count(1)
        self.booting = None
        """While it is a list, new launchers are put there and are not Ready."""
        for name in CONFIGS:
            self.add_config(name, {names.STEER: "true"})
        self.put(None, decode_server_config(encoded(objects.server_config("m", "c1"))))
        self.put(None, builders.policy("even", dict.fromkeys(CONFIGS[1:], PER_KEY)))
        # The total exceeds the fleet's room, so that each node that joins gets a share.
        total = {"total": str((nodes + SAMPLES) * PER_KEY)}
        self.put(None, builders.policy("total", {"c0": PER_KEY}, annotations=total))

    def put(self, old, new):
        self.dirty |= self.engine.apply(old, new, NOW)

    def add_config(self, name, annotations):
        sized = {"resources": {"limits": {"memory": "16Gi"}}}
        self.put(None, builders.config(name, f"image-{name}", sized, annotations=annotations))
        dry_run = self.engine.cluster.revisions["ns", name].dry_run
        accepted = structs.replace(dry_run, verdict=DryRunResult.ACCEPTED)
        self.dirty |= self.engine.assume_dry_run(("ns", name), accepted)

    def add_node(self, number):
        name = f"n{number}"
        self.put(None, builders.node(name, {"memory": f"{2**29 - 4 * number}Ki"}))
        self.put(None, decode_slice(encoded(objects.resource_slice(name, 8))))

    def add_launcher(self, node, config, revision, **fields):
        launcher = builders.launcher(
            revision.hash,
            node=intern(node),
            config=config,
            models=Models.NONE,
            requests=revision.dry_run.requests,
            version=next(self.versions),
            ready_since=NOW if self.booting is None else None,
            **fields,
        )
        self.put(None, launcher)
        if self.booting is not None:
            self.booting.append(launcher)

    def change(self, launcher, **fields):
        self.put(launcher, structs.replace(launcher, version=next(self.versions), **fields))

    def settle(self):
        while True:
            self.engine.allocate(NOW)
            self.engine.take_events()
            keys, self.dirty = self.dirty | self.engine.take_dirty(), set()
            if not keys:
                return
            for key in keys:
                snapshot, plan = self.engine.plan(key, NOW)
                self.totals.set(key, plan.counts)
                for action in plan.actions[:1]:
                    self._carry_out(snapshot, action)

    def seconds_for(self, event, *arguments, **fields):
        """CPU time of an event and of all that follows from it."""
        started = time.process_time()
        event(*arguments, **fields)
        self.settle()
        return time.process_time() - started

    def _carry_out(self, snapshot, action):
        if isinstance(action, Create):
            revision = snapshot.staging.revision if action.staged else snapshot.revision
            self.add_launcher(snapshot.key.node, snapshot.key.config, revision)
            return
        assert not isinstance(action, Delete), action
        labels = dict.fromkeys(action.launcher.steering_labels, "true")
        labels |= action.metadata.get("labels", {})
        fields = {"steering_labels": tuple(sorted(filter(labels.get, labels)))}
        for text in action.metadata.get("annotations", {}).values():
            fields["inventory"] = text and decode_inventory(text)
        self.change(action.launcher, **fields)


def start(fleet, nodes):
    """As after a restart: the pool is whole."""
    for number in range(nodes):
        fleet.add_node(number)
        for config, _ in product(CONFIGS, range(PER_KEY)):
            revision = fleet.engine.cluster.revisions["ns", config]
            fleet.add_launcher(f"n{number}", config, revision, steering_labels=(names.WARM,))
    fleet.dirty = fleet.engine.start("", None, NOW)


def unbind(fleet, node):
    def launcher():
        return min(fleet.engine.cluster.occupancy.launchers(key), key=lambda each: each.name)

    def end():
        fleet.put(requester, None)
        fleet.change(launcher(), requester="", binding=None)

    key, requester = names.Key("ns", node, "c1"), Requester("ns", node, node, node, "m", NOW)
    options = fleet.engine.cluster.inventory.server_configs["ns", "m"].options
    binding = Binding(f"I{node}i", "m", (objects.gpu_uuid(node, 0),), options)
    fleet.put(None, requester)
    fleet.change(launcher(), requester=f"{node} {node}", binding=binding)
    fleet.change(launcher(), models=Models.SOME, signature=signature([f"I{node}i"]))
    fleet.settle()
    seconds = fleet.seconds_for(end)
    assert launcher().steering_labels, "the sleeper was not advertised"
    return seconds


def step(fleet):
    """One node's staged launchers become Ready, and the next node starts."""

    def ready():
        for each in [each for each in fleet.booting if each.node == node]:
            fleet.booting.remove(each)
            fleet.change(each, ready_since=NOW)

    node = fleet.booting[0].node
    seconds = fleet.seconds_for(ready)
    assert fleet.booting, "no other node started"
    return seconds


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(nodes):
    fleet, before = Fleet(nodes), peak_mib()
    figures = {"nodes": nodes, "start": fleet.seconds_for(start, fleet, nodes)}
    figures["memory"] = peak_mib() - before
    gc.collect()
    figures["unbind"] = median(unbind(fleet, f"n{number}") for number in range(SAMPLES))
    joining = range(nodes, nodes + SAMPLES)
    figures["join"] = median(fleet.seconds_for(fleet.add_node, number) for number in joining)
    assert len(fleet.engine.cluster.occupancy.nodes_of(("ns", "c0"))) == nodes + SAMPLES
    fleet.booting = []
    fleet.add_config("next", {names.NEXT_FOR: "c2", names.MAX_SURGE: "5"})
    fleet.settle()
    return figures | {"step": median(step(fleet) for _ in range(SAMPLES))}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.engine", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000, 50_000])
    parser.add_argument("--rounds", type=int, default=3, help="how often to measure each size")
    arguments = parser.parse_args()
    if min(arguments.nodes) < SAMPLES or arguments.rounds < 1:
        parser.error(f"give at least {SAMPLES} nodes and one round")
    sizes = sorted(set(arguments.nodes))
    # One at a time, each in a new process, whose peak memory is then its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(measure, sizes * arguments.rounds))
    print(report.growth_table(ROWS, [[x for x in runs if x["nodes"] == size] for size in sizes]))


if __name__ == "__main__":
    main()
