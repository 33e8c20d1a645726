"""What `status` and `plan` warn of, whatever was asked."""

import math
from collections import defaultdict
from collections.abc import Iterator

from cache.errors import ApiError
from controller.allocation.room_totals import without_gpu_room
from controller.cli.inspector import Inspector
from controller.cli.leader_state import lease_of
from controller.cli.leases import LeaseSpec, complaint_about, read_lease
from controller.cli.output import some
from controller.model import names
from controller.model.names import Key, Ref
from controller.model.pods import Models
from controller.model.population_policies import Policy
from controller.reporting.device_classes import why_left_alone, writer_name
from controller.reporting.findings import model_errors, model_warnings, preload_obstacles
from controller.reporting.readiness import go_populator_warnings
from controller.state.cluster import OptionalApi

_NO_LEASE = (
    "no controller's Lease was found for {}, so either no controller runs, or it runs with "
    "--leader-elect=false or with a Lease that --lease-namespace and --lease-name must name"
)
_NO_STEERING_API = "this cluster has no MutatingAdmissionPolicy API, so only `steer -f` can steer"
# The sidecar signs within seconds of its start.
_UNSIGNED_SECONDS = 120.0


def general_warnings(inspector: Inspector) -> list[str]:
    """Returns the warnings that `status` and `plan` share. Call the inspector's `decide` first."""
    return [
        *filter(None, [inspector.leader.problem]),
        *_about_the_scope(inspector),
        *_about_the_releases(inspector),
        *_about_undecodable_objects(inspector),
        *_about_the_objects(inspector),
        *warnings_about_models(inspector),
        *_about_the_nodes(inspector),
        *go_populator_warnings(inspector.cluster),
    ]


def steering_warnings(inspector: Inspector) -> list[str]:
    return [
        *_about_affinities(inspector),
        *_about_device_classes(inspector),
        *sidecar_warnings(inspector),
    ]


def warnings_about_models(inspector: Inspector) -> list[str]:
    """Returns the models' warnings. Models that have the same warning share one line."""
    cluster, models = inspector.cluster, defaultdict(list)
    for model in inspector.models():
        obstacles = preload_obstacles(inspector.room.index, model)
        for finding in (*model_warnings(cluster, model), *obstacles):
            models[finding.text].append(inspector.title(*model.ref))
    of_models = (f"model {some(titles)}: {text}" for text, titles in models.items())
    return [*of_models, *_about_gpus_without_room(inspector)]


def model_error_texts(inspector: Inspector) -> list[str]:
    return [
        f"model {inspector.title(*model.ref)}: {finding.text}"
        for model in inspector.models()
        for finding in model_errors(inspector.cluster, model, inspector.clock.now())
    ]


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


def _about_the_releases(inspector: Inspector) -> Iterator[str]:
    """Warns of namespaces whose release has other settings than those that the inspector uses."""
    histories = inspector.leader.histories
    used = next(iter(histories), None)
    for ref, spaces in inspector.leader.by_release(sorted(inspector.namespaces_in_use())).items():
        if used and ref and histories[ref].settings != histories[used].settings:
            yield (
                f"another release, with other settings than those used here, serves "
                f"{some(list(spaces))}; give its namespaces alone to -n"
            )


def _about_undecodable_objects(inspector: Inspector) -> list[str]:
    objects = defaultdict(list)
    for informer in inspector.caches.informers:
        for name, error in sorted(informer.store.errors.items()):
            objects[informer.scope.resource.plural, error].append(name.removeprefix("/"))
    return [f"cannot read the {kind} {some(x)}: {error}" for (kind, error), x in objects.items()]


def _about_the_nodes(inspector: Inspector) -> list[str]:
    nodes = defaultdict(list)
    for name, node in sorted(inspector.cluster.types.nodes.items()):
        for text in node.warnings:
            nodes[text].append(name)
    return [f"node {some(on)}: {text}" for text, on in nodes.items()]


def _about_affinities(inspector: Inspector) -> Iterator[str]:
    cluster, unsteered, astray = inspector.cluster, set(), set()
    pending = (x.pod for x in cluster.pods.pending.values() if inspector.shows(x.namespace))
    requesters = [*inspector.requesters(), *pending]
    for each in requesters:
        model = cluster.inventory.server_configs.get(each.model)
        if (
            not model
            or each.opts_out
            or not cluster.is_steered(Key(each.namespace, "", model.config))
        ):
            continue
        workload = inspector.title(each.namespace, each.workload)
        if not each.steered_by:
            unsteered.add(workload)
        elif names.asleep_label(model.name) not in each.steered_by:
            astray.add((workload, model.name, each.steered_by[0].removeprefix(names.ASLEEP_PREFIX)))
    how = "the chart's admission policy steers only new Pods, and `steer -f` any manifest"
    for workload in sorted(unsteered):
        why = how if inspector.has_steering_api else _NO_STEERING_API
        yield f"{workload} is not steered to its model's sleepers: {why}"
    for workload, own, other in sorted(astray):
        yield f"{workload} serves {own}, and is steered to {other}; `steer -f` corrects that"
    if inspector.models() and not (requesters or inspector.has_steering_api):
        yield _NO_STEERING_API


def sidecar_warnings(inspector: Inspector) -> Iterator[str]:
    unsigned, long_ago = defaultdict(list), inspector.clock.now() - _UNSIGNED_SECONDS
    for each in inspector.cluster.occupancy.all_launchers():
        if (
            each.models is Models.UNKNOWN
            and each.live
            and (each.ready_since or math.inf) < long_ago
        ):
            unsigned[each.config_ref].append(each.name)
    for ref in inspector.shown(unsigned):
        revision = inspector.cluster.revisions.get(ref)
        spec = revision.template.pod["spec"] if revision and revision.template else {}
        account = spec.get("serviceAccountName", "default")
        yield (
            f"config {inspector.title(*ref)}: FMA's sidecar has not reported the models of "
            f"{some(sorted(unsigned[ref]))}, so nothing is steered or preloaded there; its service "
            f"account {account} must be allowed to get and patch Pods"
        )


def _about_gpus_without_room(inspector: Inspector) -> list[str]:
    nodes, with_models = defaultdict(list), {each.namespace for each in inspector.models()}
    for state in inspector.node_states() if with_models else ():
        for namespace, why in without_gpu_room(state).items():
            if namespace in with_models:
                nodes[namespace, why].append(state.node.name)
    return [f"namespace {x}: on {some(on)}, {why}" for (x, why), on in nodes.items()]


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
    """Returns the policies' and configs' findings. A policy does not repeat its config's."""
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


async def lease_warnings(inspector: Inspector) -> list[str]:
    """Returns a warning for the namespaces in use that no live Lease stands for."""
    read: dict[Ref, LeaseSpec | ApiError] = {}
    unserved = defaultdict(list)
    for namespace in sorted(inspector.namespaces_in_use()):
        complaints = []
        for ref in inspector.leader.leases_for(namespace):
            if ref not in read:
                read[ref] = await read_lease(inspector.client, ref)
            complaints.append(complaint_about(ref, read[ref], inspector.clock.now()))
            if complaints[-1] is None:
                break
        else:
            unserved[next(filter(None, complaints), "")].append(namespace)
    return [text or _NO_LEASE.format(some(spaces)) for text, spaces in unserved.items()]
