"""Turns the files and flags of `simulate` into a scenario and its arrivals."""

from dataclasses import replace
from typing import Any

import msgspec

from controller.cli.errors import BadInput, warn
from controller.cli.files import preview
from controller.cli.files.documents import label_of
from controller.cli.files.exports import Exports
from controller.cli.files.manifests import (
    CONFIG,
    KINDS,
    POLICY,
    SERVER_CONFIG,
    Manifest,
    blaming,
    manifests_among,
    read_objects,
)
from controller.cli.files.traces import read_trace
from controller.cli.files.traces.values import Row
from controller.cli.flags import without_defaults
from controller.cli.shared_flags import given_fields
from controller.launcher.model_specs import has_spec
from controller.model import names
from controller.model.configs import decode_config
from controller.model.fields import Json, as_map, invalid
from controller.model.names import Ref
from controller.model.nodes import decode_node
from controller.model.quantity import UNIT
from controller.model.server_configs import ServerConfig, decode_server_config
from controller.reporting.spelling import did_you_mean
from controller.sandbox import objects
from controller.simulation import loads
from controller.simulation.loads import Arrival
from controller.simulation.run import Fleet
from controller.simulation.scenario import Rollout, Scenario, Times
from controller.state.gpus import gpu_count
from controller.state.options import Options
from controller.state.suspects import config_missing

# A Monday at 00:00 UTC. Built-in loads begin then, and so do traces that count from 0.
_EPOCH = 1_767_571_200.0
_EARLIEST_DATE = 1e8
_MEMORY_PER_GPU = 256 * 2**30


def read_scenario(values: dict[str, Any]) -> Scenario:
    found = read_objects(values["files"], recursive=values["recursive"])
    exports = Exports(found)
    options = replace(exports.options, **given_fields(Options, without_defaults(values)))
    manifests, traits = manifests_among(found, KINDS), {}
    by_kind: dict[str, dict[Ref, Json]] = {kind: {} for kind in KINDS}
    for manifest in manifests:
        if names.NEXT_FOR in manifest.annotations:
            warn(f"{manifest}: a next config is left out; --rollout-at stages one")
            continue
        preview.check(manifest, options)
        ref = Ref(manifest.namespace or "default", manifest.name)
        with blaming(manifest):
            by_kind[manifest.kind][ref] = item = _as_written(manifest, ref)
            if manifest.kind == SERVER_CONFIG:
                model = decode_server_config(msgspec.json.encode(item))
                traits[ref] = exports.traits(model, manifest.annotations)
    _check_models(by_kind)
    after = values["rollout_at"]
    scenario = Scenario(
        _nodes(values, found, options),
        list(by_kind[CONFIG].values()),
        list(by_kind[POLICY].values()),
        list(by_kind[SERVER_CONFIG].values()),
        gpu_order=values["gpu_order"] or ("dra" if exports.uses_dra else "random"),
        times=Times(
            values["boot_time"], values["load_time"], values["wake_time"], values["label_lag"]
        ),
        rollout=None if after is None else Rollout(after, values["rollout"] == "staged"),
        options=options,
        seed=values["seed"],
        selects_any_node=bool(values["nodes"]),
        traits=traits,
        omits_namespace=all(each.namespace != "default" for each in manifests),
        slices=[] if values["nodes"] else exports.slices,
    )
    if not any(map(gpu_count, scenario.fleet())):
        raise BadInput(
            "no Node in the files has a GPU in status.allocatable or in a ResourceSlice; "
            "or give --nodes=16x2"
        )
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
    shift = _EPOCH if rows[0].time < _EARLIEST_DATE else 0
    fleet, known, arrivals = Fleet(scenario), dict[tuple[str, int], Ref](), []
    for row in rows:
        if (kind := (row.model, row.gpus)) not in known:
            with blaming(f"{label_of(values['trace'])}: {row.place}" if values["trace"] else ""):
                known[kind] = _model(row.model, models).ref
                fleet.check(known[kind], row.gpus)
        arrivals.append(Arrival(row.time + shift, known[kind], row.duration, row.gpus))
    return arrivals


def _as_written(manifest: Manifest, ref: Ref) -> Json:
    """Returns the object without its status, and without the fields that the server sets."""
    metadata = {
        "name": ref.name,
        "namespace": ref.namespace,
        "labels": as_map(manifest.item["metadata"].get("labels"), "metadata.labels"),
        "annotations": {x: y for x, y in manifest.annotations.items() if x != preview.LAST_APPLIED},
    }
    header = {"apiVersion": names.API_VERSION, "kind": manifest.kind}
    return header | {"metadata": metadata, "spec": manifest.spec}


def _check_models(by_kind: dict[str, dict[Ref, Json]]) -> None:
    if not by_kind[SERVER_CONFIG]:
        raise BadInput(f"the files have no {SERVER_CONFIG}, so there is no model to start")
    for item in by_kind[SERVER_CONFIG].values():
        model = decode_server_config(msgspec.json.encode(item))
        if model.config_ref not in by_kind[CONFIG]:
            raise BadInput(f"{SERVER_CONFIG} {model.name}: {config_missing(model.config)}")
        config = decode_config(msgspec.json.encode(by_kind[CONFIG][model.config_ref]))
        if not has_spec(model, config.ports):
            problem = "it has no port and its config no inferencePorts, or it is over 16 KiB"
            raise BadInput(f"{SERVER_CONFIG} {model.name}: {problem}")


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
    """Finds the model that a trace names. A namespace counts only among models of one name."""
    namespace, _, name = text.lower().rpartition("/")
    named = [each for each in models if each.name == name]
    if len(found := [each for each in named if each.namespace == namespace] or named) > 1:
        raise invalid("model", text, "is in several namespaces; write it as NAMESPACE/NAME")
    if not found:
        hint = did_you_mean(name, [each.name for each in models])
        raise invalid("model", text, f"is no {SERVER_CONFIG} in the files{hint}")
    return found[0]
