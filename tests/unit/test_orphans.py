"""A Pod that admission stripped of its identity is recognised from the Pod alone."""

import pytest
from msgspec import structs

from controller.allocation.reasons import DeleteReason
from controller.engine.changes import Changed, Rewound
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.engine.writes import Outcome
from controller.model import names
from controller.model.pods import Orphan, decode_watched_pod
from controller.planning.actions import Delete
from controller.state.options import Options
from tests.unit.builders import NOW, encoded
from tests.unit.pool import Pool

IDENTITY = {names.COMPONENT: names.LAUNCHER, names.CONFIG_NAME: "c", names.NODE_NAME: "n1"}


def stripped(manager=names.PROGRAM, sent=IDENTITY, owner="LauncherConfig", **metadata):
    """It has no label left, and is not scheduled."""
    fields = {"f:metadata": {"f:labels": {".": {}} | {f"f:{label}": {} for label in sent}}}
    metadata |= {
        "name": "p",
        "namespace": "ns",
        "uid": "u",
        "resourceVersion": "7",
        "ownerReferences": [{"kind": owner, "name": "c", "uid": "c"}],
        "managedFields": [{"manager": manager, "fieldsV1": fields}],
    }
    return decode_watched_pod(encoded({"metadata": metadata}))


@pytest.mark.parametrize(
    "difference",
    [
        {"manager": "dual-pods-controller"},
        {"sent": ["team"]},
        {"owner": "ReplicaSet"},
        {"annotations": {names.REQUESTER: "uid requester"}},
        {"deletionTimestamp": "2026-01-01T00:00:00Z"},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_only_an_unbound_pod_that_we_sent_with_the_label_is_an_orphan(difference):
    assert isinstance(stripped(), Orphan)
    assert stripped(**difference) is None


def test_an_orphan_is_deleted_once_and_again_if_a_restore_undoes_that_unseen():
    engine, orphan = Pool().start().engine, stripped()
    engine.apply(Changed(None, orphan), NOW)

    def deletes():
        sent = []
        run_until_idle(
            engine, NOW, lambda x: (sent.append(x.request), engine.record(Outcome(x), NOW))
        )
        return sent

    assert deletes() == [Delete(orphan.pod, DeleteReason.ORPHANED)]
    engine.apply(Rewound(), NOW)
    assert deletes() == [Delete(orphan.pod, DeleteReason.ORPHANED)]
    engine.apply(Changed(orphan, None), NOW)
    engine.apply(Rewound(), NOW)
    assert (deletes(), engine.cluster.history.orphans) == ([], {})


def test_an_orphan_that_gets_scheduled_is_deleted_under_one_key():
    engine, before = Engine(Options()), stripped()
    after = Orphan(structs.replace(before.pod, node="n1", version=8))
    engine.apply(Changed(None, before), NOW)
    engine.apply(Changed(before, after), NOW)
    assert engine.cluster.history.orphans == {after.pod.key: (after.pod,)}
