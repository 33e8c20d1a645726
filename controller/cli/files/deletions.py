"""Deletes objects from an inspector, as `kubectl delete` and the garbage collector would."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from controller.cli.admission_policies import admission_policies
from controller.cli.errors import BadInput
from controller.cli.files.manifests import CONFIG, POLICY, SERVER_CONFIG, Manifest
from controller.cli.inspector import Inspector
from controller.engine.changes import Changed, Record
from controller.model.fields import show
from controller.model.names import API_VERSION, Key, Ref
from controller.model.pods import Launcher
from controller.runtime.kinds import CONFIGS, POLICIES, SERVER_CONFIGS

_SPELLINGS = {
    spelling: kind
    for kind, short, resource in (
        (CONFIG, "lcfg", CONFIGS),
        (POLICY, "lpp", POLICIES),
        (SERVER_CONFIG, "isc", SERVER_CONFIGS),
    )
    for spelling in (kind.lower(), short, resource.plural)
}


class Deletion(NamedTuple):
    kind: str
    namespace: str
    name: str


def parse(text: str) -> tuple[str, str]:
    """Returns the kind and the name in KIND/NAME, with the kind spelled as kubectl takes it."""
    spelling, _, name = text.partition("/")
    kind = _SPELLINGS.get(spelling.lower().removesuffix("." + API_VERSION.partition("/")[0]))
    if not (kind and name):
        raise BadInput(
            f"--delete: {show(text)} is not lcfg/NAME, lpp/NAME or isc/NAME; "
            "for example --delete=lcfg/vllm"
        )
    return kind, name


def find(inspector: Inspector, kind: str, name: str) -> Deletion:
    return Deletion(kind, *inspector.find(kind, name, _live(inspector, kind)))


def pruned(inspector: Inspector, manifests: Iterable[Manifest]) -> list[Deletion]:
    """Returns the configs and policies that no file has."""
    kept = {Deletion(x.kind, x.namespace or inspector.home, x.name) for x in manifests}
    shown = {kind: inspector.shown(_live(inspector, kind)) for kind in (CONFIG, POLICY)}
    live = {Deletion(kind, *ref) for kind, refs in shown.items() for ref in refs}
    return sorted(live - kept)


async def protected_namespaces(inspector: Inspector) -> set[str]:
    """Returns the namespaces in which the chart's policy keeps bound launchers alive."""
    policies = await admission_policies(inspector.client, "validating", "bound-launchers.")
    return {x for x in inspector.namespaces_in_use() if any(p.covers(x) for p in policies or ())}


def collected(inspector: Inspector, deletion: Deletion, protected: set[str]) -> list[Launcher]:
    """Returns the launchers that the garbage collector deletes with their owner."""
    occupancy, (kind, namespace, name) = inspector.cluster.occupancy, deletion
    nodes = sorted(occupancy.nodes_of(Ref(namespace, name))) if kind == CONFIG else ()
    launchers = (x for node in nodes for x in occupancy.launchers(Key(namespace, node, name)))
    return [
        each
        for each in launchers
        if not (each.terminating or (each.requester and namespace in protected))
    ]


def delete(inspector: Inspector, deletion: Deletion, launchers: list[Launcher]) -> None:
    record = _live(inspector, deletion.kind)[Ref(deletion.namespace, deletion.name)]
    for each in (record, *launchers):
        inspector.apply(Changed(each, None))


def _live(inspector: Inspector, kind: str) -> Mapping[Ref, Record]:
    cluster = inspector.cluster
    by_kind: dict[str, Mapping[Ref, Record]] = {
        CONFIG: cluster.configs,
        POLICY: cluster.policies,
        SERVER_CONFIG: cluster.inventory.server_configs,
    }
    return by_kind[kind]
