"""`make bench`."""

import argparse
import json
import shlex
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import uvloop

from tests.bench import report
from tests.bench.scenario import measure

OURS = (
    f"{shlex.quote(sys.executable)} -m controller --kubeconfig={{kubeconfig}} "
    "--namespace={namespace} --qps=0 --metrics-host=127.0.0.1 --metrics-port={port} --debug-port=0 "
    # No scheduler runs, so every launcher would soon be labelled as stuck.
    "--stuck-scheduling-threshold=24h"
)

parser = argparse.ArgumentParser(prog="python -m tests.bench", description="A black-box benchmark.")
parser.add_argument("--nodes", type=int, nargs="+", default=[50, 500, 5000], help="fleet sizes")
parser.add_argument(
    "--command",
    default=OURS,
    help="the subject; {kubeconfig}, {namespace} and {port} (for metrics) are filled in",
)
parser.add_argument("--churn-minutes", type=float, default=10, help="at the largest size only")
parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="for the figures")
parser.add_argument("--plot", type=Path, help="an image to draw; needs the plot extra")
arguments = parser.parse_args()
if min(arguments.nodes) < 50:
    parser.error("--nodes: the smallest fleet is 50")
if arguments.plot and not find_spec("matplotlib"):
    parser.error('--plot needs matplotlib: run pip install ".[plot]"')
if sys.platform != "linux":
    parser.error("the benchmark reads /proc, so it needs Linux")

runs, started = [], time.monotonic()
arguments.json.parent.mkdir(parents=True, exist_ok=True)
for nodes in sorted(arguments.nodes):

    def say(text, nodes=nodes):
        print(f"[{time.monotonic() - started:5.0f} s] {nodes} nodes: {text}", flush=True)

    churn = arguments.churn_minutes * 60 if nodes == max(arguments.nodes) else 0
    runs.append(uvloop.run(measure(arguments.command, nodes, churn, say)))
    arguments.json.write_text(json.dumps(runs, indent=1))
print("", report.figures_table(runs), "", report.goals_table(runs), sep="\n")
if arguments.plot:
    report.plot(runs, arguments.plot)
