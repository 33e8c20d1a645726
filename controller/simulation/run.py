"""One simulation, from an empty fleet to the last start."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from controller.allocation.fit import is_being_emptied
from controller.engine.changes import Lead, Listed
from controller.engine.context import Setup
from controller.model import names
from controller.model.fields import InvalidError, Json
from controller.model.names import Ref
from controller.model.server_configs import ServerConfig
from controller.reporting.rollouts import staging_of
from controller.reporting.spares import survey_spares
from controller.simulation.hardware import Model
from controller.simulation.loads import Arrival, peak
from controller.simulation.requesters import Visit
from controller.simulation.scenario import Scenario
from controller.simulation.scheduler import cards_of, keeps_off
from controller.simulation.virtual_clock import Gauge
from controller.simulation.world import World
from controller.state.gpus import gpu_count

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
    """The part of the fleet's GPU time that preloaders took."""
    out_of_memory: int
    peak_node_memory: int
    longest_excess: float
    """The most seconds for which a GPU or a node stayed past its limit."""
    edited_at: float | None
    """When the live configs got their new image."""
    lacking_spares: dict[Ref, str]
    """Why each model lacks a spare at the end."""
    models: dict[Ref, Model]
    overfull_nodes: int
    peak_gpus: int
    """The most that the arrivals would hold at once, if no start took any time."""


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
        self.on_progress: Callable[[int], None] = lambda starts: None
        """Is called as time passes, with the number of starts since the last call."""
        self._began = began
        self._edited_at: float | None = None
        self.engine.apply(Listed({"": (0, 0)}), self.clock.now)
        self.engine.apply(Lead(), self.clock.now)

    def run_until(self, moment: float) -> None:
        while True:
            self._advance(moment)
            if self.clock.now >= moment:
                return

    def play(self, arrivals: Sequence[Arrival], least_hot: float = 0.0) -> Played:
        """Replays the arrivals, and stops early once the hot share cannot reach `least_hot`."""
        clock, launchers, requesters = self.clock, self.launchers, self.requesters
        self.run_until(self._began)
        for gauge in (launchers.number, launchers.memory, self.preloaders.held):
            gauge.restart()
        if rollout := self.scenario.rollout:
            clock.after(rollout.after, partial(self._roll_out, staged=rollout.staged))
        for arrival in arrivals:
            self.run_until(arrival.time)
            if round(1 - requesters.misses / len(arrivals), 4) < least_hot:
                break
            requesters.arrive(arrival)
            self.on_progress(1)
        patience = _PATIENCE_SECONDS + max(each.duration for each in arrivals)
        unserved, deadline = 0, 0.0
        while requesters.unserved:
            if unserved != requesters.unserved:
                unserved, deadline = requesters.unserved, clock.now + patience
            if clock.now >= deadline:
                break
            self._advance(deadline)
        gpus, visits = sum(map(len, self.scheduler.gpus.values())), requesters.visits.values()
        models = (x for x in self.store.records.values() if isinstance(x, ServerConfig))
        spans = ((x.arrival, x.pod.placement.gpus) for x in visits)
        return Played(
            sorted(visits, key=lambda each: each.arrival.time),
            launchers.number,
            launchers.memory,
            self.preloaders.loaded,
            self.preloaders.held.mean() / gpus,
            launchers.out_of_memory,
            self.hardware.peak_memory,
            self.hardware.longest_excess(),
            self._edited_at,
            self._lacking_spares(),
            {each.ref: self.hardware.model(each.ref, each.options) for each in models},
            len(self.hardware.overfull),
            peak((x.time, x.time + x.duration, size) for x, size in spans),
        )

    def _advance(self, until: float) -> None:
        self.note(self.clock.advance(self.api.send, until))
        self.on_progress(0)

    def _roll_out(self, *, staged: bool) -> None:
        live = [copy.deepcopy(each) for each in self.scenario.configs]
        for item in live:
            container = item["spec"]["podTemplate"]["spec"]["containers"][0]
            container["image"] = f"{container.get('image', '')}-new"
        for item in live if staged else ():
            metadata = item["metadata"]
            notes = metadata.get("annotations", {}) | {names.NEXT_FOR: metadata["name"]}
            name = f"{metadata['name']}-next"
            self.put_config(item | {"metadata": metadata | {"name": name, "annotations": notes}})
        self.clock.after(0, partial(self._promote, live))

    def _promote(self, configs: list[Json]) -> None:
        assert self.engine.leader_loop
        cluster, counts = self.engine.cluster, self.engine.leader_loop.context.counts
        states = [staging_of(cluster, ref, counts) for ref in cluster.configs]
        if not all(each.complete and each.wanted for each in states if each):
            self.clock.after(_PROMOTION_POLL_SECONDS, partial(self._promote, configs))
            return
        self._edited_at = self.clock.now
        for item in configs:
            self.put_config(item)

    def _lacking_spares(self) -> dict[Ref, str]:
        assert self.engine.leader_loop
        room = self.engine.leader_loop.context.allocator.sleepers
        found = survey_spares(room, self.engine.cluster.inventory.server_configs, self.clock.now)
        return {ref: each.why_missing for ref, each in found.items() if each.why_missing}


class Fleet:
    """Tells beforehand whether a requester could ever be scheduled."""

    def __init__(self, scenario: Scenario) -> None:
        self._nodes = [each for each in scenario.fleet() if gpu_count(each)]
        self._requesters = Simulation(replace(scenario, nodes=[]), 0).requesters

    def check(self, model: Ref, gpus: int) -> None:
        """Raises InvalidError if no node takes the requester."""
        placement = self._requesters.placement(model, gpus)
        if placement.gpus > (most := max(map(cards_of, self._nodes))):
            raise InvalidError(
                f"{model.name} needs {placement.gpus} GPUs, and no node has more than {most}"
            )
        large = [each for each in self._nodes if cards_of(each) >= placement.gpus]
        if all(is_being_emptied(each) or keeps_off(each, placement) for each in large):
            why = keeps_off(large[0], placement) or "it is being emptied."
            raise InvalidError(
                f"no node takes a requester of {model.name}; for {large[0].name}: {why} It has the "
                "tolerations and selectors of its workload in the files, or else of its launcher"
            )


def simulate(scenario: Scenario, arrivals: Sequence[Arrival]) -> Played:
    """Runs one simulation. The arrivals must be in order, and there must be at least one."""
    return Simulation(scenario, arrivals[0].time).play(arrivals)
