"""The `simulate` command."""

import re
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from controller.cli import flags
from controller.cli.errors import BadInput, Failure, warn
from controller.cli.files.manifests import files_option, recursive_option
from controller.cli.files.scenarios import read_arrivals, read_scenario
from controller.cli.files.traces import MOST_STARTS
from controller.cli.files.traces.tables import SPELLINGS
from controller.cli.flags import Flag, Kind, choice, duration, whole, without_defaults
from controller.cli.output import output_option, print_json
from controller.cli.reports.simulation import obstacle_to, plot, print_answer, print_report
from controller.cli.shared_flags import DECISIONS, TEMPLATES
from controller.model import names
from controller.model.annotations import SIZE
from controller.model.fields import Json
from controller.simulation import setups
from controller.simulation.loads import LOADS
from controller.simulation.runner import Runner
from controller.simulation.scenario import Scenario, Times
from controller.simulation.sizing import AS_GIVEN, Result, Setup, Sizing, compare, run_all
from controller.simulation.summary import faults_of, lacks_gpus

_MOST_NODES, _MOST_GPUS = 5000, 64
_PLOTS = (".png", ".svg", ".pdf")
_QUIET_SECONDS = 10.0


def _fleet(text: str) -> list[tuple[int, int]]:
    groups = [tuple(map(int, each.lower().split("x"))) for each in text.split(",")]
    fleet = [(nodes, gpus) for nodes, gpus in groups]
    is_sound = all(nodes > 0 and 0 < gpus <= _MOST_GPUS for nodes, gpus in fleet)
    if not is_sound or sum(nodes for nodes, _ in fleet) > _MOST_NODES:
        raise ValueError
    return fleet


def _share(text: str) -> float:
    if not (re.fullmatch(r"[\d.]+%", text) and 0 < (percent := float(text[:-1])) <= 100):
        raise ValueError
    return round(percent / 100, 6)


def _columns(text: str) -> dict[str, str]:
    pairs = (each.split("=") for each in text.split(","))
    columns = {role.strip().lower(): name.strip() for role, name in pairs}
    if columns.keys() - SPELLINGS.keys() or not all(columns.values()):
        raise ValueError
    return columns


_COLUMNS = Kind(
    "ROLE=NAME,...",
    _columns,
    f"a list of columns for any of {', '.join(SPELLINGS)}",
    "time=Began,model=Service",
    repeats=True,
)
_FLEET = Kind(
    "NxGPUS,...", _fleet, f"up to {_MOST_NODES} nodes of 1 to {_MOST_GPUS} GPUs", "16x2,4x8"
)
_TIMES = Times()
_LOAD = (
    Flag(
        "load",
        choice(*LOADS),
        "The built-in load to run on the files' models, without --trace.",
        "zipf",
    ),
    Flag("starts", whole(1, MOST_STARTS, 3000), "How many starts the built-in load has.", 1000),
    Flag("starts-per-hour", whole(1, 10**6, 125), "The rate of the built-in load.", 125),
    Flag("duration", duration(0), "How long each requester of the built-in load serves.", 180.0),
)
_TRACE = (
    Flag("trace-columns", _COLUMNS, "The trace's columns or labels, if their names are unusual."),
    Flag(
        "idle-timeout",
        duration(0),
        "Read the trace's rows as requests, and stop a model that is idle this long.",
    ),
)
_FLAGS = (
    Flag(
        "nodes",
        _FLEET,
        "The fleet to simulate, in place of the files' Nodes. Every policy selects all of it.",
    ),
    Flag(
        "node-memory",
        Kind("QUANTITY", SIZE.parse, SIZE.expected, "1Ti"),
        "The memory of each node. By default 256Gi for each GPU.",
    ),
    Flag(
        "gpu-order",
        choice("random", "dra"),
        "How a requester gets its GPU. By default dra if the files use it, or else random.",
    ),
    Flag("trace", flags.TEXT, "A CSV of starts, replica counts, or the controller's log.", ""),
    *_TRACE,
    *_LOAD,
    Flag(
        "target-hot",
        Kind("N%", _share, "a percentage", "95%"),
        "Find settings that make this share of starts hot, and print their YAML.",
    ),
    Flag("boot-time", duration(0), "How long a launcher takes to boot.", _TIMES.boot),
    Flag(
        "load-time",
        duration(0),
        "How long a model takes to load, unless it has its own time.",
        _TIMES.load,
    ),
    Flag(
        "wake-time",
        duration(0),
        "How long a model takes to wake, unless it has its own time.",
        _TIMES.wake,
    ),
    Flag(
        "label-lag",
        duration(0),
        "How long the scheduler takes to see a steering label.",
        _TIMES.label_lag,
    ),
    Flag("rollout-at", duration(0), "Give every config a new image, this long into the load."),
    Flag(
        "rollout", choice("direct", "staged"), "How --rollout-at rolls out the new image.", "staged"
    ),
    Flag("seed", whole(0, 2**32, 2), "The random seed. The same seed gives the same result.", 1),
    *(
        each
        for each in (*TEMPLATES, *DECISIONS)
        if each.name in ("accelerators", "idle-memory-budget")
    ),
)


@click.command(params=[flag.option(from_environment=False) for flag in _FLAGS])
@files_option(required=True)
@recursive_option
@click.option(
    "--plot",
    "image",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the hot share against the pool's size, as PNG, SVG or PDF.",
)
@output_option
def simulate(image: Path | None, output: str, **values: Any) -> None:
    """Compare set-ups on a modelled fleet and a load, or find one. Needs no cluster."""
    _check(image, values)
    scenario, target = read_scenario(values), values["target_hot"]
    arrivals = read_arrivals(values, scenario)
    bar = Progress(
        *Progress.get_default_columns()[:3],
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    with bar, closing(Runner(arrivals, len(scenario.nodes), _Reporter(bar))) as runner:
        sizing = Sizing(runner, scenario)
        if target:
            report = _answer(runner, scenario, sizing.search(target), target)
        else:
            results = compare(runner, scenario)
            report = results[1].summary | {"comparison": _rows(results)}
        if image:
            sizing.sweep()
    report |= {"gpuOrder": scenario.gpu_order, "sizes": sizing.sizes()}
    if output == "json":
        print_json(report)
    else:
        (print_answer if target else print_report)(report, scenario)
    if scenario.rollout and not report["afterRollout"]:
        warn("the rollout did not happen: the load ended first, or the staging never completed")
    if image:
        try:
            plot(report["sizes"], target, image)
        except OSError as error:
            raise Failure(f"--plot: {image} cannot be written: {error.strerror}") from None
    if obstacle := report.get("obstacle"):
        raise Failure(f"no set-up reaches {target:.1%}: {obstacle}")


class _Reporter:
    """Shows a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Run 1", total=1)
        self._said_at = time.monotonic()

    def __call__(self, runs: int, part: float) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, description=f"Run {runs + 1}", completed=min(part, 0.99))
        elif time.monotonic() > self._said_at + _QUIET_SECONDS:
            self._said_at = time.monotonic()
            click.echo(f"Run {runs + 1}: {part:.0%}", err=True)


def _check(image: Path | None, values: dict[str, Any]) -> None:
    given = without_defaults(values)
    if values["trace"] and (extra := [each.name for each in _LOAD if each.field in given]):
        raise BadInput(f"--{extra[0]} is for a built-in load, and does not go with --trace")
    if not values["trace"] and (extra := [each.name for each in _TRACE if each.field in given]):
        raise BadInput(f"--{extra[0]} needs --trace")
    if values["node_memory"] and not values["nodes"]:
        warn("--node-memory has no effect without --nodes")
    if image and not find_spec("matplotlib"):
        raise BadInput('--plot needs matplotlib: in a clone, run pip install ".[plot]"')
    if image and not (image.suffix.lower() in _PLOTS and image.parent.is_dir()):
        raise BadInput(f"--plot: {image} is not a {', '.join(_PLOTS)} file in a folder that exists")


def _rows(results: list[Result]) -> list[Json]:
    return [{"name": x.name, "faults": faults_of(summary)} | summary for x, summary in results]


def _answer(runner: Runner, given: Scenario, best: Result, target: float) -> Json:
    """Returns the best set-up's summary, with its objects unless it has a fault."""
    found, others = best.setup.scenario, [Setup(AS_GIVEN, given)]
    report = dict(best.summary)
    if not (best.is_sound and best.hot >= target):
        report["obstacle"] = obstacle_to(best.summary)
        if not lacks_gpus(best.summary):
            others.append(Setup("the same, and DRA", setups.with_dra(found)))
    before, *further = run_all(runner, others)
    report["comparison"] = _rows([before, best, *(x for x in further if x.gains_on(best))])
    if best.is_sound:
        changed = [each for each in found.models if each not in given.models]
        report["policies"] = [_to_apply(each, given) for each in found.policies]
        report["configAnnotations"] = {names.PRELOAD: "auto"} if best.setup.adds_preload else {}
        objects = (*found.configs, *found.policies, *changed)
        report["manifests"] = [_to_apply(each, given) for each in objects]
    return report


def _to_apply(item: Json, given: Scenario) -> Json:
    metadata = {field: value for field, value in item["metadata"].items() if value}
    if given.omits_namespace and metadata["namespace"] == "default":
        del metadata["namespace"]
    return item | {"metadata": metadata}
