"""The tables of models, spares and room that several commands print."""

from collections.abc import Iterator

from controller.cli.output import print_table, some
from controller.model import names
from controller.model.fields import Json
from controller.state.profiles import SizeSource

MODEL_HEADERS = ("STATE", "NODE", "LAUNCHER", "GPUS", "LAST USED", "REACHABLE")
_SOURCES = {
    SizeSource.MEASURED: "measured",
    SizeSource.DECLARED: "declared",
    SizeSource.BOUNDED: "upper bound from its log",
    SizeSource.LIMIT: "guessed from the memory limit",
}


def model_rows(model: Json) -> Iterator[tuple[str, ...]]:
    def place(each: Json) -> tuple[str, ...]:
        # The first group of a UUID's digits tells a node's GPUs apart.
        gpus = ["-".join(uuid.split("-")[:2]) for uuid in each["gpus"]]
        return each["node"], each["launcher"], some(gpus) or "-"

    starting = "crash loop" if model["crashLooping"] else "starting"
    for each in model["serving"]:
        yield "serving" if each["awake"] else starting, *place(each), "now", "-"
    for each in model["sleepers"]:
        reach = "yes" if each["reachable"] else f"no: {each['reason']}"
        state, used = ("asleep", each["lastUsed"]) if each["uses"] else ("preloaded", "never")
        yield state, *place(each), used, reach
    if not (model["serving"] or model["sleepers"]):
        state = f"gone ({model['lastLoss'].replace('_', ' ')})" if model["lastLoss"] else "not seen"
        yield starting if model["crashLooping"] else state, "-", "-", "-", "-", "no"


def print_sizes_and_spares(models: list[Json], namespaces: list[str]) -> None:
    rows = []
    for model in models:
        name = names.title((model["namespace"], model["name"]), namespaces)
        size = f"{gibibytes(model['sizeBytes'] or 0)} ({_SOURCES.get(model['sizeSource'])})"
        preload, available, why = "no", "-", ""
        if spares := model["spares"]:
            preload = "declared" if spares["declared"] else "auto"
            available, why = f"{spares['held']} of {spares['wanted']}", spares["whyMissing"]
        rows.append(
            (
                name if model["exists"] else f"{name} (deleted)",
                size if model["sizeBytes"] else "unknown",
                model["asleep"],
                preload,
                available,
                why,
            )
        )
    rows.sort(key=lambda row: not row[-1])
    print_table(("MODEL", "SIZE", "SLEEPERS", "PRELOAD", "SPARES AVAILABLE", "WHY MISSING"), rows)


def print_room(room: list[Json]) -> None:
    rows = [
        (
            each["gpusBy"],
            each["nodes"],
            f"{each['freeGpus']} of {each['gpus']}",
            f"{each['gpuSleepers']} of {each['gpuSleepersLimit']} ({each['sleepersPerGpu']} a GPU)",
            each["fullGpus"],
            f"{gibibytes(each['memoryBytes'])} of {gibibytes(each['memoryLimitBytes'])}",
        )
        for each in room
    ]
    print_table(("GPUS BY", "NODES", "FREE GPUS", "SLEEPERS", "FULL GPUS", "INSTANCE MEMORY"), rows)


def gibibytes(size: int) -> str:
    """Formats a number of bytes in Gi."""
    return f"{round(size / 2**30, 1):.10g}Gi"
