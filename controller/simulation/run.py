"""One simulation, from an empty fleet to the last start."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import structs

from controller.engine.changes import Lead, Listed
from controller.engine.context import Setup
from controller.engine.engine import Engine
from controller.model import names
from controller.model.accelerators import CLASS_PREFIX
from controller.model.configs import decode_config
from controller.model.devices import DeviceClass, decode_slice
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.nodes import decode_node
from controller.model.population_policies import decode_policy
from controller.model.quantity import UNIT
from controller.model.server_configs import decode_server_config
from controller.reporting.rollouts import staging_of
from controller.reporting.starts import CAUSE, MISSED
from controller.sandbox.objects import resource_slice
from controller.simulation.agenda import Agenda, Gauge
from controller.simulation.api import Api
from controller.simulation.launchers import LauncherPods
from controller.simulation.loads import Arrival
from controller.simulation.preloaders import PreloaderPods
from controller.simulation.requesters import Requesters, Visit
from controller.simulation.scenario import Scenario
from controller.simulation.scheduler import Scheduler

# The pool and the declared spares are in place before the first arrival.
_LEAD_SECONDS = 3600.0
# After the last arrival, a requester that waits this long beyond any other's end is never served.
_PATIENCE_SECONDS = 3600.0
_PROMOTION_POLL_SECONDS = 10.0


class Played(NamedTuple):
    visits: list[Visit]
    launchers: Gauge
    memory: Gauge
    preloads: int
    preloading_share: float
    """Of the fleet's GPU time."""
    out_of_memory: int
    edited_at: float | None
    """When the live configs got their new image."""
    lacking_spares: dict[Ref, str]
    """Why each model lacks a spare at the end."""


class Simulation:
    def __init__(self, scenario: Scenario, began: float) -> None:
        options = replace(
            scenario.options,
            steer_devices=scenario.gpu_order == "dra",
            bound_launcher_budget=False,
            preloader_image="simulated",
        )
        setup = Setup(status_interval=_LEAD_SECONDS, release="simulation", seed=str(scenario.seed))
        self.engine = Engine(options, setup)
        self.agenda = agenda = Agenda(self.engine, began - _LEAD_SECONDS)
        self._scenario, self._began, self._cluster = scenario, began, self.engine.cluster
        self._edited_at: float | None = None
        gpus = self._add_objects()
        self.launchers = launchers = LauncherPods(agenda, times := scenario.times)
        self.scheduler = scheduler = Scheduler(agenda, launchers, gpus, scenario)
        self.requesters = Requesters(agenda, launchers, scheduler, scenario)
        self.preloaders = PreloaderPods(agenda, launchers, scheduler, self.requesters, times)
        self._api = Api(agenda, launchers, self.preloaders, scheduler, times)
        self.engine.apply(Listed({"": (0, 0)}), agenda.now)
        self.engine.apply(Lead(), agenda.now)

    def run_until(self, moment: float) -> None:
        while True:
            self._advance(moment)
            if self.agenda.now >= moment:
                return

    def play(
        self, arrivals: Sequence[Arrival], on_arrival: Callable[[], object] = lambda: None
    ) -> Played:
        agenda, launchers, requesters = self.agenda, self.launchers, self.requesters
        self.run_until(self._began)
        for gauge in (launchers.number, launchers.memory, self.preloaders.held):
            gauge.restart()
        if rollout := self._scenario.rollout:
            agenda.after(rollout.after, partial(self._roll_out, staged=rollout.staged))
        for arrival in arrivals:
            self.run_until(arrival.time)
            requesters.arrive(arrival)
            on_arrival()
        patience = _PATIENCE_SECONDS + max(each.duration for each in arrivals)
        unserved, deadline = 0, 0.0
        while requesters.unserved:
            if unserved != requesters.unserved:
                unserved, deadline = requesters.unserved, agenda.now + patience
            if agenda.now >= deadline:
                break
            self._advance(deadline)
        gpus = sum(map(len, self.scheduler.gpus.values()))
        return Played(
            list(requesters.visits.values()),
            launchers.number,
            launchers.memory,
            self.preloaders.loaded,
            self.preloaders.held.mean() / gpus,
            launchers.out_of_memory,
            self._edited_at,
            self._lacking_spares(),
        )

    def put_config(self, item: Json) -> None:
        config = decode_config(msgspec.json.encode(item))
        self.agenda.change(self._cluster.configs.get(config.meta.ref), config)

    def _advance(self, until: float) -> None:
        for event in self.agenda.advance(self._api.send, until):
            if event.reason == MISSED and event.labels:
                self.requesters.visits[event.identity].cause = event.labels[CAUSE]

    def _add_objects(self) -> dict[str, int]:
        """Returns how many GPUs each node has."""
        scenario, options, encode = self._scenario, self._cluster.options, msgspec.json.encode
        add, gpus = partial(self.agenda.change, None), gpus_by_node(scenario)
        for item in scenario.nodes:
            add(decode_node(encode(item), options.accelerators))
        for name, count in gpus.items() if options.steer_devices else ():
            if devices := decode_slice(encode(resource_slice(name, count))):
                add(devices)
        for item in scenario.configs:
            self.put_config(item)
        for item in copy.deepcopy(scenario.policies):
            if scenario.selects_any_node:
                item["spec"]["enhancedNodeSelector"] = {"labelSelector": {}}
            add(decode_policy(encode(item), options.accelerators, options.max_launchers_per_node))
        models = [decode_server_config(encode(item)) for item in scenario.models]
        for model in models:
            anywhere = structs.replace(model, preload=structs.replace(model.preload, nodes=None))
            add(anywhere if scenario.selects_any_node else model)
        for ref in (None, *(each.ref for each in models)) if options.steer_devices else ():
            add(DeviceClass(".".join(ref or ["uncrowded"]), 0, ("false",), ref))
        return gpus

    def _roll_out(self, *, staged: bool) -> None:
        live = [copy.deepcopy(each) for each in self._scenario.configs]
        for item in live:
            item["spec"]["podTemplate"]["spec"]["containers"][0]["image"] += "-new"
        for item in live if staged else ():
            metadata = item["metadata"]
            notes = metadata.get("annotations", {}) | {names.NEXT_FOR: metadata["name"]}
            name = f"{metadata['name']}-next"
            self.put_config(item | {"metadata": metadata | {"name": name, "annotations": notes}})
        self.agenda.after(0, partial(self._promote, live))

    def _promote(self, configs: list[Json]) -> None:
        assert self.engine.term
        cluster, counts = self._cluster, self.engine.term.context.counts
        states = [staging_of(cluster, ref, counts) for ref in cluster.configs]
        if not all(each.complete and each.wanted for each in states if each):
            self.agenda.after(_PROMOTION_POLL_SECONDS, partial(self._promote, configs))
            return
        self._edited_at = self.agenda.now
        for item in configs:
            self.put_config(item)

    def _lacking_spares(self) -> dict[Ref, str]:
        assert self.engine.term
        allocator = self.engine.term.context.allocator
        wishes, held = allocator.stock.wishes, allocator.stock.held
        short = (ref for ref in sorted(wishes) if held[ref] < wishes[ref].spares)
        return {ref: allocator.dispatcher.why_short(wishes[ref], self.agenda.now) for ref in short}


def gpus_by_node(scenario: Scenario) -> dict[str, int]:
    nodes = (
        decode_node(msgspec.json.encode(x), scenario.options.accelerators) for x in scenario.nodes
    )
    return {each.name: each.allocatable.get(CLASS_PREFIX + "gpu", 0) // UNIT for each in nodes}


def simulate(
    scenario: Scenario, arrivals: Sequence[Arrival], on_arrival: Callable[[], object] = lambda: None
) -> Played:
    """The arrivals are in order, and there is at least one."""
    return Simulation(scenario, arrivals[0].time).play(arrivals, on_arrival)
