"""The tables of models and spares that several commands print."""

from collections.abc import Iterator

from controller.cli.output import print_table, some
from controller.model import names
from controller.model.fields import Json
from controller.model.quantity import UNIT, format_memory

MODEL_HEADERS = ("STATE", "NODE", "LAUNCHER", "GPUS", "LAST USED", "REACHABLE")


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


def print_spares(spares: list[Json], namespaces: list[str]) -> None:
    rows = [
        (
            names.title((each["namespace"], each["model"]), namespaces),
            "declared" if each["declared"] else "learnt",
            each["wanted"],
            each["held"],
            format_memory(size * UNIT) if (size := each["sleepMemoryBytes"]) else "unknown",
            each["whyMissing"],
        )
        for each in sorted(spares, key=lambda each: not each["whyMissing"])
    ]
    print_table(("SPARES OF", "KIND", "WANTED", "HELD", "MEMORY EACH", "WHY MISSING"), rows)
