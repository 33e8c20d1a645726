"""Turns the files and flags of `simulate` into a scenario and its arrivals."""

from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import msgspec

from controller.cli.errors import BadInput
from controller.cli.files import preview
from controller.cli.files.documents import label_of
from controller.cli.files.manifests import (
    CONFIG,
    KINDS,
    POLICY,
    SERVER_CONFIG,
    blaming,
    manifests_among,
    read_objects,
)
from controller.cli.files.traces import read_trace
from controller.cli.files.traces.values import Row
from controller.cli.shared_flags import options_from
from controller.launcher.model_specs import model_spec
from controller.model import names
from controller.model.fields import InvalidError, Json, invalid
from controller.model.names import Ref
from controller.model.nodes import decode_node
from controller.model.quantity import UNIT
from controller.model.server_configs import ServerConfig, decode_server_config
from controller.sandbox import objects
from controller.simulation import loads
from controller.simulation.loads import Arrival
from controller.simulation.run import gpus_by_node
from controller.simulation.scenario import Rollout, Scenario, Times
from controller.state.options import Options
from controller.state.suspects import config_missing

# A Monday at 00:00 UTC. Built-in loads begin then, and so do traces that count from 0.
_EPOCH = 1_767_571_200.0
_EARLIEST_DATE = 1e8
_MEMORY_PER_GPU = 256 * 2**30


def read_scenario(values: dict[str, Any]) -> Scenario:
    found, options = (
        read_objects(values["files"], recursive=values["recursive"]),
        options_from(values),
    )
    by_kind: dict[str, dict[Ref, Json]] = {kind: {} for kind in KINDS}
    for manifest in manifests_among(found, KINDS):
        preview.check(manifest, options)
        ref = Ref(manifest.namespace or "default", manifest.name)
        stored = replace(
            manifest, namespace=ref.namespace, uid="/".join(ref), spec=manifest.stored_spec()
        )
        by_kind[manifest.kind][ref] = msgspec.json.decode(stored.encoded())
        if names.NEXT_FOR in manifest.annotations:
            raise BadInput(f"{manifest}: a next config is not simulated; --rollout-at stages one")
    _check_models(by_kind)
    after = values["rollout_at"]
    scenario = Scenario(
        _nodes(values, found, options),
        list(by_kind[CONFIG].values()),
        list(by_kind[POLICY].values()),
        list(by_kind[SERVER_CONFIG].values()),
        gpu_order=values["gpu_order"],
        times=Times(
            values["boot_time"], values["load_time"], values["wake_time"], values["label_lag"]
        ),
        rollout=None if after is None else Rollout(after, values["rollout"] == "staged"),
        options=options,
        seed=values["seed"],
        selects_any_node=bool(values["nodes"]),
    )
    if not any(gpus_by_node(scenario).values()):
        raise BadInput("no Node in the files has a GPU in status.allocatable; or give --nodes=16x2")
    return scenario


def read_arrivals(values: dict[str, Any], scenario: Scenario) -> list[Arrival]:
    models = [decode_server_config(msgspec.json.encode(each)) for each in scenario.models]
    if values["trace"]:
        with blaming(""):
            rows = read_trace(values["trace"], values["trace_columns"], values["idle_timeout"])
    else:
        per_second, life = values["starts_per_hour"] / 3600, values["duration"]
        drawn = loads.draw(
            values["load"], len(models), values["starts"], per_second, values["seed"]
        )
        rows = [Row("the load", at, "/".join(models[x].ref), life) for at, x in drawn]
    shift, most = _EPOCH * (rows[0].time < _EARLIEST_DATE), max(gpus_by_node(scenario).values())
    known, arrivals = dict[str, ServerConfig](), []
    for row in rows:
        with blaming(f"{label_of(values['trace'])}: {row.place}" if values["trace"] else ""):
            model = known.get(row.model) or known.setdefault(row.model, _model(row.model, models))
            if (gpus := row.gpus or model.gpus) > most:
                raise InvalidError(
                    f"{model.name} needs {gpus} GPUs, and no node has more than {most}"
                )
        arrivals.append(Arrival(row.time + shift, model.ref, row.duration, gpus))
    return arrivals


def _check_models(by_kind: dict[str, dict[Ref, Json]]) -> None:
    if not by_kind[SERVER_CONFIG]:
        raise BadInput(f"the files have no {SERVER_CONFIG}, so there is no model to start")
    for item in by_kind[SERVER_CONFIG].values():
        model = decode_server_config(msgspec.json.encode(item))
        if model.config_ref not in by_kind[CONFIG]:
            raise BadInput(f"{SERVER_CONFIG} {model.name}: {config_missing(model.config)}")
        if model_spec(model) is None:
            raise BadInput(f"{SERVER_CONFIG} {model.name}: it has no port, or is over 16 KiB")


def _nodes(values: dict[str, Any], found: list[tuple[str, Json]], options: Options) -> list[Json]:
    if not values["nodes"]:
        nodes = {}
        for origin, item in (each for each in found if each[1]["kind"] == "Node"):
            with blaming(origin):
                nodes[decode_node(msgspec.json.encode(item), options.accelerators).name] = item
        return list(nodes.values())
    sizes = [gpus for count, gpus in values["nodes"] for _ in range(count)]
    memory = values["node_memory"] and values["node_memory"] // UNIT
    return [
        objects.node(
            f"node-{number}", {objects.GPU: gpus, "memory": memory or gpus * _MEMORY_PER_GPU}
        )
        for number, gpus in enumerate(sizes, start=1)
    ]


def _model(text: str, models: list[ServerConfig]) -> ServerConfig:
    """Files often name no namespace, so the trace's only tells models of one name apart."""
    namespace, _, name = text.lower().rpartition("/")
    named = [each for each in models if each.name == name]
    if len(found := [each for each in named if each.namespace == namespace] or named) > 1:
        raise invalid("model", text, "is in several namespaces; write it as NAMESPACE/NAME")
    if not found:
        near = get_close_matches(name[:253], [each.name for each in models], n=1)
        hint = f'; did you mean "{near[0]}"?' if near else ""
        raise invalid("model", text, f"is no {SERVER_CONFIG} in the files{hint}")
    return found[0]
