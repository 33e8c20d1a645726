"""Changes that a user could make to the files. Each returns a scenario with that change."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import msgspec

from controller.model import names
from controller.model.accelerators import CLASS_PREFIX
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.quantity import GIB, parse_quantity
from controller.model.server_configs import ServerConfig, decode_server_config
from controller.simulation.hardware import gpu_mebibytes, size_of, utilization_for
from controller.simulation.loads import Arrival, peak
from controller.simulation.scenario import Scenario, Traits
from controller.state.gpus import gpu_count

_ANY_GPU_NODE = {"labelSelector": {}, "allocatableResources": {CLASS_PREFIX + "gpu": {"min": 1}}}
_LIMIT_MARGIN, _REQUEST = 1.1, "4Gi"
# A lower utilization costs KV cache, so we suggest room for only so many sleepers on a GPU.
_MOST_SLEEPERS, _LEAST_UTILIZATION = 5, 0.75
_UTILIZATION = re.compile(r"(^|\s+)--gpu[-_]memory[-_]utilization[=\s]+\S+")
_MOST_SPARES = 1000


def ref_of(item: Json) -> Ref:
    return Ref(item["metadata"]["namespace"], item["metadata"]["name"])


def unsteered(scenario: Scenario) -> Scenario:
    return _edit_configs(scenario, lambda config, _: _annotate(config, names.STEER, "false"))


def with_auto(scenario: Scenario) -> Scenario:
    """Preloads every model, which needs steering and a policy."""
    pooled = _with_pool(scenario)
    return _edit_configs(pooled, lambda config, _: _annotate(config, names.PRELOAD, "auto"))


def with_dra(scenario: Scenario) -> Scenario:
    return replace(scenario, gpu_order="dra")


def with_one_instance(scenario: Scenario) -> Scenario:
    return _edit_configs(scenario, lambda config, _: config["spec"].update(maxInstances=1))


def with_memory_limit(scenario: Scenario) -> Scenario:
    """Raises each launcher's limit to fit its largest models, of which a port holds only one."""

    def edit(config: Json, models: list[ServerConfig]) -> None:
        by_port: dict[int | str, int] = {}
        for model in models:
            size = size_of(model, scenario.traits.get(model.ref, Traits()))
            # Under a pool, each model gets a port of its own.
            port = model.digest if config["spec"].get("inferencePorts") else model.port
            by_port[port] = max(by_port.get(port, 0), size)
        most = max(config["spec"].get("maxInstances") or 1, 1)
        needed = sum(sorted(by_port.values())[-most:]) * _LIMIT_MARGIN
        containers = config["spec"]["podTemplate"]["spec"]["containers"]
        server = next(each for each in containers if each["name"] == names.INFERENCE_CONTAINER)
        resources = server.get("resources") or {}
        requests, limits = (resources.get(each) or {} for each in ("requests", "limits"))
        if limits.get("memory") and parse_quantity(limits["memory"]).nanos >= needed:
            return
        # A Pod with no request would request its whole limit.
        requests["memory"] = requests.get("memory") or _REQUEST
        needed = max(needed, parse_quantity(requests["memory"]).nanos)
        limits["memory"] = f"{math.ceil(needed / GIB)}Gi"
        server["resources"] = resources | {"requests": requests, "limits": limits}

    return _edit_configs(scenario, edit)


def repaired(scenario: Scenario) -> Scenario:
    """Adds what any pool needs: steering, a policy, sleep mode, and a memory limit that fits."""

    def edit(item: Json, model: ServerConfig) -> None:
        if not model.has_sleep_mode:
            server = item["spec"]["modelServerConfig"]
            server["options"] = f"{server.get('options') or ''} --enable-sleep-mode".strip()

    return _edit_models(with_memory_limit(_with_pool(scenario)), edit)


def lower_utilization(scenario: Scenario) -> float:
    """Returns the --gpu-memory-utilization that lets the smallest GPU keep several sleepers."""
    smallest = min(gpu_mebibytes(node) for node in scenario.fleet() if gpu_count(node))
    sleepers = min(len(scenario.models), _MOST_SLEEPERS)
    return max(utilization_for(smallest, sleepers), _LEAST_UTILIZATION)


def with_utilization(scenario: Scenario, most: float) -> Scenario:
    def edit(item: Json, model: ServerConfig) -> None:
        if model.gpu_memory_utilization > most:
            server = item["spec"]["modelServerConfig"]
            others = _UTILIZATION.sub("", server.get("options") or "")
            server["options"] = f"{others} --gpu-memory-utilization {most:g}".strip()

    return _edit_models(scenario, edit)


def with_spares(scenario: Scenario, arrivals: Sequence[Arrival]) -> Scenario:
    """Declares as many spares of each model as start before a used one can be replaced."""
    seconds = scenario.times.boot + scenario.times.load
    starts: dict[Ref, list[tuple[float, float, int]]] = {}
    for each in arrivals:
        starts.setdefault(each.model, []).append((each.time, each.time + seconds, 1))

    def edit(item: Json, model: ServerConfig) -> None:
        if (spares := peak(starts.get(model.ref, ()))) > (model.preload.spares or 0):
            _annotate(item, names.PRELOAD, str(min(spares, _MOST_SPARES)))

    return _edit_models(scenario, edit)


def with_total(scenario: Scenario, total: int) -> Scenario:
    """Gives a total to each policy that names only the configs of our models."""
    used, policies = _models_by_config(scenario).keys(), copy.deepcopy(scenario.policies)
    for policy in policies:
        if set(_configs_of(policy)) <= used:
            _annotate(policy, names.TOTAL, str(total))
            for entry in policy["spec"]["countForLauncher"]:
                if entry["launcherCount"]:
                    entry["launcherCount"] = min(total, scenario.options.max_launchers_per_node)
    return replace(scenario, policies=policies)


def _with_pool(scenario: Scenario) -> Scenario:
    """Turns steering on, and gives a config with no policy a launcher on each GPU node."""

    def edit(config: Json, _: list[ServerConfig]) -> None:
        if names.STEER in config["metadata"]["annotations"]:
            _annotate(config, names.STEER, "true")

    policies = list(scenario.policies)
    named = {config for policy in policies for config in _configs_of(policy)}
    for namespace, config in sorted(_models_by_config(scenario).keys() - named):
        name = config
        while Ref(namespace, name) in map(ref_of, policies):
            name += "-pool"
        count = {"launcherConfigName": config, "launcherCount": 1}
        policies.append(
            {
                "apiVersion": names.API_VERSION,
                "kind": "LauncherPopulationPolicy",
                "metadata": {"name": name, "namespace": namespace, "annotations": {}},
                "spec": {"enhancedNodeSelector": _ANY_GPU_NODE, "countForLauncher": [count]},
            }
        )
    return _edit_configs(replace(scenario, policies=policies), edit)


def _edit_configs(scenario: Scenario, edit: Callable[[Json, list[ServerConfig]], None]) -> Scenario:
    models, configs = _models_by_config(scenario), copy.deepcopy(scenario.configs)
    for config in configs:
        if ref_of(config) in models:
            edit(config, models[ref_of(config)])
    return replace(scenario, configs=configs)


def _edit_models(scenario: Scenario, edit: Callable[[Json, ServerConfig], None]) -> Scenario:
    models = copy.deepcopy(scenario.models)
    for item in models:
        edit(item, decode_server_config(msgspec.json.encode(item)))
    return replace(scenario, models=models)


def _annotate(item: Json, name: str, value: str) -> None:
    item["metadata"]["annotations"][name] = value


def _models_by_config(scenario: Scenario) -> dict[Ref, list[ServerConfig]]:
    found: dict[Ref, list[ServerConfig]] = {}
    for item in scenario.models:
        model = decode_server_config(msgspec.json.encode(item))
        found.setdefault(model.config_ref, []).append(model)
    return found


def _configs_of(policy: Json) -> Iterator[Ref]:
    for entry in policy["spec"]["countForLauncher"]:
        yield Ref(policy["metadata"]["namespace"], entry["launcherConfigName"])
