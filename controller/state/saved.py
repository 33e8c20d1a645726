"""The history in its stored form. A new leader and the commands restore it into a Cluster."""

import gzip
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, structs

from controller.model.fields import InvalidError
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.counting import put
from controller.state.graces import Grace
from controller.state.history import FailureBackoff, Rollout, StagedHash
from controller.state.refusals import Refusal
from controller.state.revisions import DryRun

T = TypeVar("T")

MOST_BYTES = 1000 * 1024
"""A ConfigMap holds 1 MiB."""
_MOST_UNPACKED_BYTES = 64 * 2**20


class _FormerNode(Struct, array_like=True):
    """How a node in its grace differed from what it is now. None stands for absent."""

    until: float
    labels: dict[str, str | None]
    allocatable: dict[str, int | None]


class _Config(Struct, omit_defaults=True):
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


class Saved(Struct):
    version: Literal[1]
    served: tuple[str, ...]
    """The namespaces of the leader that saved it. "" stands for all."""
    settings: dict[str, Any]
    """Its options, so that the commands can decide as it does."""
    configs: dict[str, dict[str, _Config]]  # by namespace, then by name
    nodes: dict[str, list[_FormerNode]]
    were_ready: list[str]


def capture(cluster: Cluster, now: float) -> Saved:
    history = cluster.history
    configs: dict[Ref, _Config] = defaultdict(_Config)
    for ref, revision in cluster.revisions.items():
        configs[ref] = _Config(
            revision.hash,
            None if revision.untried else revision.dry_run,
            history.rollouts.get(ref),
            dict(history.staged.get(ref, {})),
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
    for key, pods in history.orphans.items():
        configs[key.config_ref].orphans += [(key.node, pod.name, pod.uid) for pod in pods]
    for ((namespace, policy), config), shares in history.shares.items():
        configs[namespace, config].shares[policy] = dict(shares)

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
        1, cluster.served, settings, dict(by_namespace), dict(formers), sorted(history.were_ready)
    )


def restore(cluster: Cluster, saved: Saved, namespace: str, now: float) -> None:
    """Adds what was saved for one namespace, or with "" for all. Its lists must be whole."""
    history, types = cluster.history, cluster.types
    for name, formers in saved.nodes.items():
        for former in formers:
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
                    history.graces.node_changed(old, types.desired_if(old), now, former.until - now)
    if listed := set(saved.were_ready):
        unready = (pod.uid for pod in cluster.occupancy.all_launchers() if not pod.ready)
        history.were_ready.update(uid for uid in unready if uid in listed)
    for space, configs in saved.configs.items():
        for name, entry in configs.items() if namespace in ("", space) else ():
            _restore_config(cluster, (space, name), entry, now)


def _restore_config(cluster: Cluster, ref: Ref, entry: _Config, now: float) -> None:
    history, revision = cluster.history, cluster.revisions.get(ref)

    def key(node: str) -> Key:
        return Key(ref[0], node, ref[1])

    if revision and revision.hash and revision.hash == entry.template_hash:
        if entry.dry_run:
            cluster.templates.set_dry_run(ref, entry.dry_run)
        put(history.rollouts, ref, entry.rollout)
    elif revision and revision.hash and entry.template_hash:
        history.rollouts[ref] = Rollout(revision.hash, now)
    if entry.staged:
        history.staged[ref] = entry.staged | history.staged.get(ref, {})
        cluster.templates.update_staged(ref, now)
    for grace, nodes in entry.graces:
        for node in nodes:
            if grace.until > now and cluster.occupancy.launchers(key(node)):
                history.graces.add(key(node), grace, now)
    for refusal, nodes in entry.refusals if revision else ():
        history.refusals |= dict.fromkeys(map(key, nodes), refusal)
    history.backoffs |= {key(node): backoff for node, backoff in entry.backoffs.items()}
    for node, name, uid in entry.orphans:
        # No version is ever 1, so the first delete fails, and the Pod is then read afresh.
        history.set_orphan(key(node), name, Launcher(*key(node), name, uid, 1, now))
    for policy, shares in entry.shares.items():
        history.shares[(ref[0], policy), ref[1]] = dict(shares)


def encode(saved: Saved) -> tuple[bytes, bool]:
    """Returns the bytes, and whether entries had to be dropped from `saved` to fit the limit."""
    dropped = False
    while True:
        packed = gzip.compress(msgspec.json.encode(saved, order="deterministic"), 6, mtime=0)
        if len(packed) <= MOST_BYTES:
            return packed, dropped
        _drop_some(saved)
        dropped = True


def decode(packed: bytes) -> Saved:
    try:
        text = zlib.decompressobj(wbits=31).decompress(packed, _MOST_UNPACKED_BYTES)
        return msgspec.json.decode(text, type=Saved)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise InvalidError(f"it is damaged, or from a later release: {error}") from None


def _drop_some(saved: Saved) -> None:
    """Drops what is cheapest to lose, from the namespace that has the most of it."""
    for field in ("backoffs", "refusals", "shares", "graces"):
        sizes = Counter(
            {
                namespace: sum(
                    len(msgspec.json.encode(getattr(e, field))) - 2 for e in each.values()
                )
                for namespace, each in saved.configs.items()
            }
        )
        if sizes.total():
            for entry in saved.configs[sizes.most_common(1)[0][0]].values():
                getattr(entry, field).clear()
            return
    if saved.nodes or saved.were_ready:
        saved.nodes = dict(list(saved.nodes.items())[: len(saved.nodes) // 2])
        saved.were_ready = []
    else:
        del saved.configs[max(saved.configs, key=lambda namespace: len(saved.configs[namespace]))]


def _difference(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T | None]:
    return {name: old.get(name) for name, _ in old.items() ^ new.items()}


def _patched(current: Mapping[str, T], difference: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in {**current, **difference}.items() if value is not None}
