"""`make bench-simulated`: what `preload: auto` adds to steering, at real load and boot times."""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean
from typing import NamedTuple

from controller.model.names import Ref
from controller.model.quantity import GIB
from controller.sandbox import objects
from controller.simulation.run import simulate
from controller.simulation.scenario import Rollout, Scenario, Traits
from controller.simulation.summary import summarize
from tests.support.scenarios import arrivals, in_namespace

FLEETS = ("dra", "random")
H100S = {objects.GPU: 8, "memory": "1536Gi"}, {"nvidia.com/gpu.memory": "81559"}
LAUNCHER = {"resources": {"requests": {"memory": "4Gi"}, "limits": {"memory": "48Gi"}}}
COLUMNS = (
    *("Load", "Fleet", "Hot, steering", "Hot, `auto`", "Wait, steering", "Wait, `auto`"),
    *("GPU time", "Failed starts", "OOM kills", "Longest past a limit", "Most memory on a node"),
)
PER_SECOND = 125 / 3600


class Load(NamedTuple):
    kind: str
    models: int
    starts: int
    life: float = 180
    rollout: Rollout | None = None


LOADS = {
    "steady": Load("zipf", 12, 3000),
    "shifting": Load("shifting", 24, 1000),
    "bursty": Load("bursty", 40, 1000),
    # 125 starts an hour that last this long hold 90% of 32 GPUs.
    "full": Load("zipf", 12, 1000, life=800),
    "promotion": Load("zipf", 12, 1000, rollout=Rollout(4 * 3600, True)),
}


def scenario(models, preloads, utilization, **given):
    """Only the modelled cluster knows the size of a sleeper."""
    names, notes = [f"m{x}" for x in range(models)], {"preload": "auto"} if preloads else {}
    config = objects.config("c", container=LAUNCHER, annotations=notes, max_instances=1)
    share = f"--enable-sleep-mode --gpu-memory-utilization {utilization}"
    served = [objects.server_config(x, "c", options=f"--model {x} {share}") for x in names]
    return Scenario(
        [objects.node(f"n{number}", *H100S) for number in range(4)],
        [in_namespace(config)],
        [in_namespace(objects.policy("p", {"c": 2}))],
        list(map(in_namespace, served)),
        traits={Ref("ns", name): Traits(31 * GIB) for name in names},
        **given,
    )


def play(name, fleet, preloads, utilization, seed):
    load = LOADS[name]
    given = scenario(
        load.models, preloads, utilization, gpu_order=fleet, seed=seed, rollout=load.rollout
    )
    drawn = arrivals(load.kind, load.models, load.starts, PER_SECOND, load.life, seed)
    figures = summarize(simulate(given, drawn))
    return figures | (figures["afterRollout"] or {}) | {"failedStarts": figures["failedStarts"]}


def row(name, fleet, steered, preloaded):
    def mean(runs, field):
        return fmean(each[field] for each in runs)

    def of_both(field):
        return [each[field] for each in (*steered, *preloaded)]

    hot = [each["hot"] for each in preloaded]
    return (
        f"| {name} | `{fleet}` | {mean(steered, 'hot'):.1%} "
        f"| **{fmean(hot):.1%}** ({min(hot) * 100:.0f} to {max(hot) * 100:.0f}) "
        f"| {mean(steered, 'meanWaitSeconds'):.1f} s | {mean(preloaded, 'meanWaitSeconds'):.1f} s "
        f"| {mean(preloaded, 'preloadingGpuShare'):.2%} "
        f"| {sum(of_both('failedStarts'))} | {sum(of_both('outOfMemory'))} "
        f"| {max(of_both('longestSecondsPastLimit')):.0f} s "
        f"| {max(of_both('peakNodeMemoryBytes')) / 2**30:.0f} GiB |"
    )


def cpu_seconds(starts):
    drawn, began = arrivals("zipf", 12, starts, PER_SECOND, 180), time.process_time()
    simulate(scenario(12, True, 0.85), drawn)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.simulated", description=__doc__)
    parser.add_argument("--loads", nargs="*", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--fleets", nargs="+", choices=list(FLEETS), default=list(FLEETS))
    parser.add_argument("--utilization", type=float, default=0.85, help="vLLM's default is 0.92")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--parallel", type=int, default=2, help="it changes no figure")
    parser.add_argument("--timed", type=int, nargs="*", default=[3000, 30_000], metavar="STARTS")
    arguments = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    with ProcessPoolExecutor(arguments.parallel) as pool:
        runs = {
            case: [
                pool.submit(play, *case, arguments.utilization, seed) for seed in arguments.seeds
            ]
            for case in product(arguments.loads, arguments.fleets, (False, True))
        }
        for case in product(arguments.loads, arguments.fleets):
            sides = (
                [each.result() for each in runs[*case, preloads]] for preloads in (False, True)
            )
            print(row(*case, *sides), flush=True)
    for starts in arguments.timed:
        print(f"\n{starts:,} starts take {cpu_seconds(starts):.0f} s of CPU.")


if __name__ == "__main__":
    main()
