"""`make bench-simulated`: what learnt spares add to steering, at real load and boot times."""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from statistics import fmean
from typing import NamedTuple

from controller.simulation.run import simulate
from controller.simulation.scenario import Rollout
from controller.simulation.summary import summarize
from tests.support.scenarios import arrivals, scenario

FLEETS = {"lowest": (16, 2), "random": (4, 8), "dra": (4, 8)}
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


def play(name, fleet, learns, seed):
    load, config = LOADS[name], {"preload": "auto"} if learns else {}
    if fleet == "random":
        config["max-sleepers-per-gpu"] = "4"
    given = scenario(
        *FLEETS[fleet], load.models, config=config, gpu_order=fleet, seed=seed, rollout=load.rollout
    )
    drawn = arrivals(load.kind, load.models, load.starts, PER_SECOND, load.life, seed)
    figures = summarize(simulate(given, drawn))
    return figures | (figures["afterRollout"] or {})


def row(name, fleet, steered, learnt):
    def mean(runs, field):
        return fmean(each[field] for each in runs)

    hot = [each["hot"] for each in learnt]
    return (
        f"| {name} | `{fleet}` | {mean(steered, 'hot'):.1%} "
        f"| **{fmean(hot):.1%}** ({min(hot) * 100:.0f} to {max(hot) * 100:.0f}) "
        f"| {mean(steered, 'meanWaitSeconds'):.1f} s | {mean(learnt, 'meanWaitSeconds'):.1f} s "
        f"| {mean(learnt, 'preloadingGpuShare'):.2%} |"
    )


def cpu_seconds(starts):
    drawn, began = arrivals("zipf", 12, starts, PER_SECOND, 180), time.process_time()
    simulate(scenario(16, 2, 12, config={"preload": "auto"}), drawn)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.simulated", description=__doc__)
    parser.add_argument("--loads", nargs="*", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--fleets", nargs="+", choices=list(FLEETS), default=list(FLEETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--parallel", type=int, default=2, help="it changes no figure")
    parser.add_argument("--timed", type=int, nargs="*", default=[3000, 30_000], metavar="STARTS")
    arguments = parser.parse_args()
    print(
        "| Load | Fleet | Hot, steering | Hot, learnt | Wait, steering | Wait, learnt | GPU time |"
    )
    print("|---" * 7 + "|")
    with ProcessPoolExecutor(arguments.parallel) as pool:
        runs = {
            case: [pool.submit(play, *case, seed) for seed in arguments.seeds]
            for case in product(arguments.loads, arguments.fleets, (False, True))
        }
        for case in product(arguments.loads, arguments.fleets):
            sides = ([each.result() for each in runs[*case, learns]] for learns in (False, True))
            print(row(*case, *sides), flush=True)
    for starts in arguments.timed:
        print(f"\n{starts:,} starts take {cpu_seconds(starts):.0f} s of CPU.")


if __name__ == "__main__":
    main()
