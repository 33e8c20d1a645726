"""Saves the history, and restores it into a Cluster for a new leader or a command."""

import gzip
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from cache.backoff import doubling
from controller.launcher.hashing import Hashes
from controller.launcher.versions import V0_6
from controller.model.fields import InvalidError
from controller.model.names import Key, Ref
from controller.model.occupants import OtherPods
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.graces import Grace, GraceKind
from controller.state.history import (
    AVOID_SECONDS,
    MOST_FORMER_TEMPLATES,
    FailureBackoff,
    FormerTemplate,
    Rollout,
    StagedHash,
    VersionChoice,
)
from controller.state.node_faults import NodeFault
from controller.state.refusals import Refusal
from controller.state.revisions import DryRun, keep_alive
from controller.state.saved_models import SavedModels, capture_models, restore_models

T = TypeVar("T")

MOST_BYTES = 1000 * 1024
"""A ConfigMap holds 1 MiB."""
# Decoding costs memory for each value, and far more for each list and object.
_MOST_UNPACKED_BYTES = 16 * 2**20
_MOST_VALUES = 600_000
_MOST_CONTAINERS = 100_000
_MOST_GRACES_OF_A_NODE = 16
_CHEAPEST_FIRST = (
    "backoffs",
    "refusals",
    "avoided",
    "dry_run",
    "usage",
    "preloading",
    "shares",
    "graces",
)


class _FormerNode(Struct, array_like=True):
    """How a node in its grace differed from what it is now. None stands for absent."""

    until: float
    labels: dict[str, str | None]
    allocatable: dict[str, int | None]


class _Config(SavedModels, Struct, omit_defaults=True, kw_only=True):
    """Keys that agree on a grace or a refusal share one entry, with a list of their nodes."""

    template_hash: str = ""
    dry_run: DryRun | None = None
    rollout: Rollout | None = None
    staged: dict[str, StagedHash] = {}
    graces: list[tuple[Grace, list[str]]] = []
    shares: dict[str, dict[str, int]] = {}  # by policy, then by node
    orphans: list[tuple[str, str, str]] = []  # node, name and UID
    refusals: list[tuple[Refusal, list[str]]] = []
    backoffs: dict[str, FailureBackoff] = {}  # by node
    former_templates: tuple[FormerTemplate, ...] = ()
    avoided: dict[str, float] = {}  # by node
    foreign_hash: str = ""
    fma_version_v1: VersionChoice | None = None  # its namespace's
    template_hashes_v1: tuple[Hashes, ...] = ()
    uses_pool_v1: bool | None = None


class Saved(Struct):
    version: Literal[1]
    served: tuple[str, ...]
    """The namespaces of the leader that saved it. "" stands for all."""
    settings: dict[str, Any]
    """Its options, so that the commands can decide as it does."""
    configs: dict[str, dict[str, _Config]]  # by namespace, then by name
    nodes: dict[str, list[_FormerNode]]
    were_ready: list[str]
    suspect_budgets: dict[str, float] = {}  # by node
    other_pods_v1: dict[str, OtherPods] = {}  # by node
    budget_refusals: dict[str, str] = {}  # by namespace
    node_faults_v1: dict[str, dict[str, NodeFault]] = {}  # by node, then by namespace


def capture(cluster: Cluster, now: float) -> Saved:
    history = cluster.history
    configs: dict[Ref, _Config] = defaultdict(_Config)
    for ref, revision in cluster.revisions.items():
        configs[ref] = _Config(
            template_hash=revision.hash,
            dry_run=None if revision.untried else revision.dry_run,
            rollout=history.rollouts.get(ref),
            staged=dict(history.staged.get(ref, {})),
            foreign_hash=history.foreign_hashes.get(ref, ""),
            former_templates=history.former_templates.get(ref, ()),
            fma_version_v1=history.fma_versions.get(ref.namespace),
            template_hashes_v1=history.template_hashes.get(ref, ()),
            uses_pool_v1=history.uses_pool.get(ref),
        )
    graces: dict[tuple[Ref, Grace], list[str]] = defaultdict(list)
    for key, of_key in history.graces.by_key.items():
        for grace in (each for each in of_key if each.until > now):
            graces[key.config_ref, grace].append(key.node)
    for (ref, grace), nodes in graces.items():
        configs[ref].graces.append((grace, sorted(nodes)))
    refusals: dict[tuple[Ref, Refusal], list[str]] = defaultdict(list)
    for scope, refusal in history.refusals.items():
        # Without their times: a new leader asks again at once, and a retry causes no write.
        if isinstance(scope, Key):
            timeless = Refusal(refusal.template_hash, refusal.message, 1, 0.0, quota=refusal.quota)
            refusals[scope.config_ref, timeless].append(scope.node)
    for (ref, refusal), nodes in refusals.items():
        configs[ref].refusals.append((refusal, sorted(nodes)))
    for key, backoff in history.backoffs.items():
        configs[key.config_ref].backoffs[key.node] = backoff
    for key, until in history.avoided.items():
        if until > now:
            configs[key.config_ref].avoided[key.node] = until
    for key, pods in history.orphans.items():
        configs[key.config_ref].orphans += [(key.node, pod.name, pod.uid) for pod in pods]
    for ((namespace, policy), config), shares in history.shares.items():
        configs[Ref(namespace, config)].shares[policy] = dict(shares)
    capture_models(cluster, configs)

    by_namespace: dict[str, dict[str, _Config]] = defaultdict(dict)
    for (namespace, name), entry in configs.items():
        by_namespace[namespace][name] = entry
    formers: dict[str, list[_FormerNode]] = defaultdict(list)
    for name, of_node in history.graces.former_nodes.items():
        node = cluster.types.nodes[name]
        for former in (each for each in of_node if each.until > now):
            labels = _difference(former.node.labels, node.labels)
            amounts = _difference(former.node.allocatable, node.allocatable)
            formers[name].append(_FormerNode(former.until, labels, amounts))
    settings = cluster.options.shared_with_commands()
    return Saved(
        1,
        cluster.served,
        settings,
        dict(by_namespace),
        dict(formers),
        sorted(history.were_ready),
        dict(history.suspect_budgets),
        {node: others for node, others in history.other_pods.items() if others.pods},
        dict(history.budget_refusals),
        {node: dict(faults) for node, faults in history.node_faults.by_node.items()},
    )


def restore(cluster: Cluster, saved: Saved, namespace: str, now: float) -> None:
    """Restores the history of one namespace, or with "" of all. The lists must be complete.

    Saved times are not trusted: each is capped at what a leader with our settings could have
    written by now.
    """
    history, types = cluster.history, cluster.types
    for name, formers in saved.nodes.items():
        for former in formers[-_MOST_GRACES_OF_A_NODE:]:
            running = history.graces.former_nodes.get(name, ())
            # A standby saw the change too, and may have a later end for its grace.
            if name in types.nodes and former.until > now:
                node = types.nodes[name]
                old = structs.replace(
                    node,
                    labels=_patched(node.labels, former.labels),
                    allocatable=_patched(node.allocatable, former.allocatable),
                )
                if not any(each.node == old and each.until >= former.until for each in running):
                    seconds = min(former.until - now, cluster.options.node_grace)
                    history.graces.node_changed(old, types.desired_if(old), now, seconds)
    for name in saved.suspect_budgets.keys() & types.nodes.keys():
        history.suspect_budgets[name] = _past(saved.suspect_budgets[name], now)
    for name in saved.other_pods_v1.keys() & types.nodes.keys():
        history.other_pods.setdefault(name, saved.other_pods_v1[name])
    for name in saved.node_faults_v1.keys() & types.nodes.keys():
        for space, fault in saved.node_faults_v1[name].items():
            if namespace in ("", space):
                bounded = structs.replace(fault, at=_past(fault.at, now))
                history.node_faults.merge(name, space, bounded)
    for space, refusal in saved.budget_refusals.items():
        if namespace in ("", space):
            history.budget_refusals[space] = refusal
    if listed := set(saved.were_ready):
        unready = (pod.uid for pod in cluster.occupancy.all_launchers() if not pod.ready)
        history.were_ready.update(uid for uid in unready if uid in listed)
    for space, configs in saved.configs.items():
        for name, entry in configs.items() if namespace in ("", space) else ():
            _restore_config(cluster, Ref(space, name), entry, now)


def _restore_config(cluster: Cluster, ref: Ref, entry: _Config, now: float) -> None:
    history, options, revision = cluster.history, cluster.options, cluster.revisions.get(ref)

    def key(node: str) -> Key:
        return Key(ref[0], node, ref[1])

    def existing(nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node in cluster.types.nodes]

    if entry.fma_version_v1:
        cluster.fma.restore(ref.namespace, entry.fma_version_v1, now)
    if revision:
        known = history.template_hashes.get(ref, ())
        saved = (each for each in entry.template_hashes_v1 if V0_6.name in each)
        cluster.add_template_hashes(ref, (*known, *saved), now)
        if entry.uses_pool_v1 is not None:
            history.uses_pool.setdefault(ref, entry.uses_pool_v1)
        _restore_templates(cluster, ref, entry, now)
        put(history.foreign_hashes, ref, entry.foreign_hash or None)
    restore_models(cluster, ref, entry, now)
    longest = {
        GraceKind.NODE: options.node_grace,
        GraceKind.DEMAND: keep_alive(revision, options),
        GraceKind.POLICY: options.policy_grace,
        GraceKind.SUSPECT: options.suspect_grace,
    }
    for grace, nodes in entry.graces:
        seconds = longest[grace.cause]
        if grace.takeover:
            seconds = max(seconds, options.suspect_grace)
        bounded = structs.replace(grace, until=min(grace.until, now + seconds))
        for node in nodes if bounded.until > now else ():
            if cluster.occupancy.launchers(key(node)):
                history.graces.add(key(node), bounded, now)
    for refusal, nodes in entry.refusals if revision else ():
        timeless = structs.replace(refusal, attempts=1, retry_at=0.0, at=0.0)
        history.refusals |= dict.fromkeys(map(key, existing(nodes)), timeless)
    for node in existing(entry.backoffs) if revision else ():
        backoff = entry.backoffs[node]
        failed_at, failures = _past(backoff.failed_at, now), max(backoff.failures, 1)
        delay = doubling(failures - 1, options.replace_backoff, options.replace_backoff_max)
        retry_at = max(min(backoff.retry_at, failed_at + delay), failed_at)
        history.backoffs[key(node)] = structs.replace(
            backoff, failures=failures, failed_at=failed_at, retry_at=retry_at
        )
    for node in existing(entry.avoided):
        history.avoided[key(node)] = min(entry.avoided[node], now + AVOID_SECONDS)
    for node, name, uid in entry.orphans:
        # No version is ever 1, so the first delete fails, and the Pod is then read afresh.
        history.set_orphan(key(node), name, Launcher(*key(node), name, uid, 1, now))
    for policy, shares in entry.shares.items():
        kept = {node: shares[node] for node in existing(shares) if shares[node] > 0}
        history.shares[Ref(ref[0], policy), ref[1]] = kept


def _restore_templates(cluster: Cluster, ref: Ref, entry: _Config, now: float) -> None:
    history, revision = cluster.history, cluster.revisions[ref]
    # A standby has its own, with any edits that the leader had no time to save.
    known = history.former_templates.get(ref, ())
    by_hash = {
        each.template_hash: _past(each.until, now) for each in (*known, *entry.former_templates)
    }
    formers = [FormerTemplate(*each) for each in by_hash.items() if each[0] != revision.hash]
    formers.sort(key=lambda each: -each.until)
    put(history.former_templates, ref, tuple(formers[:MOST_FORMER_TEMPLATES]) or None)
    if revision.hash and revision.hash == entry.template_hash:
        if entry.dry_run:
            cluster.templates.set_dry_run(ref, entry.dry_run)
        rollout = entry.rollout and structs.replace(
            entry.rollout, since=_past(entry.rollout.since, now)
        )
        put(history.rollouts, ref, rollout)
    elif entry.template_hash:
        if not revision.options.is_next and entry.template_hash not in by_hash:
            history.replaced_template(ref, entry.template_hash, revision.hash, now)
        if revision.hash:
            history.rollouts[ref] = Rollout(revision.hash, now)
    if entry.staged:
        latest = now + cluster.options.policy_grace
        staged = {
            digest: structs.replace(each, until=each.until and min(each.until, latest))
            for digest, each in entry.staged.items()
        }
        history.staged[ref] = staged | history.staged.get(ref, {})
        cluster.templates.update_staged(ref, now)


def encode(saved: Saved) -> tuple[bytes, bool]:
    """Returns the bytes, and whether entries had to be dropped from `saved` to fit the limits."""
    dropped = False
    while True:
        text = msgspec.json.encode(saved, order="deterministic")
        if not _is_too_large(text) and len(packed := gzip.compress(text, 6, mtime=0)) <= MOST_BYTES:
            return packed, dropped
        _drop_some(saved)
        dropped = True


def decode(packed: bytes) -> Saved:
    try:
        text = zlib.decompressobj(wbits=31).decompress(packed, _MOST_UNPACKED_BYTES + 1)
        if _is_too_large(text):
            raise InvalidError("it unpacks to more than any leader writes")
        return msgspec.json.decode(text, type=Saved)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise InvalidError(f"it is damaged, or from a later release: {error}") from None


def _is_too_large(text: bytes) -> bool:
    containers = text.count(b"{") + text.count(b"[")
    return (
        len(text) > _MOST_UNPACKED_BYTES
        or containers > _MOST_CONTAINERS
        or text.count(b",") > _MOST_VALUES
    )


def _drop_some(saved: Saved) -> None:
    """Drops the least valuable entries of the largest part, so no tenant displaces another."""
    sizes = {name: len(msgspec.json.encode(each)) for name, each in saved.configs.items()}
    by_node = saved.nodes, saved.were_ready, saved.suspect_budgets, saved.other_pods_v1
    of_nodes = len(msgspec.json.encode((*by_node, saved.node_faults_v1)))
    largest = max(sizes, key=sizes.__getitem__, default="")
    entries, empty = saved.configs.get(largest, {}).values(), _Config()
    for field in _CHEAPEST_FIRST:
        held = sum(len(msgspec.json.encode(getattr(each, field))) for each in entries)
        is_worth_it = field in ("backoffs", "refusals") or sizes.get(largest, 0) >= of_nodes
        # Keep a field that is only a small part of the size.
        if is_worth_it and held * len(_CHEAPEST_FIRST) * 2 > sizes.get(largest, 0):
            for entry in entries:
                setattr(entry, field, copy(getattr(empty, field)))
            if len(msgspec.json.encode(saved.configs.get(largest))) < sizes.get(largest, 0):
                return
    if of_nodes > sizes.get(largest, 0):
        saved.nodes = dict(list(saved.nodes.items())[: len(saved.nodes) // 2])
        saved.were_ready, saved.suspect_budgets, saved.other_pods_v1 = [], {}, {}
        saved.node_faults_v1 = {}
    else:
        del saved.configs[largest]


def _past(moment: float, now: float) -> float:
    return min(max(moment, 0.0), now)


def _difference(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T | None]:
    return {name: old.get(name) for name, _ in old.items() ^ new.items()}


def _patched(current: Mapping[str, T], difference: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in {**current, **difference}.items() if value is not None}
