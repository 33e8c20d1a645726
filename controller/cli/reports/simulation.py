"""Prints and draws what `simulate` found."""

from collections import defaultdict
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import click

from controller.cli.output import counted, print_line, print_table, print_warnings, some
from controller.cli.yaml_output import as_yaml
from controller.model import names
from controller.model.fields import Json
from controller.model.names import Ref
from controller.reporting.starts import EXPLANATIONS, Miss
from controller.simulation.scenario import Scenario
from controller.simulation.summary import faults_of, lacks_gpus

_REMEDIES = {
    Miss.OTHER_GPU: "use DRA, or nodes with more memory or fewer GPUs each",
    Miss.ROLLOUT: "stage the rollout",
    Miss.POOL_TOO_SMALL: "have the policy keep more idle launchers",
}
_MORE_ROOM = "add GPUs or memory, so that more models can sleep"
_SOURCES = {"random": "a device plugin", "dra": "steered DRA claims"}
_MOST_CAUSES = 3
_WAITS = ("meanWaitSeconds", "p95WaitSeconds")


def obstacle_to(summary: Json) -> str:
    """Returns what keeps the best set-up from the target."""
    if lacks_gpus(summary):
        return _too_small(summary)
    if faults := faults_of(summary):
        return f"every set-up that was tried has a fault; in the best, {faults[0]}"
    cause, misses = next(iter(summary["causes"].items()))
    lacking = next(filter(None, (each["whySpareMissing"] for each in summary["models"])), "")
    return (
        f"the best has {summary['hot']:.1%}. For {counted(misses, 'start')}, "
        f"{EXPLANATIONS[Miss(cause)]}; {lacking or _REMEDIES.get(Miss(cause), _MORE_ROOM)}"
    )


def print_answer(report: Json, scenario: Scenario) -> None:
    """Prints the report as comments and then the objects, so that all of it can be applied."""
    with redirect_stdout(StringIO()) as text:
        print_report(report, scenario, report["comparison"][1]["name"])
        if "manifests" in report:
            print_line()
            hot = " and ".join(f"{each:.1%}" for each in report["hotWithOtherSeeds"])
            verdict = "The best set-up, which misses" if "obstacle" in report else "This reaches"
            print_line(f"{verdict} the target." + (f" Other seeds gave {hot}." if hot else ""))
            if scenario.gpu_order == "dra":
                print_line("It needs --steer-devices, and workloads from `steer --dra`.")
    for line in text.getvalue().splitlines():
        click.echo(f"# {line}".rstrip())
    click.echo(as_yaml(*report.get("manifests", ())), nl=False)


def print_report(report: Json, scenario: Scenario, name: str = "the files as they are") -> None:
    """Prints the comparison, and then the details of the named set-up, which `report` has."""
    _print_comparison(report["comparison"])
    if not scenario.policies:
        print_line("The files have no policy, so one is added for preloading and for a target.")
    print_line()
    print_line(f"With {name}, and GPUs from {_SOURCES[scenario.gpu_order]}:")
    _print_models(report, scenario)
    for cause, misses in list(report["causes"].items())[:_MOST_CAUSES]:
        print_line(f"{counted(misses, 'start')} not hot: {EXPLANATIONS[Miss(cause)]} ({cause}).")
    lacking = defaultdict(list)
    for each in (x for x in report["models"] if x["whySpareMissing"]):
        lacking[each["whySpareMissing"]].append(each["name"])
    for why, models in list(lacking.items())[:_MOST_CAUSES]:
        print_line(f"At the end, a spare of {some(models)} is missing: {why}.")


def _print_comparison(rows: list[Json]) -> None:
    headers = ("SET-UP", "HOT", "MEAN WAIT", "P95 WAIT", "GPU WAIT", "LAUNCHERS", "NODE PEAK")
    print_table(
        (*headers, "GPU TIME"),
        [
            (
                each["name"] + (" (!)" if each["faults"] else ""),
                f"{each['hot']:.1%}",
                *(_seconds(each[wait]) for wait in (*_WAITS, "meanGpuWaitSeconds")),
                round(each["launchers"]),
                _gibibytes(each["peakNodeMemoryBytes"]),
                f"{each['preloadingGpuShare']:.1%}",
            )
            for each in rows
        ],
    )
    print_warnings(f"with {x['name']}, {'; '.join(x['faults'])}" for x in rows if x["faults"])
    least = min(rows, key=lambda each: each["waitedForGpu"])
    if lacks_gpus(least):
        print_warnings([_too_small(least)])
    if awake := [each["name"] for each in rows[0]["models"] if not each["hasSleepMode"]]:
        print_warnings([f"without --enable-sleep-mode, {some(awake)} never frees its GPU's memory"])


def _print_models(report: Json, scenario: Scenario) -> None:
    rows = []
    for each in report["models"]:
        given = scenario.traits[Ref(each["namespace"], each["name"])]
        size = _gibibytes(each["sizeBytes"]) + ("" if given.size else "*")
        load = _seconds(each["loadSeconds"]) + ("*" if given.load is None else "")
        wake = _seconds(each["wakeSeconds"]) + ("*" if given.wake is None else "")
        rows.append((each["name"], *_starts(each), size, load, wake))
    if after := report["afterRollout"]:
        rows.insert(0, ("15m after the rollout", *_starts(after), "", "", ""))
    headers = ("MODEL", "STARTS", "HOT", "WARM", "COLD", "MEAN WAIT", "P95 WAIT")
    print_table((*headers, "SIZE", "LOAD", "WAKE"), rows)
    if any(cell.endswith("*") for row in rows for cell in map(str, row[-3:])):
        print_line(f"* A default. For a size, annotate the model with {names.SLEEP_MEMORY}.")


def _starts(summary: Json) -> tuple[object, ...]:
    shares = (f"{summary[path]:.1%}" for path in ("hot", "warm", "cold"))
    return summary["starts"], *shares, *(_seconds(summary[wait]) for wait in _WAITS)


def _too_small(summary: Json) -> str:
    return (
        f"the fleet is too small: {summary['waitedForGpu']} of {summary['starts']} starts waited "
        f"for a GPU, and the load alone holds up to {summary['peakGpusWanted']} at once"
    )


def _seconds(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds >= 10 else f"{seconds:g}s"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.0f}Gi"


def plot(sizes: list[Json], target: float | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for preloads, label in ((False, "As configured"), (True, "With preload: auto")):
        if own := [each for each in sizes if each["addsPreload"] == preloads]:
            shares = [100 * each["hot"] for each in own]
            axes.plot([each["total"] for each in own], shares, marker="o", label=label)
    if target:
        axes.axhline(100 * target, color="grey", linestyle="--", label="Target")
    axes.set(xlabel="Launchers of each config", ylabel="Hot starts (%)", xlim=0, ylim=(0, 102))
    axes.set_title("Simulated hot starts by the size of the pool")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
