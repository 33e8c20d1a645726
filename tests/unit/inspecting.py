"""Runs the commands' reports on an in-memory pool, from its objects and its saved history."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock, patch

from controller.cli.files.manifests import Manifest
from controller.cli.inspector import Inspector
from controller.cli.leader_state import LeaderState
from controller.cli.reports.changes import changes_report
from controller.cli.reports.pool import pool_report
from controller.engine.changes import Changed
from controller.model.names import Ref
from tests.unit.pool import ALL_LISTED


def inspect(pool, *, with_history=True):
    """Like a real command, it sees neither other workloads' Pods nor the metrics API."""
    leader = LeaderState({Ref("ops", "history"): pool.history()} if with_history else {})
    with patch("controller.cli.inspector.Caches"):
        inspector = Inspector(Mock(), ("",), "ns", {}, leader)
    inspector.clock = SimpleNamespace(now=lambda: pool.now)
    for record in pool.records.values():
        inspector.apply(Changed(None, record))
    inspector.apply(ALL_LISTED)
    asyncio.run(inspector.start())
    inspector.decide()
    return inspector


def status(pool):
    return pool_report(inspect(pool), [])


def plan(pool, *items, delete=()):
    manifests = [
        Manifest("-", x["kind"], meta["name"], "ns", "", meta.get("annotations", {}), x["spec"])
        for x in items
        for meta in [x["metadata"]]
    ]
    is_edit = bool(items or delete)
    return changes_report(inspect(pool), manifests, list(delete), set(), is_edit=is_edit)
