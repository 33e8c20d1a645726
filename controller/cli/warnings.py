"""What `status` and `plan` warn of, whatever was asked."""

from collections import defaultdict
from collections.abc import Iterator

from controller.cli.inspector import Inspector
from controller.cli.leader_state import lease_of
from controller.cli.output import some
from controller.model.names import STEER, Key
from controller.model.population_policies import Policy
from controller.reporting.device_classes import why_left_alone, writer_name
from controller.reporting.readiness import go_populator_warnings
from controller.state.cluster import OptionalApi


def general_warnings(inspector: Inspector) -> list[str]:
    """Call the inspector's `decide` first."""
    return [
        *filter(None, [inspector.leader.problem]),
        *_about_the_scope(inspector),
        *_about_the_objects(inspector),
        *_about_the_nodes(inspector),
        *go_populator_warnings(inspector.cluster),
    ]


def steering_warnings(inspector: Inspector) -> list[str]:
    return [*_about_affinities(inspector), *_about_device_classes(inspector)]


def _about_the_scope(inspector: Inspector) -> Iterator[str]:
    in_use = inspector.namespaces_in_use()
    for namespace in inspector.namespaces:
        if namespace and namespace not in in_use:
            text = f"namespace {namespace} has no LauncherConfig or policy"
            if namespace in inspector.absent_namespaces:
                text += ", as there is no such namespace"
            yield f"{text}; check -n, or try -A"
            if doubt := inspector.namespace_doubts.get(namespace):
                yield f"cannot tell whether namespace {namespace} exists: {doubt}"


def _about_the_nodes(inspector: Inspector) -> list[str]:
    nodes = defaultdict(list)
    for name, node in sorted(inspector.cluster.types.nodes.items()):
        for text in node.warnings:
            nodes[text].append(name)
    return [f"node {some(names)}: {text}" for text, names in nodes.items()]


def _about_affinities(inspector: Inspector) -> list[str]:
    cluster, steered = inspector.cluster, defaultdict(list)
    for node in cluster.occupancy.nodes():
        for each in cluster.occupancy.requesters_on(node):
            model = cluster.inventory.server_configs.get((each.namespace, each.server_config))
            if model and cluster.is_steered(key := Key(each.namespace, node, model.config)):
                steered[key.config_ref].append(each.steered)
    return [
        f"config {inspector.title(*ref)} has {STEER} on, and none of its requesters carries the "
        "affinity; `launcher-populator steer` prints it"
        for ref, requesters in sorted(steered.items())
        if not any(requesters)
    ]


def _about_device_classes(inspector: Inspector) -> list[str]:
    if not (inspector.cluster.options.steer_devices and inspector.leader.histories):
        return []
    if problem := inspector.cluster.problem_with(OptionalApi.DEVICES, ""):
        return [f"DeviceClasses are not checked: {problem}"]
    config_map, history = next(iter(inspector.leader.histories.items()))
    writer = writer_name(*lease_of(config_map))
    classes = (each for _, each in sorted(inspector.cluster.device_classes.items()))
    return list(filter(None, (why_left_alone(each, history.served, writer) for each in classes)))


def _about_the_objects(inspector: Inspector) -> list[str]:
    """A config's trouble is listed once, and not again for each policy that names it."""
    by_kind: dict[str, list[str]] = {"policy": [], "config": []}
    of_configs: set[str] = set()
    for each in inspector.assessments():
        ref = each.subject.meta.ref
        texts = dict.fromkeys(
            x.text for x in (*each.errors, *each.warnings) if x.reason != "GoPopulator"
        )
        if isinstance(each.subject, Policy):
            kind, known = "policy", {*of_configs, *inspector.cluster.policy_errors(ref)}
        else:
            kind, known = "config", set()
            of_configs.update(texts)
        subject = f"{kind} {inspector.title(*ref)}"
        by_kind[kind] += [
            f"{subject}: {text}"
            for text in texts
            if text not in known and " is malformed: " not in text
        ]
    return [*by_kind["policy"], *by_kind["config"]]
