"""Graces and backoffs live in the leader's memory. It publishes each as an Event, for `explain`."""

from contextlib import suppress

from msgspec import structs

from controller.model import names
from controller.model.configs import Config
from controller.model.fields import Json
from controller.model.names import Key
from controller.planning.graces import Cause, Grace
from controller.planning.outcome import Code, Reason
from controller.planning.snapshot import Snapshot, Streak
from controller.runtime.events import Note

HOLD = names.OURS + "hold"
_UNTIL = names.OURS + "until"
_COUNT = names.OURS + "count"


def hold_note(config: Config, key: Key, reason: Reason, template_hash: str) -> Note:
    return Note(
        config,
        reason.code,
        f"on {key.node}, {reason.text}",
        warning=reason.code is Code.BACKOFF,
        labels={HOLD: reason.code},
        annotations={
            names.FULL_NODE_NAME: key.node,
            names.TEMPLATE_HASH: template_hash,
            _UNTIL: repr(reason.until),
            _COUNT: str(reason.count),
        },
    )


def key_of(event: Json) -> Key:
    node = event["metadata"].get("annotations", {}).get(names.FULL_NODE_NAME, "")
    return Key(event["metadata"]["namespace"], node, event["involvedObject"].get("name", ""))


def with_hold(snapshot: Snapshot, event: Json, now: float) -> Snapshot:
    """The snapshot as the leader that sent this Event has it."""
    with suppress(KeyError, ValueError):
        notes, code = event["metadata"]["annotations"], event["metadata"]["labels"][HOLD]
        until, count = float(notes[_UNTIL]), int(notes[_COUNT])
        if not now < until < 2 * now:
            return snapshot
        if code == Code.BACKOFF:
            return structs.replace(
                snapshot, streak=Streak(notes[names.TEMPLATE_HASH], count, now, until)
            )
        grace = Grace(Cause(code), count, until)
        return structs.replace(snapshot, graces=(*snapshot.graces, grace))
    return snapshot
