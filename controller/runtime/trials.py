"""Tries each template revision with a dry-run create, before any launcher is staked on it."""

from collections.abc import Callable

import structlog
from msgspec import structs

from cache.clock import Clock, doubling
from cache.errors import ApiError
from cache.protocol import read_object, read_reply
from cache.resources import PODS
from controller.launcher.claims import resource_maps
from controller.launcher.fixed_parts import VISIBLE_DEVICES
from controller.launcher.hashing import all_containers
from controller.launcher.template import Template, is_built_from, launcher_pod, tolerations_of
from controller.model import names
from controller.model.fields import Json
from controller.model.names import Key
from controller.model.nodes import Toleration
from controller.model.pods import decode_pod
from controller.planning.fleet import Fleet
from controller.planning.memory import FIRST_REFUSAL_DELAY
from controller.planning.node_types import Ref
from controller.planning.revisions import (
    ALTERED,
    REJECTED,
    Trial,
    Verdict,
    is_over_quota,
    steady_words,
)
from controller.planning.totals import Totals
from controller.runtime.gate import Gate
from controller.runtime.pod_names import new_name
from controller.runtime.queue import Priority, QueueObserver, WorkQueue
from controller.runtime.refusals import is_refusal, is_rejection, refusal_text

_NO_NODE = "dry-run"

log = structlog.get_logger()


class Trials:
    def __init__(
        self,
        fleet: Fleet,
        totals: Totals,
        gate: Gate,
        clock: Clock,
        observer: QueueObserver,
        on_verdict: Callable[[Ref, Trial], None],
    ) -> None:
        self.queue: WorkQueue[Ref] = WorkQueue(clock, observer)
        self._fleet, self._totals, self._gate = fleet, totals, gate
        self._on_verdict = on_verdict
        self._refusals: dict[Ref, int] = {}

    def consider(self, config: Ref) -> None:
        revision = self._fleet.revisions.get(config)
        if revision is None or revision.trial.verdict is Verdict.UNTRIED:
            self._refusals.pop(config, None)
        if revision and config not in self._refusals:
            self.queue.add(config, Priority.BULK)

    async def work(self) -> None:
        while True:
            await self.queue.wait()
            config, _ = self.queue.pop()
            try:
                await self._settle(config)
            except ApiError as error:
                self.queue.failed(config, Priority.RETRY, error.retry_after)
            except Exception:  # A fault with one config must not stop the others.
                log.exception("cannot try a template", config=config)
                self.queue.failed(config, Priority.RETRY)
            else:
                self.queue.done(config)

    async def _settle(self, config: Ref) -> None:
        revision = self._fleet.revisions.get(config)
        if revision is None or revision.template is None or revision.trial.verdict.final:
            return
        trial = revision.trial
        # A full pool in a full quota needs no answer, and at rest we send nothing.
        if trial.verdict is not Verdict.OVER_QUOTA or self._totals.of_config(config).missing:
            trial = await self._try(Key(config[0], _NO_NODE, config[1]), revision.template, trial)
            if self._fleet.revisions.get(config) is not revision:
                return
        if trial.verdict.final:
            self._refusals.pop(config, None)
        else:
            refusals = self._refusals[config] = self._refusals.get(config, 0) + 1
            longest = self._fleet.options.refusal_backoff_max
            delay = doubling(refusals, FIRST_REFUSAL_DELAY, longest)
            self.queue.add_after(config, delay, Priority.RETRY)
        self._on_verdict(config, trial)

    async def _try(self, key: Key, template: Template, before: Trial) -> Trial:
        name = new_name(template)
        try:
            reply = await self._gate.send(
                "POST",
                PODS.path(key.namespace),
                launcher_pod(template, key.node, key.node, name),
                query={"dryRun": "All"},
                needed_for=f"creating Pods in {key.namespace}",
            )
        except ApiError as error:
            if is_rejection(error):
                verdict, message = Verdict.REJECTED, REJECTED + steady_words(error.message, name)
            elif is_refusal(error):
                verdict = Verdict.OVER_QUOTA if is_over_quota(error.message) else Verdict.REFUSED
                message = refusal_text(error, name)
            else:
                raise
            tolerations = before.tolerations
            if verdict is Verdict.OVER_QUOTA and before.verdict is not verdict:
                tolerations += await self._tolerations_given_before(key, template)
            return Trial(verdict, message, tolerations, before.warnings)
        if not is_built_from(read_reply(decode_pod, reply), template, key):
            return structs.replace(before, verdict=Verdict.REFUSED, message=ALTERED)
        admitted = read_object(reply)
        return Trial(Verdict.ACCEPTED, "", tolerations_of(admitted), _device_warnings(admitted))

    async def _tolerations_given_before(
        self, key: Key, template: Template
    ) -> tuple[Toleration, ...]:
        """Those that an existing launcher has for the resources that the new one names.

        A full quota hides admission's additions. Without them no tainted node would get a create,
        so no old launcher there would make room, and the quota would stay full.
        """
        occupancy = self._fleet.occupancy
        nodes = occupancy.nodes_of((key.namespace, key.config))
        launchers = (each for n in nodes for each in occupancy.launchers(key._replace(node=n)))
        if (launcher := next(launchers, None)) is None:
            return ()
        reply = await self._gate.send("GET", PODS.path(key.namespace, launcher.name))
        containers = all_containers(template.pod["spec"])
        named = {name for each in containers for side in resource_maps(each) for name in side}
        given = tolerations_of(read_object(reply))
        return tuple(toleration for toleration in given if toleration.key in named)


def _device_warnings(admitted: Json) -> tuple[str, ...]:
    for container in admitted["spec"]["containers"]:
        if container["name"] == names.INFERENCE_CONTAINER:
            named = [each for each in container.get("env", ()) if each["name"] == VISIBLE_DEVICES]
            if named and named[-1].get("value") == "all":
                return ()
    return (f"admission changes {VISIBLE_DEVICES}, so launchers may not see every GPU of a node",)
