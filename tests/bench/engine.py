"""`make bench-engine`: the engine alone, with no API server and every feature on.

In the part `pool`, each node has 2 launchers of each of 4 steered configs, a ResourceSlice and a
memory budget. One config is kept by a total. Plans take effect at once, and launchers are Ready as
they are made. `learnt` has 1,000 models under `auto`, and `totals` has 20 totals on small nodes.
"""

import argparse
import gc
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from statistics import median
from sys import intern

from msgspec import structs

from controller.model import names
from controller.model.annotations import Amount
from controller.model.pods import Models
from controller.planning.actions import Create, Delete
from tests.bench import learnt, report
from tests.bench.learnt import peak_mib
from tests.unit import builders
from tests.unit.builders import NOW
from tests.unit.pool import STEERED, Pool
from tests.unit.test_sleepers import serve

CONFIGS, PER_KEY, SAMPLES = ("c0", "c1", "c2", "c3"), 2, 100
PARTS = ("learnt", "pool", "totals")
ROWS = (
    ("Take in the fleet and plan every key", "start", "s"),
    ("Memory for it", "memory", "MiB"),
    ("One unbind", "unbind", "µs"),
    ("One node joins a total", "join", "µs"),
    ("One step of a staged rollout", "step", "µs"),
)


class Fleet(Pool):
    def __init__(self, nodes):
        super().__init__(
            idle_memory_budget=Amount(50, percent=True), steer_devices=True, min_ready=0
        )
        for name in CONFIGS:
            self.put(sized(name, 16))
        self.set_model("m", config="c1")
        self.put(builders.policy("even", dict.fromkeys(CONFIGS[1:], PER_KEY)))
        # The total exceeds the fleet's room, so that each node that joins gets a share.
        total = {"total": str((nodes + SAMPLES) * PER_KEY)}
        self.put(builders.policy("total", {"c0": PER_KEY}, annotations=total))

    def add_node(self, number):
        self.set_node(f"n{number}", gpus=8, resources={"memory": f"{2**29 - 4 * number}Ki"})

    def seconds_for(self, event, *arguments):
        """CPU time of an event and of all that follows from it."""
        started = time.process_time()
        event(*arguments)
        self.settle()
        return time.process_time() - started


def sized(name, gibibytes, annotations=STEERED):
    limits = {"resources": {"limits": {"memory": f"{gibibytes}Gi"}}}
    return builders.config(name, f"image-{name}", limits, annotations=annotations)


def start(fleet, nodes):
    """As after a restart: the pool is whole."""
    for number in range(nodes):
        fleet.add_node(number)
        for rank, (config, _) in enumerate(product(CONFIGS, range(PER_KEY))):
            node, labels = intern(f"n{number}"), () if rank else (names.WARM,)
            fleet.add_launcher(node, config, models=Models.NONE, steering_labels=labels)
    fleet.start()
    assert not fleet.done[Create] + fleet.done[Delete]


def unbind(fleet, node):
    launcher = min(each.name for each in fleet.cluster.launchers(names.Key("ns", node, "c1")))
    serve(fleet, launcher, "m")
    seconds = fleet.seconds_for(fleet.unbind, launcher)
    assert names.asleep_label("m") in fleet.launchers[launcher].steering_labels
    return seconds


def step(fleet, booting):
    """One node's staged launchers become Ready, and the next node starts."""

    def ready():
        for each in [each for each in booting if each.node == node]:
            booting.remove(each)
            fleet.change(each.name, ready_since=NOW)

    node = booting[0].node
    seconds = fleet.seconds_for(ready)
    assert booting, "no other node started"
    return seconds


def timed_steps(engine):
    """Returns a list, to which each later step adds its CPU seconds."""
    untimed, seconds = engine.step, []

    def timed(*arguments):
        started = time.process_time()
        outcome = untimed(*arguments)
        seconds.append(time.process_time() - started)
        return outcome

    engine.step = timed
    return seconds


def crowded(scale, budget):
    """Returns the CPU seconds and the longest step for 20 totals, on nodes with little room."""
    pool = Pool(idle_memory_budget=budget)
    for number in range(300 * scale):
        pool.set_node(f"n{number}", resources={"memory": "32Gi"})
    for name in (f"c{number}" for number in range(20)):
        total = {"total": str(4 * scale)}
        pool.put(sized(name, 4), builders.policy(name, {name: 8}, annotations=total))
    steps, started = timed_steps(pool.engine), time.process_time()
    pool.start()
    assert len(pool.launchers) == 80 * scale
    return time.process_time() - started, max(steps)


def crowded_table():
    lines = ["| Nodes | Each of 20 totals | No budget | Budget of 55% | Its longest step |"]
    lines.append("|---|---|---|---|---|")
    for scale in (1, 10):
        (free, _), (capped, longest) = (crowded(scale, x) for x in (None, Amount(55, True)))
        figures = f"{free:.1f} s | {capped:.1f} s | {longest * 1000:.0f} ms"
        lines.append(f"| {300 * scale:,} | {4 * scale} | {figures} |")
    return "\n".join(lines)


def measure(nodes):
    fleet, before = Fleet(nodes), peak_mib()
    figures = {"nodes": nodes, "start": fleet.seconds_for(start, fleet, nodes)}
    figures["memory"] = peak_mib() - before
    gc.collect()
    figures["unbind"] = median(unbind(fleet, f"n{number}") for number in range(SAMPLES))
    joining = range(nodes, nodes + SAMPLES)
    figures["join"] = median(fleet.seconds_for(fleet.add_node, number) for number in joining)
    assert len(fleet.engine.cluster.occupancy.nodes_of(("ns", "c0"))) == nodes + SAMPLES
    booting = []

    def boot(launcher):
        booting.append(launcher)
        return structs.replace(launcher, ready_since=None)

    fleet.boot = boot
    fleet.put(sized("next", 16, {names.NEXT_FOR: "c2", names.MAX_SURGE: "5"}))
    fleet.settle()
    return figures | {"step": median(step(fleet, booting) for _ in range(SAMPLES))}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.engine", description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS, help="tables to print")
    parser.add_argument("--rounds", type=int, default=3, help="how often to measure each size")
    arguments = parser.parse_args()
    if min(arguments.nodes) < SAMPLES or arguments.rounds < 1:
        parser.error(f"give at least {SAMPLES} nodes and one round")
    if "learnt" in arguments.parts and min(arguments.nodes) < learnt.FEWEST_NODES:
        parser.error(f"the part `learnt` needs {learnt.FEWEST_NODES} nodes, to hold every model")
    sizes = sorted(set(arguments.nodes))
    for part, rows, of_size in (("learnt", learnt.ROWS, learnt.measure), ("pool", ROWS, measure)):
        if part in arguments.parts:
            # One at a time, each in a new process, whose peak memory is then its own.
            with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
                runs = list(pool.map(of_size, sizes * arguments.rounds))
            by_size = [[x for x in runs if x["nodes"] == size] for size in sizes]
            print(report.growth_table(rows, by_size), end="\n\n", flush=True)
    if "totals" in arguments.parts:
        print(crowded_table())


if __name__ == "__main__":
    main()
