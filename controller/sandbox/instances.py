"""The vLLM instances in simulated launchers, and which launcher FMA's binder takes for one."""

import base64
import hashlib
import json
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import yaml

from controller.sandbox.admin import Json

State = Literal["loading", "awake", "asleep", "stopped"]


class Instance(NamedTuple):
    id: str
    port: int
    created: float = 0.0
    """FMA evicts by this. Waking a sleeper does not renew it."""
    model: str = ""
    gpus: tuple[str, ...] = ()
    state: State = "asleep"
    config: Json | None = None
    """As it was given to the launcher's API."""
    options: str = ""
    has_slept: bool = False
    log: str = ""


class Choice(NamedTuple):
    launcher: str
    victims: tuple[Instance, ...] = ()


class _Dumper(yaml.SafeDumper):
    def choose_scalar_style(self) -> str:
        """Go puts double quotes around a string that would read as a number or a boolean."""
        style: str = super().choose_scalar_style()
        return style if isinstance(self.event, yaml.ScalarEvent) and self.event.implicit[0] else '"'


def instance_id(server_config: Json, gpus: Sequence[str], salt: str = "") -> str:
    """FMA's recipe. Go may write an unusual string or key otherwise, and a usual one alike."""
    given = server_config["spec"]["modelServerConfig"]
    text = yaml.dump({name: value for name, value in given.items() if value}, Dumper=_Dumper)
    digest = hashlib.sha256(f"{salt}{text};gpus={','.join(gpus)}".encode()).digest()
    return f"I{base64.urlsafe_b64encode(digest).decode().rstrip('=')}i"


def instance_notes(
    server_config: Json, gpus: Sequence[str], pooled_port: int = 0, salt: str = ""
) -> dict[str, str]:
    """The annotations that describe a bound launcher's instance, without FMA's prefix."""
    given = server_config["spec"]["modelServerConfig"]
    port = str(pooled_port or given["port"])
    config = {
        "options": f"{given.get('options', '')} --port {port}",
        "gpu_uuids": list(gpus),
        "env_vars": given.get("env_vars"),
        "annotations": {"inference-port": port, "isc-name": server_config["metadata"]["name"]},
    }
    routing = {field: given.get(field) for field in ("labels", "annotations")}
    return {
        "instance-id": instance_id(server_config, gpus, salt),
        "server-port": port,
        "vllm-config": _compact({name: value for name, value in config.items() if value}),
        "isc-routing-metadata": _compact({name: value for name, value in routing.items() if value}),
    }


def signature(ids: Iterable[str], stopped: Container[str] = ()) -> str:
    """What the sidecar writes. An instance is "running" while it loads, serves or sleeps."""
    pairs = [[each, "stopped" if each in stopped else "running"] for each in sorted(ids)]
    return hashlib.sha256(_compact(pairs).encode()).hexdigest()


def choose(
    ready: Mapping[str, Sequence[Instance]], wanted: Instance, max_instances: int
) -> Choice | None:
    """Among idle, Ready launchers. Of those with room, it takes the first."""
    for launcher, held in ready.items():
        if any(each.id == wanted.id for each in held):
            return Choice(launcher)
    choices = [Choice(name, _victims(held, wanted, max_instances)) for name, held in ready.items()]
    if roomy := next((choice for choice in choices if not choice.victims), None):
        return roomy
    return min(choices, key=lambda c: (-len(c.victims), min(map(_age, c.victims))), default=None)


def pool_port(pool: Sequence[int], held: list[Instance], wanted: Instance) -> int:
    """Returns the port of the wanted sleeper, or else the pool's first free one. 0 with no pool."""
    if not pool:
        return 0
    ports = {each.id: each.port for each in held}
    return ports.get(wanted.id) or next((x for x in pool if x not in ports.values()), pool[0])


def _victims(held: Sequence[Instance], wanted: Instance, most: int) -> tuple[Instance, ...]:
    conflicts = [each for each in held if each.port == wanted.port]
    others = sorted((each for each in held if each.port != wanted.port), key=_age)
    return (*conflicts, *others[: max(len(others) + 1 - most, 0)])


def _age(instance: Instance) -> tuple[float, str]:
    return instance.created, instance.id


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
