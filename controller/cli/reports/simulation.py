"""Prints and draws what `simulate` found."""

from collections import defaultdict
from pathlib import Path

from controller.cli.output import counted, print_line, print_table, print_warnings, some
from controller.model import names
from controller.model.fields import Json
from controller.reporting.starts import EXPLANATIONS, Miss

_REMEDIES = {
    Miss.NEVER_LOADED: f"declare spares with {names.PRELOAD}, as no other first start can be hot",
    Miss.IN_USE: f"declare more spares with {names.PRELOAD} for models that scale out",
    Miss.OTHER_GPU: "use DRA, or raise maxInstances and max-sleepers-per-gpu",
    Miss.ROLLOUT: "stage the rollout, with preloading on",
}
_BRIEF_SECONDS = 60
_MORE_ROOM = (
    f"raise maxInstances, give models ports of their own and {names.SLEEP_MEMORY}, or add GPUs"
)


def obstacle_to(summary: Json) -> str:
    """Returns what keeps the best pool from more hot starts."""
    if not summary["causes"]:
        return "some requesters are never served"
    cause, misses = next(iter(summary["causes"].items()))
    remedy = _REMEDIES.get(Miss(cause), _MORE_ROOM)
    return f"for {counted(misses, 'start')}, {EXPLANATIONS[Miss(cause)]}; {remedy}"


def print_summary(summary: Json) -> None:
    rows = [("all", summary), *((each["name"], each) for each in summary["models"])]
    if after := summary["afterRollout"]:
        rows.insert(1, ("15m after the rollout", after))
    print_table(
        ("MODEL", "STARTS", "HOT", "WARM", "COLD", "MEAN WAIT", "P95 WAIT", "MOST MISSES"),
        [
            (
                name,
                each["starts"],
                *(f"{each[path]:.1%}" for path in ("hot", "warm", "cold")),
                *(f"{each[wait]:g}s" for wait in ("meanWaitSeconds", "p95WaitSeconds")),
                next(iter(each["causes"]), ""),
            )
            for name, each in rows
        ],
    )
    if causes := summary["causes"]:
        print_line()
        print_table(
            ("CAUSE", "MISSES", ""), [(x, n, EXPLANATIONS[Miss(x)]) for x, n in causes.items()]
        )
    print_line()
    mean, peak = (summary[each] / 2**30 for each in ("hostMemoryBytes", "peakHostMemoryBytes"))
    print_line(
        f"Cost: {summary['launchers']:g} launchers ({summary['peakLaunchers']} at most), "
        f"{mean:.0f}Gi of host memory ({peak:.0f}Gi at most), and "
        f"{summary['preloadingGpuShare']:.2%} of GPU time for "
        f"{counted(summary['preloads'], 'preload')}."
    )
    lacking = defaultdict(list)
    for each in (x for x in summary["models"] if x["whySpareMissing"]):
        lacking[each["whySpareMissing"]].append(each["name"])
    for why, models in lacking.items():
        print_line(f"At the end, a spare of {some(models)} is missing: {why}.")
    if kills := summary["outOfMemory"]:
        print_warnings([f"sleepers took a launcher past its memory limit {counted(kills, 'time')}"])
    if failed := summary["failedStarts"]:
        print_warnings([f"{counted(failed, 'start')} failed on a GPU with too many sleepers"])
    if (seconds := summary["longestSecondsPastLimit"]) > _BRIEF_SECONDS:
        print_warnings([f"sleepers kept a GPU or a node past its limit for up to {seconds:.0f}s"])
    if unserved := summary["unserved"]:
        print_warnings([f"{counted(unserved, 'requester')} never got a Ready launcher"])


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
