"""LauncherConfigs."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from controller.model import annotations as syntax
from controller.model import names
from controller.model.annotations import Amount, OptionReader, Syntax, unknown_options
from controller.model.fields import InvalidError, Json, as_list, as_map, invalid
from controller.model.preloads import LAUNCHER_PORT
from controller.model.wire import ANYTHING, Encoded, Metadata, decode_as, split_custom


class ConfigOptions(Struct, frozen=True):
    """A config's annotations. None means not given, or given with a bad value."""

    steer: bool | None = None
    keep_alive: float | None = None
    next_for: str | None = None
    max_surge: Amount | None = None
    paused: bool | None = None
    rollback_window: float | None = None
    allow_scale_down: bool | None = None
    preloads: bool | None = None
    """Whether it keeps one spare of each of its models that declares none."""
    max_sleepers_per_gpu: int | None = None
    errors: Mapping[str, str] = {}
    """By annotation. A bad value halts its feature, and nothing is deleted for it."""
    warnings: tuple[str, ...] = ()

    @property
    def is_next(self) -> bool:
        """Whether the config holds another's next template, and so has no launchers of its own."""
        return self.next_for is not None or names.NEXT_FOR in self.errors

    @property
    def is_steered(self) -> bool:
        return self.steer is not False and names.STEER not in self.errors


NO_OPTIONS = ConfigOptions()
_AUTO = Syntax(lambda text: bool(("auto",).index(text) + 1), '"auto"; a number belongs on a model')


class Config(Struct, frozen=True):
    meta: Metadata
    status: Json
    pod_template: Any = None
    """As stored. Building the launcher checks it."""
    error: str = ""
    options: ConfigOptions = NO_OPTIONS
    max_instances: int = 1
    ports: tuple[int, ...] = ()
    """Its `inferencePorts`: the pool from which a binder of v0.8 takes its models' ports."""


def decode_config(encoded: Encoded) -> Config:
    meta, spec, status = split_custom(encoded)
    options = _options(meta.annotations)
    try:
        given = as_map(decode_as(ANYTHING, spec), "spec")
    except InvalidError as error:
        return Config(meta, status, error=str(error), options=options)
    most = given.get("maxInstances")
    instances = max(most, 1) if isinstance(most, int) else 1
    pool = given.get("inferencePorts")
    ports = tuple(filter(_is_model_port, pool)) if isinstance(pool, list) else ()
    return Config(meta, status, given.get("podTemplate"), "", options, instances, ports)


def check_port_pool(spec: Json) -> None:
    """Raises InvalidError for `inferencePorts` that the CRD would refuse."""
    path, pool, most = "spec.inferencePorts", spec.get("inferencePorts"), spec.get("maxInstances")
    if pool is None:
        return
    for port in as_list(pool, path):
        if not _is_model_port(port):
            problem = f"is not a port from 1 to 65535 other than the launcher's {LAUNCHER_PORT}"
            raise invalid(path, port, problem)
    if len(set(pool)) < len(pool):
        raise invalid(path, pool, "has a port twice")
    if len(pool) < (most or 1):
        raise invalid(path, pool, "has fewer ports than spec.maxInstances")


def _is_model_port(port: object) -> bool:
    return type(port) is int and 1 <= port <= 65535 and port != LAUNCHER_PORT


def _options(annotations: Mapping[str, str]) -> ConfigOptions:
    reader = OptionReader(annotations)
    return ConfigOptions(
        steer=reader.read(names.STEER, syntax.SWITCH),
        keep_alive=reader.read(names.KEEP_ALIVE, syntax.DURATION),
        next_for=reader.read(names.NEXT_FOR, syntax.OBJECT_NAME),
        max_surge=reader.read(names.MAX_SURGE, syntax.SURGE),
        paused=reader.read(names.PAUSED, syntax.SWITCH),
        rollback_window=reader.read(names.ROLLBACK_WINDOW, syntax.DURATION),
        allow_scale_down=reader.read(names.ALLOW_SCALE_DOWN, syntax.SWITCH),
        preloads=reader.read(names.PRELOAD, _AUTO),
        max_sleepers_per_gpu=reader.read(names.MAX_SLEEPERS_PER_GPU, syntax.whole_number(64, 1)),
        errors=reader.errors,
        warnings=unknown_options(annotations, names.CONFIG_OPTIONS),
    )
