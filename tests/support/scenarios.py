"""Scenarios for the simulator, of one config and one launcher for each GPU."""

from controller.model.names import Ref
from controller.sandbox import objects
from controller.simulation import loads
from controller.simulation.loads import Arrival
from controller.simulation.scenario import Scenario
from tests.support.launchers import with_options

BEGAN = 1_767_571_200.0
ROOMY = "--enable-sleep-mode --gpu-memory-utilization 0.5"
"""It leaves room for 20 sleepers on a GPU."""


def in_namespace(item):
    metadata = item["metadata"]
    return item | {"metadata": metadata | {"namespace": "ns", "uid": metadata["name"]}}


def scenario(nodes, gpus, models, *, spares=None, config=None, total=None, instances=4, **given):
    """`spares` is a number for every model, or a list with one for each."""
    counts = spares if isinstance(spares, list) else [spares] * models
    served = [
        with_options(
            objects.server_config(f"m{number}", "c", 8100 + number, f"--model m{number} {ROOMY}"),
            sleep_memory="16Gi",
            **({} if count is None else {"preload": count}),
        )
        for number, count in enumerate(counts)
    ]
    notes = {"total": str(total)} if total else {}
    return Scenario(
        [objects.node(f"n{x}", {objects.GPU: gpus, "memory": "2Ti"}) for x in range(nodes)],
        [in_namespace(objects.config("c", annotations=config, max_instances=instances))],
        [in_namespace(objects.policy("p", {"c": gpus}, annotations=notes))],
        list(map(in_namespace, served)),
        **given,
    )


def arrivals(load, models, starts, per_second, life, seed=1):
    drawn = loads.draw(load, models, starts, per_second, seed)
    return [Arrival(BEGAN + at, Ref("ns", f"m{model}"), life) for at, model in drawn]
