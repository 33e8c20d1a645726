"""Finds what `simulate` can learn about models and DRA among the objects in its files."""

from typing import TypeVar

import msgspec
from msgspec import structs

from controller.cli.files.manifests import blaming
from controller.cli.steering.templates import requester_templates
from controller.model import names
from controller.model.annotations import DURATION, read_option
from controller.model.devices import decode_slice
from controller.model.fields import Json, as_map, invalid
from controller.model.placements import Placement
from controller.model.quantity import MIB
from controller.model.server_configs import ServerConfig
from controller.runtime.leader.history_store import LABELS, packed_in
from controller.simulation.scenario import Traits
from controller.simulation.scheduler import placement_in
from controller.state import saved
from controller.state.model_facts import NO_FACTS, ModelFacts
from controller.state.options import Options

T = TypeVar("T")
_PREFIX = f"simulate.{names.OURS}"
"""The controller does not read these annotations."""
_TIMES = (f"{_PREFIX}load-time", f"{_PREFIX}wake-time")


class Exports:
    def __init__(self, objects: list[tuple[str, Json]]) -> None:
        self.options = Options()
        """The controller's, if its history is among the objects."""
        self.slices: list[Json] = []
        self._has_claims = False
        # Files often name no namespace, so it only tells entries with one key apart.
        self._facts: dict[str, dict[str, ModelFacts]] = {}  # by digest, then by namespace
        self._last: dict[str, dict[str, Placement]] = {}  # by model, then by namespace
        self._written: dict[str, dict[str, Placement]] = {}
        for origin, item in objects:
            with blaming(origin):
                self._read(item)

    @property
    def uses_dra(self) -> bool:
        return bool(self.slices) or self._has_claims or self.options.steer_devices

    def traits(self, model: ServerConfig, annotations: dict[str, str]) -> Traits:
        """Returns a model's size, times and placement. Files outrank the history, but for size."""
        for name in annotations:
            if name.startswith(_PREFIX) and name not in _TIMES:
                raise invalid("metadata.annotations", name, f"is not {' or '.join(_TIMES)}")
        load, wake = (read_option(annotations, name, DURATION) for name in _TIMES)
        facts = _in(self._facts.get(model.digest, {}), model.namespace) or NO_FACTS
        last = _in(self._last.get(model.name, {}), model.namespace)
        last = last and structs.replace(last, gpus=facts.gpus)
        return Traits(
            _size(model, facts),
            (facts.load_seconds or None) if load is None else load,
            wake,
            placement=_in(self._written.get(model.name, {}), model.namespace) or last,
        )

    def _read(self, item: Json) -> None:
        metadata = as_map(item.get("metadata"), "metadata")
        if item["kind"] == "ResourceSlice":
            if decode_slice(msgspec.json.encode(item)):
                self.slices.append(item)
        elif item["kind"] == "DeviceClass":
            self._has_claims |= names.ASLEEP in as_map(metadata.get("annotations"), "annotations")
        elif item["kind"] == "ConfigMap":
            if LABELS.items() <= as_map(metadata.get("labels"), "metadata.labels").items():
                self._read_history(saved.decode(packed_in(item)))
        else:
            for model, template in requester_templates(item):
                namespace = str(metadata.get("namespace") or "")
                self._written.setdefault(model, {})[namespace] = placement_in(template)
                self._has_claims |= bool(template["spec"].get("resourceClaims"))

    def _read_history(self, history: saved.Saved) -> None:
        self.options = Options.from_shared(history.settings)
        for namespace, configs in history.configs.items():
            for entry in configs.values():
                for digest, facts in entry.preloading.facts.items() if entry.preloading else ():
                    self._facts.setdefault(digest, {})[namespace] = facts
                for model, usage in entry.usage.items():
                    if usage.placement:
                        self._last.setdefault(model, {})[namespace] = usage.placement


def _size(model: ServerConfig, facts: ModelFacts) -> int:
    """Returns the measured size, else a credible declared one, else the log's bound, else 0."""
    declared = model.preload.sleep_memory or 0
    least, most = facts.size_bounds(model.gpus)
    return facts.measured_mebibytes * MIB or (most if declared < least else declared)


def _in(by_namespace: dict[str, T], namespace: str) -> T | None:
    """Returns the namespace's own entry. A model with no namespace takes the only one."""
    if namespace == "default" and len(by_namespace) == 1:
        return next(iter(by_namespace.values()))
    return by_namespace.get(namespace) or by_namespace.get("")
