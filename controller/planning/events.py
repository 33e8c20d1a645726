"""Builds the Events for a plan. A hold's Event has a label and annotations for programs."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from controller.allocation.reasons import ReasonCode
from controller.model import names
from controller.model.configs import Config
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.model.population_policies import Policy
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.planning.plans import Plan, Reason
from controller.planning.snapshots import Snapshot

HOLD = names.OURS + "hold"
UNTIL = names.OURS + "until"
COUNT = names.OURS + "count"

EventSubject = Launcher | Requester | Policy | Config | ServerConfig


class EventRecord(NamedTuple):
    subject: EventSubject
    reason: str
    message: str
    warning: bool = True
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    once_per: Hashable = None
    """If given, later records with an equal value are dropped."""
    identity: str = ""
    """If given, it fixes the Event's name, so that not even another leader repeats it."""


def hold_event(config: Config, key: Key, reason: Reason, template_hash: str) -> EventRecord:
    return EventRecord(
        config,
        reason.code,
        f"on {key.node}, {reason.text}",
        warning=reason.code in (ReasonCode.BACKOFF, ReasonCode.SUSPECT_GRACE),
        labels={HOLD: reason.code},
        annotations={
            names.FULL_NODE_NAME: key.node,
            names.TEMPLATE_HASH: template_hash,
            UNTIL: repr(reason.until),
            COUNT: str(reason.count),
        },
        once_per=(key, reason),
    )


def switch_event(config: Config, launcher: Launcher) -> EventRecord:
    text = (
        f"launcher {launcher.name} has the hashes of FMA {launcher.fma_version}, so the namespace "
        "follows that version; its idle launchers are patched, and keep their models"
    )
    identity = f"{launcher.uid}/{launcher.fma_version}"
    return EventRecord(config, "FmaVersionChanged", text, warning=False, identity=identity)


def events_for(config: Config, snapshot: Snapshot, plan: Plan) -> Iterator[EventRecord]:
    """Returns the Events that a key's plan calls for."""
    for reason in plan.reasons:
        if reason.until is not None and snapshot.revision:
            yield hold_event(config, snapshot.key, reason, snapshot.revision.hash)
    for warning in snapshot.node.warnings if snapshot.node else ():
        text = f"node {snapshot.key.node}: {warning}"
        yield EventRecord(config, "InvalidNodeAnnotation", text, once_per=(config.meta.uid, text))
