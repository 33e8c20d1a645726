"""InferenceServerConfigs, which we also call models."""

import hashlib
from collections.abc import Container, Mapping
from functools import cached_property

import msgspec
from msgspec import Struct

from controller.model import annotations as syntax
from controller.model import names
from controller.model.annotations import OptionReader, Syntax, unknown_options
from controller.model.fields import Json, as_map, as_text
from controller.model.instances import Binding
from controller.model.label_selector import Expression, parse_label_selector
from controller.model.names import Ref
from controller.model.schedules import Schedule, read_schedule
from controller.model.vllm_options import DEFAULT_GPU_MEMORY_UTILIZATION, parse_vllm_options
from controller.model.wire import ANYTHING, Encoded, decode_as, split_custom

_SPARES = syntax.whole_number(1000)
_SELECTOR = Syntax(parse_label_selector, 'a label selector such as "pool=a,zone in (x,y)"')


class PreloadOptions(Struct, frozen=True):
    """A model's annotations. None means not given, or given with a bad value."""

    spares: int | None = None
    sleep_memory: int | None = None
    nodes: tuple[Expression, ...] | None = None
    schedule: Schedule | None = None
    scheduled_spares: int | None = None
    errors: tuple[str, ...] = ()
    """A bad value halts its preloading, and keeps its sleepers from being displaced."""
    warnings: tuple[str, ...] = ()

    @property
    def most_declared(self) -> int:
        return max(self.spares or 0, self.scheduled_spares or 0)

    @property
    def is_declared(self) -> bool:
        """Whether it asks for spares at any time, or may have meant to."""
        return bool(self.most_declared or self.errors)

    def declared(self, now: float) -> int | None:
        is_open = self.schedule and self.schedule.is_open(now)
        return self.scheduled_spares if is_open else self.spares


class ServerConfig(Struct, frozen=True, dict=True):
    namespace: str
    name: str
    config: str
    digest: str = ""
    """Of `modelServerConfig`. Server configs that agree on it can use each other's sleepers."""
    options: str = ""
    """The vLLM options that the binder gives its instances, if they are on its own port."""
    uid: str = ""
    server: Json = {}
    """Its `modelServerConfig`, without empty fields."""
    preload: PreloadOptions = PreloadOptions()
    gpus: int = 1
    """How many one instance takes, by its options."""
    gpu_memory_utilization: float = DEFAULT_GPU_MEMORY_UTILIZATION
    has_sleep_mode: bool = True
    """Its options turn vLLM's sleep mode on, or name a file that could."""

    @cached_property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.name)

    @cached_property
    def config_ref(self) -> Ref:
        return Ref(self.namespace, self.config)

    @property
    def port(self) -> int:
        port = self.server.get("port")
        return port if isinstance(port, int) else 0

    def options_on(self, port: int) -> str:
        """Returns the options of an instance on this port."""
        return f"{self.options.rpartition(' ')[0]} {port}"

    def is_served_by(self, binding: Binding, pool: Container[int]) -> bool:
        """Whether the instance has this model's options. They may have been edited since."""
        is_pooled = binding.port in pool or not self.port
        options = self.options_on(binding.port) if is_pooled else self.options
        return options.split() == binding.options.split()


def decode_server_config(encoded: Encoded) -> ServerConfig:
    meta, encoded_spec, _ = split_custom(encoded)
    spec = as_map(decode_as(ANYTHING, encoded_spec), "spec")
    config = as_text(spec.get("launcherConfigName"), "spec.launcherConfigName")
    # Go omits empty fields, so they do not tell two instances apart.
    given = as_map(spec.get("modelServerConfig"), "spec.modelServerConfig")
    server = {field: value for field, value in given.items() if value}
    digest = hashlib.sha256(msgspec.json.encode(server, order="sorted")).hexdigest()[:16]
    options = f"{server.get('options', '')} --port {server.get('port', 0)}"
    preload = _preload_options(meta.annotations)
    vllm = parse_vllm_options(options)._asdict()
    return ServerConfig(*meta.ref, config, digest, options, meta.uid, server, preload, **vllm)


def _preload_options(annotations: Mapping[str, str]) -> PreloadOptions:
    reader = OptionReader(annotations)
    reader.require_together(names.SCHEDULE, names.SCHEDULED_PRELOAD)
    return PreloadOptions(
        reader.read(names.PRELOAD, _SPARES),
        reader.read(names.SLEEP_MEMORY, syntax.SIZE),
        reader.read(names.PRELOAD_NODES, _SELECTOR),
        read_schedule(reader),
        reader.read(names.SCHEDULED_PRELOAD, _SPARES),
        tuple(reader.errors.values()),
        unknown_options(annotations, names.MODEL_OPTIONS),
    )
