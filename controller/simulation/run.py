"""One simulation, from an empty fleet to the last start."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from controller.engine.changes import Lead, Listed
from controller.engine.context import Setup
from controller.model import names
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.nodes import decode_node
from controller.reporting.rollouts import staging_of
from controller.reporting.spares import survey_spares
from controller.simulation.agenda import Gauge
from controller.simulation.loads import Arrival
from controller.simulation.requesters import Visit
from controller.simulation.scenario import Scenario
from controller.simulation.scheduler import gpus_of
from controller.simulation.world import World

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
    peak_node_memory: int
    longest_excess: float
    """The most seconds for which a GPU or a node stayed past its limit."""
    edited_at: float | None
    """When the live configs got their new image."""
    lacking_spares: dict[Ref, str]
    """Why each model lacks a spare at the end."""


class Simulation(World):
    def __init__(self, scenario: Scenario, began: float) -> None:
        options = replace(scenario.options, bound_launcher_budget=False)
        setup = Setup(
            status_interval=math.inf,
            node_pods_interval=math.inf,
            release="simulation",
            seed=str(scenario.seed),
        )
        super().__init__(replace(scenario, options=options), setup, began - _LEAD_SECONDS)
        self._began = began
        self._edited_at: float | None = None
        self.engine.apply(Listed({"": (0, 0)}), self.agenda.now)
        self.engine.apply(Lead(), self.agenda.now)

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
        if rollout := self.scenario.rollout:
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
            sorted(requesters.visits.values(), key=lambda each: each.arrival.time),
            launchers.number,
            launchers.memory,
            self.preloaders.loaded,
            self.preloaders.held.mean() / gpus,
            launchers.out_of_memory,
            self.hardware.peak_memory,
            self.hardware.longest_excess(),
            self._edited_at,
            self._lacking_spares(),
        )

    def _advance(self, until: float) -> None:
        self.note(self.agenda.advance(self.api.send, until))

    def _roll_out(self, *, staged: bool) -> None:
        live = [copy.deepcopy(each) for each in self.scenario.configs]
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
        cluster, counts = self.engine.cluster, self.engine.term.context.counts
        states = [staging_of(cluster, ref, counts) for ref in cluster.configs]
        if not all(each.complete and each.wanted for each in states if each):
            self.agenda.after(_PROMOTION_POLL_SECONDS, partial(self._promote, configs))
            return
        self._edited_at = self.agenda.now
        for item in configs:
            self.put_config(item)

    def _lacking_spares(self) -> dict[Ref, str]:
        assert self.engine.term
        room, models = self.engine.term.context.allocator.sleepers, self.engine.cluster.inventory
        found = survey_spares(room, models.server_configs, self.agenda.now)
        return {ref: each.why_missing for ref, each in found.items() if each.why_missing}


def gpus_by_node(scenario: Scenario) -> dict[str, int]:
    nodes = (
        decode_node(msgspec.json.encode(x), scenario.options.accelerators) for x in scenario.nodes
    )
    return {each.name: gpus_of(each) for each in nodes}


def simulate(
    scenario: Scenario, arrivals: Sequence[Arrival], on_arrival: Callable[[], object] = lambda: None
) -> Played:
    """The arrivals are in order, and there is at least one."""
    return Simulation(scenario, arrivals[0].time).play(arrivals, on_arrival)
