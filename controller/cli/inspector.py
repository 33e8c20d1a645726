"""Runs the controller's engine on what can be read from the cluster. It writes nothing."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from cache.client import Client
from cache.clock import Clock
from cache.credentials import Credentials, CredentialsError
from cache.errors import ApiError
from cache.informer import Informer, Tuning
from cache.resources import PODS, Resource
from controller.allocation.preloading.pool import EMPTY_LAUNCHERS, PoolId, launchers_of
from controller.allocation.sleeper_room import SleeperRoom
from controller.cli.admission_policies import admission_policies
from controller.cli.connection import home_namespace, namespaces_from, source_from
from controller.cli.errors import BadInput, Failure, warn
from controller.cli.flags import without_defaults
from controller.cli.leader_state import LeaderState, read_leader_state
from controller.cli.output import some
from controller.cli.shared_flags import given_fields
from controller.engine.changes import AssumedDryRun, Change, Lead
from controller.engine.context import Setup
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.engine.leader_loop import LeaderLoop
from controller.model import names
from controller.model.fields import show
from controller.model.names import Key, Ref
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.planning.actions import Delete
from controller.planning.plans import Decision
from controller.reporting.counts import CountIndex
from controller.reporting.readiness import Assessment, assess, pool_is_ready
from controller.reporting.spelling import did_you_mean
from controller.runtime.client_identity import user_agent
from controller.runtime.kinds import BUDGETS, LIMIT_RANGES, QUOTAS, RESOURCE_CLAIMS
from controller.runtime.server_clock import ServerClock
from controller.runtime.settings import ALL_NAMESPACES
from controller.runtime.telemetry.health import Health
from controller.runtime.telemetry.logs import silence_logs
from controller.runtime.watches import Caches
from controller.runtime.writers.replies import admitted_in
from controller.state.node_state import NodeState, budget_of, node_state
from controller.state.options import Options
from controller.state.revisions import DryRun, DryRunResult

_NAMESPACES = Resource("v1", "namespaces", namespaced=False)
_DISPENSABLE = (BUDGETS, LIMIT_RANGES, QUOTAS, RESOURCE_CLAIMS)
# Each list that is under way needs a connection, and each namespace has several kinds.
_LISTS_AT_ONCE = 16


class Inspector:
    def __init__(
        self,
        client: Client,
        namespaces: tuple[str, ...],
        home: str,
        values: dict[str, Any],
        leader: LeaderState | None = None,
        neighbours: tuple[str, ...] = (),
    ) -> None:
        """`values` are the command's flags. Where they say nothing, the leader's options hold.

        `neighbours` are namespaces to read as well, and not to show.
        """
        self.client, self.namespaces = client, namespaces
        self.home = home
        """The namespace of an object that names none."""
        self.titled_among = namespaces
        """The namespaces of the whole report. With several, a title names its namespace."""
        self.leader = leader or LeaderState({})
        self.clock = ServerClock(Clock(), client)
        self._given = given_fields(Options, without_defaults(values))
        options = replace(self.leader.options(), **self._given)
        read = tuple(dict.fromkeys((*namespaces, *neighbours)))
        self.engine = Engine(options, Setup(ALL_NAMESPACES if "" in read else read))
        self.cluster = self.engine.cluster
        self.caches = Caches(client, self.engine, Tuning(), self.clock, Health(self.clock))
        self.decisions: dict[Key, Decision] = {}
        """The plan of each key, in order, from the last `decide`."""
        self.absent_namespaces: list[str] = []
        self.namespace_doubts: dict[str, str] = {}
        """Why we cannot tell whether an empty namespace exists."""
        self.has_steering_api = True
        self._values = values

    async def read(self) -> None:
        """Lists everything once, and starts the engine as a new leader would."""
        slots = asyncio.Semaphore(_LISTS_AT_ONCE)
        outcomes = await asyncio.gather(*(self._list(x, slots) for x in self.caches.informers))
        if failure := next(filter(None, outcomes), None):
            raise Failure(failure)
        await self._look_up_empty_namespaces()
        self.has_steering_api = await admission_policies(self.client, "mutating", "") is not None
        await self.start()

    async def reread_leader(self) -> None:
        """Reads the leader's history again. Call `start` afterwards."""
        self.leader = await leader_state_from(self.client, self.namespaces, self._values)

    def has_outdated_options(self) -> bool:
        """Whether `reread_leader` has found a leader that decides by other options than ours."""
        theirs = replace(self.leader.options(), **self._given).shared_with_commands()
        return bool(self.leader.histories) and theirs != self.cluster.options.shared_with_commands()

    async def start(self) -> None:
        """Decides afresh, from the histories that were last read."""
        in_use = {ref.namespace for ref in (*self.cluster.configs, *self.cluster.policies)}
        histories = {name: self.leader.history_for(name) for name in in_use}
        lead = Lead({name: each for name, each in histories.items() if each}, preview=True)
        self.engine.apply(lead, self.clock.now())
        await self.assume_dry_runs()
        if lead.histories:
            self._assume_empty_launchers_are_reserved()

    @property
    def leader_loop(self) -> LeaderLoop:
        assert self.engine.leader_loop
        return self.engine.leader_loop

    @property
    def counts(self) -> CountIndex:
        """The launcher counts from the last `decide`."""
        return self.leader_loop.context.counts

    @property
    def room(self) -> SleeperRoom:
        return self.leader_loop.context.allocator.sleepers

    def node_states(self) -> list[NodeState]:
        """Returns the nodes that have or want launchers of ours. Call `decide` first."""
        nodes = self.cluster.types.nodes
        return [self.node_state(x) for x in sorted({x.node for x in self.decisions} & nodes.keys())]

    def node_state(self, name: str) -> NodeState:
        known = self.room.index.states.get(name)
        return known or node_state(self.cluster, self.cluster.types.nodes[name])

    def is_whole(self) -> bool:
        """Whether every list is complete. Until then, the results of `decide` mean nothing."""
        return self.cluster.listed == set(self.cluster.served)

    def apply(self, change: Change) -> None:
        self.engine.apply(change, self.clock.now())

    async def assume_dry_runs(self) -> None:
        """Assumes that each untried template passes its dry run, as a command may not create."""
        cluster = self.cluster
        for config, revision in list(cluster.revisions.items()):
            if revision.untried and self.leader_loop.synced(config[0]):
                accepted = structs.replace(revision.dry_run, verdict=DryRunResult.ACCEPTED)
                dry_run = await self._admitted(config) or accepted
                if cluster.revisions.get(config) is revision:
                    self.apply(AssumedDryRun(config, dry_run))

    def decide(self) -> dict[Key, Decision]:
        """Runs the engine until it is idle, and returns the plan of every key."""
        run_until_idle(self.engine, now := self.clock.now(), raises=False)
        decision = self.leader_loop.launchers.decision
        keys = (key for key in self.cluster.keys() if self.shows(key.namespace))  # noqa: SIM118
        self.decisions = {key: decision(key, now) for key in sorted(keys)}
        return self.decisions

    def assessments(self) -> list[Assessment]:
        """Returns what the controller would put in each status. Call `decide` first."""
        return list(assess(self.cluster, self.counts, self.namespaces_in_use(), self.clock.now()))

    def namespaces_in_use(self) -> set[str]:
        return {
            ref.namespace for ref in self.shown((*self.cluster.configs, *self.cluster.policies))
        }

    def shows(self, namespace: str) -> bool:
        return self.namespaces == ALL_NAMESPACES or namespace in self.namespaces

    def shown(self, refs: Iterable[Ref]) -> list[Ref]:
        return sorted(ref for ref in refs if self.shows(ref.namespace))

    def find(self, kind: str, name: str, among: Iterable[Ref]) -> Ref:
        """Returns the one shown object that has this name. Raises BadInput for none or several."""
        shown = self.shown(among)
        if not (found := [ref for ref in shown if ref.name == name]):
            where = ", ".join(self.namespaces) or "any namespace"
            hint = did_you_mean(name, (ref.name for ref in shown))
            raise BadInput(f"there is no {kind} named {show(name)} in {where}{hint}")
        if len(found) > 1:
            where = some([ref.namespace for ref in found])
            raise BadInput(f"{kind} {name} is in {where}; choose one with -n")
        return found[0]

    def models(self) -> list[ServerConfig]:
        models = self.cluster.inventory.server_configs
        return [models[ref] for ref in self.shown(models)]

    def requesters(self) -> list[Requester]:
        """Returns the shown requesters that are scheduled."""
        occupancy = self.cluster.occupancy
        on_nodes = (each for node in occupancy.nodes() for each in occupancy.requesters_on(node))
        return [each for each in on_nodes if self.shows(each.namespace)]

    def neighbours(self) -> tuple[str, ...]:
        """Returns the leader's other namespaces, if they share a budget or the sleepers' room."""
        cluster, histories = self.cluster, self.leader.histories.values()
        shares_room = cluster.inventory.server_configs and any(
            entry.preloading
            for history in histories
            for namespace, configs in history.configs.items()
            if not self.shows(namespace)
            for entry in configs.values()
        )
        if not shares_room and all(
            budget_of(cluster, node) is None for node in cluster.types.nodes.values()
        ):
            return ()
        return tuple(sorted({x for each in histories for x in each.served if not self.shows(x)}))

    def decision(self, key: Key) -> Decision:
        """Returns any key's plan, even if it wants and has nothing. Call `decide` first."""
        return self.decisions.get(key) or self.leader_loop.launchers.decision(key, self.clock.now())

    def is_ready(self) -> bool:
        return pool_is_ready(
            self.assessments(), map(self.counts.of_config, self.shown(self.counts.configs()))
        )

    def policy_errors(self) -> list[str]:
        return [
            f"policy {self.title(*ref)} is invalid: {error}"
            for ref in self.shown(self.cluster.policies)
            for error in self.cluster.policy_errors(ref)
        ]

    def title(self, namespace: str, name: str) -> str:
        return names.title((namespace, name), self.titled_among)

    def _assume_empty_launchers_are_reserved(self) -> None:
        """Reserves surplus empty launchers for the missing spares, so that no delete is shown.

        The leader would have deleted them already, unless a load was waiting for them.
        """
        run_until_idle(self.engine, now := self.clock.now(), raises=False)
        index = self.room.index
        short = {
            (x.model.config_ref, x.staged) for x in index.desired.values() if index.is_short(x)
        }
        for config, staged in short:
            for node in index.nodes.get(config, ()):
                pool = PoolId(Key(config.namespace, node, config.name), staged)
                idle = launchers_of(index.states[node], pool)
                empties = [x.pod for x in idle if x.is_empty and not x.pod.preloader]
                if len(empties) <= min(EMPTY_LAUNCHERS, index.states[node].gpus.free):
                    continue
                actions = self.leader_loop.launchers.decision(pool.key, now).plan.actions
                if any(isinstance(x, Delete) and x.launcher in empties for x in actions):
                    self.room.pools.reserved[pool] = len(empties)
                    self.room.queue.touched.add(node)

    async def _list(self, informer: Informer[Any], slots: asyncio.Semaphore) -> str:
        """Fills an informer's store, and returns why a kind that is needed cannot be listed."""
        try:
            async with slots:
                await informer.list()
        except ApiError as error:
            informer.note_failure(error)
            is_needed = informer in self.caches.required or error.status not in (403, 404)
            if (
                is_needed
                and not informer.scope.selector
                and informer.scope.resource not in _DISPENSABLE
            ):
                return error.advice(informer.scope.resource)
        return ""

    async def _look_up_empty_namespaces(self) -> None:
        """Checks that each empty namespace exists, as a list in a missing one succeeds too."""
        for name in sorted({*self.namespaces} - {"", *self.namespaces_in_use()}):
            try:
                await self.client.request("GET", _NAMESPACES.path(name=name))
            except ApiError as error:
                if error.status == 404:
                    self.absent_namespaces.append(name)
                else:
                    self.namespace_doubts[name] = error.advice(_NAMESPACES)

    async def _admitted(self, config: Ref) -> DryRun | None:
        """Returns what admission did to an existing launcher of the config's template."""
        occupancy, digest = self.cluster.occupancy, self.cluster.revisions[config].hash
        live = self.cluster.templates.live_of(config)
        keys = (Key(live[0], node, live[1]) for node in occupancy.nodes_with(live, digest))
        current = (x for key in keys for x in occupancy.launchers(key) if x.template_hash == digest)
        if launcher := next(current, None):
            with suppress(ApiError):
                reply = await self.client.request("GET", PODS.path(config[0], launcher.name))
                return admitted_in(reply, launcher.requests)
        return None


async def leader_state_from(
    client: Client, namespaces: tuple[str, ...], values: dict[str, Any]
) -> LeaderState:
    where = (values.get(flag) or "" for flag in ("lease_namespace", "lease_name"))
    return await read_leader_state(client, namespaces, *where)


@asynccontextmanager
async def inspecting(
    values: dict[str, Any], widen: Callable[[str], tuple[str, ...]] | None = None
) -> AsyncIterator[Inspector]:
    """Connects to the cluster, and yields an inspector that has read it.

    If no flag names a namespace, `widen` turns the default one into those to read.
    """
    silence_logs()
    source = source_from(values)
    try:
        credentials = await Credentials.load(source)
        home = home_namespace(source, credentials)
        namespaces = namespaces_from(values, home)
        if widen and not values["namespace"] and not values["all_namespaces"]:
            namespaces = widen(home)
        async with Client(credentials, user_agent()) as client:
            leader = await leader_state_from(client, namespaces, values)
            default = (values["namespace"] or (home,))[0]
            inspector = Inspector(client, namespaces, default, values, leader)
            await inspector.read()
            if neighbours := inspector.neighbours():
                wider = Inspector(client, namespaces, default, values, leader, neighbours)
                try:
                    await wider.read()
                    inspector = wider
                except Failure as error:
                    warn(f"other namespaces share the nodes' memory, and are left out: {error}")
            yield inspector
    except CredentialsError as error:
        raise BadInput(str(error)) from None
