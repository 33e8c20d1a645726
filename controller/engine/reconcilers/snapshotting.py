"""Builds the snapshot from which a key is planned. It changes nothing."""

from controller.allocation.allocator import Allocator
from controller.allocation.key_view import KeyState, state_fields
from controller.allocation.sleepers import steering_labels
from controller.engine.reconcilers.tracker import key_under
from controller.model.names import Key
from controller.model.pods import Launcher, Models
from controller.planning.pacer import RolloutPacer
from controller.planning.snapshots import LoadState, Snapshot, Staging, Steering
from controller.state.cluster import Cluster, OptionalApi
from controller.state.revisions import Revision


def build_snapshot(
    key: Key, cluster: Cluster, allocator: Allocator, pacer: RolloutPacer
) -> Snapshot:
    config, history, inventory = key.config_ref, cluster.history, cluster.inventory
    exists = config in cluster.configs or cluster.launchers(key)
    desired = allocator.shares.desired(key) if exists else ()
    fields = state_fields(cluster, key, desired, allocator.sleepers.pools.demand(key).launchers)
    state = KeyState(*fields)
    revision, launchers, refusal = state.revision, state.launchers, history.refusals.get(key)
    groups = cluster.group_writes.laid_over(key, cluster.groups(key))
    staging = _staging(key, cluster, allocator, pacer) if revision else None
    uses_groups = groups or _is_gang(revision) or (staging and _is_gang(staging.revision))
    with_models = [each for each in launchers if each.models is Models.SOME and each.live]
    sleepers = [each for x in with_models for each in inventory.sleepers(x) or ()]
    elsewhere, fma = 0, cluster.fma
    if revision and refusal and any(each.template_hash != revision.hash for each in launchers):
        replaced = cluster.occupancy.nodes_with(config, revision.hash)
        elsewhere = sum(replaced.values()) - replaced.get(key.node, 0)
        elsewhere += pacer.making_room_elsewhere(key)
    problem = cluster.problem_with(OptionalApi.POD_GROUPS, key.namespace) if uses_groups else None
    return Snapshot(  # type: ignore[misc]  # Unpacking is faster than copying by name.
        *fields,
        groups=groups,
        groups_problem=problem,
        refusal=refusal,
        backoff=history.backoffs.get(key),
        pending_checks=cluster.pod_writes.checks(key, cluster.options.expectation_timeout),
        orphans=history.orphans.get(key, ()),
        target=allocator.target(key),
        sleepers=len(sleepers),
        sleep_memory=sum(cluster.profiles.size(config, each.digest).amount for each in sleepers),
        instance_memory={each.uid: cluster.profiles.memory_of(each) for each in with_models},
        loads=_loads(key, launchers, cluster),
        steering=_steering(key, launchers, cluster) if cluster.is_steered(key) else None,
        rollout_denial=pacer.denial(key, staged=False),
        replaced_elsewhere=elsewhere,
        staging=staging,
        hashes={x.uid: fma.annotations(x) for x in launchers if x.preloader or fma.is_other(x)},
    )


def _is_gang(revision: Revision | None) -> bool:
    return bool(revision and revision.template and revision.template.gang)


def _staging(
    key: Key, cluster: Cluster, allocator: Allocator, pacer: RolloutPacer
) -> Staging | None:
    revision = cluster.templates.staging_of(key.config_ref)
    if not (revision and revision.usable and (config := cluster.templates.next_of(key.config_ref))):
        return None
    history, own = cluster.history, key_under(key, config)
    refusal, backoff = history.refusal(own, revision.hash), history.backoffs.get(own)
    backoff = backoff if backoff and backoff.template_hash == revision.hash else None
    denial = pacer.denial(key, staged=True)
    proven, canary = pacer.is_proven_for(key), allocator.sleepers.stagings.canary(key)
    for_preloading = allocator.sleepers.pools.demand(key, staged=True).launchers
    return Staging(config.name, revision, refusal, denial, backoff, proven, canary, for_preloading)


def _loads(key: Key, launchers: tuple[Launcher, ...], cluster: Cluster) -> dict[str, LoadState]:
    loads, has_preloaders = {}, bool(cluster.preloads.on(key.node))
    for launcher in launchers:
        if has_preloaders and (pod := cluster.preloads.of(launcher)):
            is_signed = cluster.inventory.shows(launcher, pod.sleepers().get(launcher.uid))
            loads[launcher.uid] = LoadState(pod, pod.ref in cluster.preloads.stopping, is_signed)
        elif launcher.preloader:
            loads[launcher.uid] = LoadState(None)
    return loads


def _steering(key: Key, launchers: tuple[Launcher, ...], cluster: Cluster) -> dict[str, Steering]:
    labels, steering = steering_labels(cluster, key, launchers), {}
    for launcher in launchers:
        contents = cluster.inventory.contents.get(launcher.uid)
        if launcher.idle and (contents or launcher.steering_labels or labels.get(launcher.uid)):
            known = contents.known if contents else ()
            steering[launcher.uid] = Steering(labels.get(launcher.uid, ()), known)
    return steering
