"""`make bench-starts`."""

import argparse
import json
import math
import os
import sys
import time
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import uvloop

from controller.runtime.telemetry.logs import silence_logs
from tests.starts import report
from tests.starts.cases import FLEETS, MODES, SCENARIOS, STEADY, Case
from tests.starts.loads import LOADS
from tests.starts.wave import run_wave

parser = argparse.ArgumentParser(
    prog="python -m tests.starts",
    description="Measures hot, warm and cold starts on the real scheduler.",
    epilog=f"Scenarios other than {STEADY} use only the first fleet, load and steering given.",
    formatter_class=argparse.ArgumentDefaultsHelpFormatter,
)
for flag, names, default, meaning in (
    ("--fleets", FLEETS, ["random", "dra"], "nodes, and how they hand out GPUs"),
    ("--loads", LOADS, ["zipf"], "arrivals and models"),
    (
        "--steering",
        MODES,
        ["on", "auto", "declared"],
        "whether requesters are steered, and models preloaded",
    ),
    ("--scenarios", SCENARIOS, [STEADY], "a steady fleet, or one that gets a new image"),
):
    parser.add_argument(flag, nargs="+", choices=list(names), default=default, help=meaning)
parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="one run for each")
parser.add_argument("--requesters", type=int, default=200, help="in each run")
parser.add_argument("--parallel", type=int, default=2, help="the most runs side by side")
parser.add_argument("--json", type=Path, default=Path("build/starts.json"), help="for the figures")
parser.add_argument(
    "--binder",
    type=lambda text: Path(text).resolve(),
    help="FMA's dual-pods-controller, in place of the stand-in; it listens on all interfaces",
)
parser.add_argument("--plot", type=Path, help="an image to draw; needs the plot extra")
parser.add_argument(
    "--merge",
    type=Path,
    nargs="+",
    metavar="JSON",
    help="run nothing, and report on these earlier results together",
)
arguments = parser.parse_args()
if min(arguments.requesters, arguments.parallel) < 1:
    parser.error("--requesters and --parallel must be at least 1")
if arguments.plot and not find_spec("matplotlib"):
    parser.error('--plot needs matplotlib: run pip install ".[plot]"')
if arguments.plot and STEADY not in arguments.scenarios:
    parser.error(f"--plot draws the scenario {STEADY}, which --scenarios leaves out")

# Runs that are to be compared are neighbours, so that they share a wave and its conditions.
loads, fleets = arguments.loads, arguments.fleets
steerings = arguments.steering
steady = [
    Case(STEADY, fleet, load, steering, seed)
    for load, seed, fleet, steering in product(loads, arguments.seeds, fleets, steerings)
    if STEADY in arguments.scenarios
]
rollouts = [
    Case(scenario, fleets[0], loads[0], steerings[0], seed)
    for seed, scenario in product(arguments.seeds, arguments.scenarios)
    if scenario != STEADY
]
cases = [] if arguments.merge else list(dict.fromkeys(steady + rollouts))
waves = math.ceil(len(cases) / arguments.parallel)

silence_logs()
# The control plane then spends memory instead of the CPU that limits --parallel.
os.environ.setdefault("GOGC", "400")
runs, failures, started = [], [], time.monotonic()
for output in filter(None, (arguments.json, arguments.plot)):
    output.parent.mkdir(parents=True, exist_ok=True)
if arguments.merge:
    try:
        runs = report.merged(arguments.merge)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--merge takes files that --json wrote: {error}")
for wave in range(waves):

    def say(text, wave=wave):
        print(
            f"[{time.monotonic() - started:5.0f} s] wave {wave + 1} of {waves}: {text}", flush=True
        )

    own = cases[wave * arguments.parallel :][: arguments.parallel]
    finished, failed = uvloop.run(run_wave(own, arguments.requesters, say, arguments.binder))
    runs, failures = runs + finished, failures + failed
    arguments.json.write_text(json.dumps(runs, indent=1))
print("", report.markdown(runs), sep="\n")
if arguments.plot and runs:
    report.plot(runs, arguments.plot)
if failures:
    sys.exit(
        f"{len(failures)} of {len(cases)} runs failed, and are left out:\n" + "\n".join(failures)
    )
