"""`make bench`."""

import argparse
import json
import shlex
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import uvloop

from tests.bench import report
from tests.bench.scenario import SKIPPABLE, STEPS, measure, measure_sleepers
from tests.support.reference import ROOT
from tests.support.released import has_commit, program_in, unpack

SUBJECT = "subject"
# These only wait, or take minutes, so only the subject's last round has them.
ONCE = ["rest", "churn", "all_features"]
FLAGS = (
    "--kubeconfig={kubeconfig} --namespace={namespace} --qps=0 "
    "--metrics-host=127.0.0.1 --metrics-port={port} --debug-port=0 "
    # No scheduler runs, so every launcher would soon be labelled as stuck.
    "--stuck-scheduling-threshold=24h"
)

parser = argparse.ArgumentParser(prog="python -m tests.bench", description="A black-box benchmark.")
parser.add_argument("--nodes", type=int, nargs="+", default=[50, 500, 5000], help="fleet sizes")
parser.add_argument(
    "--command",
    help="another subject; {kubeconfig}, {namespace} and {port} (for metrics) are filled in",
)
parser.add_argument("--against", metavar="COMMIT", help="also measure this commit, and compare")
parser.add_argument(
    "--once-above",
    type=int,
    default=500,
    metavar="NODES",
    help="a larger fleet is not compared, and repeats only its fill, restart and takeover",
)
parser.add_argument("--rounds", type=int, default=1, help="how often to measure each side")
parser.add_argument("--skip", nargs="+", default=[], choices=SKIPPABLE, help="steps to leave out")
parser.add_argument("--only", nargs="+", choices=SKIPPABLE, help="steps to keep, with the fill")
parser.add_argument(
    "--sleepers", action="store_true", help="instead, take over sleepers of 1,000 models"
)
parser.add_argument("--churn-minutes", type=float, default=10, help="at the largest size only")
parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="for the figures")
parser.add_argument("--plot", type=Path, help="an image to draw; needs the plot extra")
arguments = parser.parse_args()
if min(arguments.nodes) < 50:
    parser.error("--nodes: the smallest fleet is 50")
if arguments.sleepers and arguments.command:
    parser.error("--sleepers: only our own populator preloads")
if arguments.only:
    arguments.skip += [each for each in SKIPPABLE if each not in arguments.only]
if arguments.rounds < 1:
    parser.error("--rounds: give 1 or more")
if arguments.against and not has_commit(arguments.against):
    parser.error(f"--against: this clone has no commit {arguments.against!r}")
if arguments.plot and not find_spec("matplotlib"):
    parser.error('--plot needs matplotlib: run pip install ".[plot]"')
if sys.platform != "linux":
    parser.error("the benchmark reads /proc, so it needs Linux")

runs, started = [], time.monotonic()
sizes = sorted(set(arguments.nodes))


def measure_once(side, program, nodes, number):
    def say(text):
        where = f"{nodes} nodes, round {number}, {side}"
        print(f"[{time.monotonic() - started:5.0f} s] {where}: {text}", flush=True)

    command = f"{shlex.join(program)} {FLAGS}" if program else arguments.command
    churn = arguments.churn_minutes * 60 if nodes == sizes[-1] else 0
    # Another subject may not have the features.
    skip = arguments.skip + ([] if program and nodes == sizes[-1] else ["all_features"])
    if (side, number) != (SUBJECT, arguments.rounds):
        skip += STEPS[1:] if is_large(nodes) else ONCE
    if side != SUBJECT:
        skip += ["bare_fill"]
    takeovers = arguments.rounds if is_large(nodes) else 1
    figures = uvloop.run(
        measure_sleepers(command, nodes, say)
        if arguments.sleepers
        else measure(command, nodes, churn, say, program=program, skip=skip, takeovers=takeovers)
    )
    runs.append(figures | {"side": side, "round": number})
    arguments.json.write_text(json.dumps(runs, indent=1))


def is_large(nodes):
    return nodes > arguments.once_above


def sides_at(nodes):
    return [SUBJECT] if is_large(nodes) else list(programs)


def rounds_of(side, nodes):
    return [run for run in runs if (run["side"], run["nodes"]) == (side, nodes)]


arguments.json.parent.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory(prefix="launcher-populator-") as folder:
    programs = {SUBJECT: None if arguments.command else program_in(ROOT)}
    if arguments.against:
        programs[arguments.against] = program_in(unpack(arguments.against, Path(folder)))
    for nodes in sizes:
        for number in range(1, arguments.rounds + 1):
            # The sides take turns to go first, so that a machine that drifts favours neither.
            for side in sides_at(nodes) if number % 2 else reversed(sides_at(nodes)):
                measure_once(side, programs[side], nodes, number)

typical = [report.medians(rounds_of(SUBJECT, nodes)) for nodes in sizes]
print("", report.figures_table(typical), "", report.goals_table(typical), sep="\n")
if arguments.against or arguments.rounds > 1:
    for nodes in sizes:
        print()
        print(report.comparison_table({side: rounds_of(side, nodes) for side in sides_at(nodes)}))
if arguments.plot:
    report.plot(typical, arguments.plot)
