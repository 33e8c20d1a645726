"""An in-memory cluster with all that acts in it, and the engine that it runs."""

import copy
from dataclasses import replace

import msgspec
from msgspec import structs

from controller.engine.context import Setup
from controller.engine.engine import Engine
from controller.model.configs import decode_config
from controller.model.devices import DeviceClass, decode_slice
from controller.model.fields import Json
from controller.model.nodes import Node
from controller.model.population_policies import decode_policy
from controller.model.server_configs import ServerConfig, decode_server_config
from controller.planning.events import EventRecord
from controller.reporting.starts import CAUSE, MISSED
from controller.sandbox.objects import resource_slice
from controller.simulation.api import Api
from controller.simulation.hardware import Hardware, gpu_mebibytes
from controller.simulation.launchers import LauncherPods
from controller.simulation.preloaders import PreloaderPods
from controller.simulation.requesters import Requesters
from controller.simulation.scenario import Scenario
from controller.simulation.scheduler import Scheduler, cards_of
from controller.simulation.store import Store
from controller.simulation.virtual_clock import VirtualClock


def _stored(item: Json) -> bytes:
    """Encodes an object, with a UID if it has none."""
    metadata = item["metadata"]
    return msgspec.json.encode(item | {"metadata": {"uid": metadata["name"]} | metadata})


class World:
    def __init__(self, scenario: Scenario, setup: Setup, now: float) -> None:
        """Stores the scenario's objects. The engine has seen them, and does not lead yet."""
        self.scenario, self.has_dra = scenario, scenario.gpu_order == "dra"
        options = replace(scenario.options, steer_devices=self.has_dra, preloader_image="simulated")
        self.clock = VirtualClock(Engine(options, setup), now)
        self.store = store = Store(self.clock)
        self.api = Api(store, scenario.times.label_lag)
        self.hardware = hardware = Hardware(store, scenario)
        self.scheduler = scheduler = Scheduler(store, scenario)
        self.launchers = launchers = LauncherPods(
            store, hardware, any_node=scenario.selects_any_node
        )
        self.requesters = Requesters(store, launchers, scheduler, scenario)
        self.preloaders = PreloaderPods(store, launchers, scheduler, self.requesters, hardware)
        self.api.measure = launchers.measure
        self._add_objects()

    @property
    def engine(self) -> Engine:
        return self.clock.engine

    def note(self, events: list[EventRecord]) -> None:
        """Gives each start that was not hot the cause that the controller found."""
        for event in events:
            visit = self.requesters.visits.get(event.identity)
            if event.reason == MISSED and event.labels and visit:
                visit.cause = event.labels[CAUSE]

    def put_node(self, node: Node) -> None:
        self.store.put(node)
        memory = f"{gpu_mebibytes(node)}Mi"
        devices = self.has_dra and resource_slice(node.name, cards_of(node), memory=memory)
        if devices and (record := decode_slice(msgspec.json.encode(devices))):
            self.store.put(record)

    def put_config(self, item: Json) -> None:
        self.store.put(decode_config(_stored(item)))

    def put_model(self, model: ServerConfig) -> None:
        self.store.put(model)
        for ref in (None, model.ref) if self.has_dra else ():
            if not self.store.get(DeviceClass, "", name := ".".join(ref or ["uncrowded"])):
                self.store.put(DeviceClass(name, 0, ("false",), ref))

    def _add_objects(self) -> None:
        scenario, options = self.scenario, self.scenario.options
        for node in scenario.fleet():
            self.put_node(node)
        for item in scenario.configs:
            self.put_config(item)
        for item in copy.deepcopy(scenario.policies):
            if scenario.selects_any_node:
                item["spec"]["enhancedNodeSelector"] = {"labelSelector": {}}
            most = options.max_launchers_per_node
            self.store.put(decode_policy(_stored(item), options.accelerators, most))
        for model in (decode_server_config(_stored(item)) for item in scenario.models):
            anywhere = structs.replace(model, preload=structs.replace(model.preload, nodes=None))
            self.put_model(anywhere if scenario.selects_any_node else model)
