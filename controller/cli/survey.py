"""The cluster as the controller would see it, read without writing and without a controller."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from msgspec import structs

from cache.client import Client
from cache.clock import Clock
from cache.credentials import Credentials, CredentialsError
from cache.errors import ApiError
from cache.informer import Informer, Tuning
from cache.protocol import pages
from cache.resources import EVENTS, PODS
from controller.cli.connection import home_namespace, namespaces_from, source_from
from controller.cli.errors import BadInput, Failure
from controller.cli.shared_flags import options_from
from controller.launcher.template import is_built_from, tolerations_of
from controller.model.fields import Json
from controller.model.names import Key
from controller.planning.node_types import Ref
from controller.planning.outcome import Plan
from controller.planning.plan import plan
from controller.planning.revisions import REFUSED, REJECTED, Trial, Verdict
from controller.planning.snapshot import Refusal, Snapshot
from controller.runtime import holds
from controller.runtime.app import user_agent
from controller.runtime.caches import Caches
from controller.runtime.health import Health
from controller.runtime.kinds import POD_GROUPS
from controller.runtime.logs import silence_logs


class Survey:
    def __init__(
        self, client: Client, namespaces: tuple[str, ...], home: str, values: dict[str, Any]
    ) -> None:
        self.namespaces = namespaces
        self.home = home
        """The namespace of an object that names none."""
        self.clock = Clock()
        options, health = options_from(values), Health(self.clock)
        self.caches = Caches(client, namespaces, options, Tuning(), self.clock, health)
        self.fleet = self.caches.fleet
        self.client = client
        self._holds: dict[Key, list[Json]] = {}

    async def read(self) -> None:
        """Lists everything once."""
        outcomes = await asyncio.gather(*map(self._list, self.caches.informers))
        if failure := next(filter(None, outcomes), None):
            raise Failure(failure)
        await self.infer_trials()

    async def infer_trials(self) -> None:
        """A dry run is a create, so we go by its traces: the status, and an admitted launcher."""
        for config, revision in list(self.fleet.revisions.items()):
            if rejection := self.reported(config, REJECTED):
                trial = structs.replace(revision.trial, verdict=Verdict.REJECTED, message=rejection)
            else:
                admitted = await self._admitted_launcher(config)
                tolerations = tolerations_of(admitted) if admitted else revision.trial.tolerations
                trial = Trial(Verdict.ACCEPTED, tolerations=tolerations)
            if self.fleet.revisions.get(config) is revision:
                self.fleet.apply_trial(config, trial)

    async def read_holds(self) -> str:
        """Returns why they could not be read, if so."""
        found = defaultdict(list)
        try:
            for namespace in self.namespaces:
                selector = {"labelSelector": holds.HOLD}
                async for page in pages(self.client, EVENTS.path(namespace), selector, 500):
                    for item in page.items or ():
                        event = msgspec.json.decode(item)
                        found[holds.key_of(event)].append(event)
        except ApiError as error:
            return f"graces and backoffs are not shown: {error.advice(EVENTS)}"
        self._holds = found
        return ""

    def assess(self, key: Key) -> tuple[Snapshot, Plan]:
        """With what a running leader has published of its own memory."""
        snapshot, now = self.fleet.snapshot(key), self.clock.now()
        for event in self._holds.get(key, ()):
            snapshot = holds.with_hold(snapshot, event, now)
        template = snapshot.revision.template if snapshot.revision else None
        if template and (refusal := self.reported((key.namespace, key.config), REFUSED)):
            snapshot = structs.replace(snapshot, refusal=Refusal(template.hash, refusal, 1, now))
        return snapshot, plan(snapshot, now, self.fleet.options)

    def policy_errors(self) -> list[str]:
        return [
            f"policy {self.title(*ref)} is invalid: {error}"
            for ref, policy in sorted(self.fleet.policies.items())
            for error in policy.errors
        ]

    def title(self, namespace: str, name: str) -> str:
        alone = self.namespaces == (namespace,)
        return name if alone else f"{namespace}/{name}"

    async def _list(self, informer: Informer[Any]) -> str:
        try:
            await informer.list()
        except ApiError as error:
            informer.note_failure(error)
            if informer.scope.resource != POD_GROUPS:
                return error.advice(informer.scope.resource)
        return ""

    def reported(self, ref: Ref, prefix: str) -> str:
        config = self.fleet.configs.get(ref)
        if config is None or config.status.get("observedGeneration") != config.meta.generation:
            return ""
        return next((e for e in config.status.get("errors") or () if e.startswith(prefix)), "")

    async def _admitted_launcher(self, config: Ref) -> Json | None:
        template, occupancy = self.fleet.revisions[config].template, self.fleet.occupancy
        keys = (Key(config[0], node, config[1]) for node in occupancy.nodes_of(config))
        current = (
            launcher
            for key in keys
            for launcher in occupancy.launchers(key)
            if template and is_built_from(launcher, template, key)
        )
        if launcher := next(current, None):
            with suppress(ApiError):
                reply = await self.client.request("GET", PODS.path(config[0], launcher.name))
                return msgspec.json.decode(reply, type=Json)
        return None


@asynccontextmanager
async def surveying(
    values: dict[str, Any], widen: Callable[[str], tuple[str, ...]] | None = None
) -> AsyncIterator[Survey]:
    """`widen` turns the default namespace into those to read, where no flag names any."""
    silence_logs()
    source = source_from(values)
    try:
        credentials = await Credentials.load(source)
        home = home_namespace(source, credentials)
        namespaces = namespaces_from(values, home)
        if widen and not values["namespace"] and not values["all_namespaces"]:
            namespaces = widen(home)
        async with Client(credentials, user_agent()) as client:
            survey = Survey(client, namespaces, (values["namespace"] or (home,))[0], values)
            await survey.read()
            yield survey
    except CredentialsError as error:
        raise BadInput(str(error)) from None
