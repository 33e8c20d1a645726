"""The informers, feeding one Fleet. They run on leader and standby alike."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
import msgspec

from cache.client import Client
from cache.clock import Clock
from cache.informer import Informer, Scope, Tuning
from cache.resources import NODES, PODS
from cache.store import Store
from controller.model import names
from controller.model.configs import Config, decode_config, decode_server_config
from controller.model.groups import Group, decode_group
from controller.model.names import Key
from controller.model.nodes import Node, decode_node
from controller.model.pods import Launcher, Requester, decode_pod
from controller.model.policies import Policy, decode_policy
from controller.planning.fleet import Fleet, Pod
from controller.planning.node_types import Ref
from controller.planning.options import Options
from controller.runtime.health import Health
from controller.runtime.kinds import CONFIGS, POD_GROUPS, POLICIES, SERVER_CONFIGS
from controller.runtime.queue import Priority

R = TypeVar("R")
Marks = Mapping[str, int]
"""For each informer, the version of the last change that it has seen."""

# Normally a standby has seen it all before the Lease is free. If not by now, its watch lags.
_CATCH_UP_SECONDS = 0.3
# On most clusters PodGroups will never exist, and asking often would only fill the audit log.
_UNNEEDED_GROUPS_RETRY = 600.0
# A requester waits on Pod events. Nothing is that urgent about a Node.
_NODE_GATHER = 0.25
_POD_GATHER = 0.05


class Listener(Protocol):
    def keys_changed(self, keys: set[Key], priority: Priority) -> None: ...
    def config_changed(self, config: Ref) -> None: ...
    def statuses_changed(self, namespace: str | None) -> None: ...
    def caches_changed(self) -> None: ...


@dataclass(frozen=True)
class _Namespace:
    pods: Informer[Pod]
    groups: Informer[Group]
    required: tuple[Informer[Any], ...]


class Caches:
    def __init__(
        self,
        client: Client,
        namespaces: tuple[str, ...],
        options: Options,
        tuning: Tuning,
        clock: Clock,
        health: Health,
    ) -> None:
        self.fleet = Fleet(options)
        self.listener: Listener | None = None
        self.informers: list[Informer[Any]] = []
        self._client, self._tuning, self._clock, self._health = client, tuning, clock, health
        self._state_changed = asyncio.Event()
        decode = partial(decode_node, accelerators=options.accelerators)
        self._nodes = self._informer(Scope(NODES, gather=_NODE_GATHER), decode, self._on_node)
        self._namespaces = {namespace: self._watch(namespace) for namespace in namespaces}

    @property
    def required(self) -> list[Informer[Any]]:
        return [each for each in self.informers if each.scope.resource != POD_GROUPS]

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            for informer in self.informers:
                tasks.start_soon(informer.run, name=f"watch {informer.scope}")

    def usable(self, namespace: str) -> bool:
        """No decision is made from a list that is partial, failed or half swapped in."""
        return all(informer.complete for informer in self._of(namespace).required)

    async def wait_until_any_usable(self) -> None:
        while not any(map(self.usable, self._namespaces)):
            self._state_changed.clear()
            await self._state_changed.wait()

    def versions(self, namespace: str) -> tuple[int, int]:
        """How far the Pod and PodGroup caches have come."""
        informers = self._of(namespace)
        return informers.pods.version, informers.groups.version

    def marks(self) -> Marks:
        return {str(informer.scope): informer.changed_version for informer in self.informers}

    async def catch_up(self, marks: Marks) -> None:
        """Afterwards a usable cache knows all that the last leader knew or did."""

        def behind() -> list[Informer[Any]]:
            return [i for i in self.informers if i.version < marks.get(str(i.scope), math.inf)]

        with anyio.move_on_after(_CATCH_UP_SECONDS):
            while marks and behind():
                await anyio.sleep(0.005)
        for informer in behind():
            informer.relist()

    def _of(self, namespace: str) -> _Namespace:
        return self._namespaces.get(namespace) or self._namespaces[""]

    def _watch(self, namespace: str) -> _Namespace:
        options = self.fleet.options
        policy = partial(
            decode_policy,
            accelerators=options.accelerators,
            node_limit=options.max_launchers_per_node,
        )
        # No label marks a requester, so the server cannot filter Pods for us.
        pods = self._informer(Scope(PODS, namespace, gather=_POD_GATHER), decode_pod, self._on_pod)
        required = (
            self._nodes,
            pods,
            self._informer(Scope(POLICIES, namespace), policy, self._on_policy),
            self._informer(Scope(CONFIGS, namespace), decode_config, self._on_config),
            self._informer(
                Scope(SERVER_CONFIGS, namespace),
                decode_server_config,
                self._applying(self.fleet.apply_server_config, Priority.WAITING_REQUESTER),
            ),
        )
        ours = {"labelSelector": f"{names.MANAGED_BY}={names.PROGRAM}"}
        groups = self._informer(
            Scope(POD_GROUPS, namespace, ours),
            decode_group,
            self._applying(self.fleet.apply_group, Priority.BULK),
        )
        self.fleet.apply_groups_problem(namespace, "")
        return _Namespace(pods, groups, required)

    def _informer(
        self,
        scope: Scope,
        decode: Callable[[msgspec.Raw], R | None],
        on_change: Callable[[R | None, R | None], None],
    ) -> Informer[R]:
        informer: Informer[R] = Informer(
            self._client,
            scope,
            Store(decode, on_change),
            on_state=lambda: self._on_state(informer),
            tuning=self._tuning,
            clock=self._clock,
        )
        self.informers.append(informer)
        return informer

    def _applying(
        self, apply: Callable[[R | None, R | None, float], set[Key]], priority: Priority
    ) -> Callable[[R | None, R | None], None]:
        return lambda old, new: self._dirty(apply(old, new, self._clock.now()), priority)

    def _dirty(self, keys: set[Key], priority: Priority) -> None:
        if keys and self.listener:
            self.listener.keys_changed(keys, priority)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        self._dirty(self.fleet.apply_node(old, new, self._clock.now()), Priority.BULK)
        if self.listener:
            self.listener.statuses_changed(None)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if isinstance(new, Requester):
            priority = Priority.WAITING_REQUESTER
        elif isinstance(old, Launcher) and not (new and new.live):
            priority = Priority.REPAIR
        else:
            priority = Priority.BULK
        self._dirty(self.fleet.apply_pod(old, new, self._clock.now()), priority)

    def _on_policy(self, old: Policy | None, new: Policy | None) -> None:
        self._dirty(self.fleet.apply_policy(old, new, self._clock.now()), Priority.BULK)
        if self.listener and new:
            self.listener.statuses_changed(new.meta.namespace)

    def _on_config(self, old: Config | None, new: Config | None) -> None:
        self._dirty(self.fleet.apply_config(old, new, self._clock.now()), Priority.BULK)
        if config := new or old:
            self._pace_groups(self._of(config.meta.namespace).groups)
            if self.listener:
                self.listener.config_changed((config.meta.namespace, config.meta.name))

    def _on_state(self, informer: Informer[Any]) -> None:
        scope, problem = informer.scope, informer.problem
        if scope.resource == POD_GROUPS:
            self._pace_groups(informer)
            text = None if informer.complete else ""
            if problem and problem.status in (403, 404):
                text = f"gangs need KAI's PodGroups: {problem.advice(scope.resource)}"
            self._dirty(self.fleet.apply_groups_problem(scope.namespace, text), Priority.BULK)
        elif problem:
            self._health.report(str(scope), problem.advice(scope.resource))
        else:
            self._health.clear(str(scope))
        self._state_changed.set()
        if self.listener:
            self.listener.caches_changed()

    def _pace_groups(self, groups: Informer[Group]) -> None:
        absent = groups.problem is not None and groups.problem.status in (403, 404)
        templates = (revision.template for revision in self.fleet.revisions.values())
        if absent and not any(template and template.gang for template in templates):
            groups.tuning = replace(self._tuning, longest_retry=_UNNEEDED_GROUPS_RETRY)
        elif groups.tuning != self._tuning:
            groups.tuning = self._tuning
            groups.retry_now()
