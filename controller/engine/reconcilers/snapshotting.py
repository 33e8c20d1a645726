"""The one way to build a key's snapshot. It only reads."""

from controller.allocation.allocator import Allocator
from controller.allocation.sleepers import steering_labels
from controller.engine.reconcilers.tracker import key_under
from controller.model.names import Key
from controller.model.pods import Launcher, Models
from controller.planning.pacer import RolloutPacer
from controller.planning.snapshots import Snapshot, Staging, Steering
from controller.state.cluster import Cluster, OptionalApi
from controller.state.revisions import Revision


def build_snapshot(
    key: Key, cluster: Cluster, allocator: Allocator, pacer: RolloutPacer
) -> Snapshot:
    config, history, inventory = key.config_ref, cluster.history, cluster.inventory
    revision, demand = cluster.revisions.get(config), cluster.occupancy.demand(key)
    if revision and revision.options.is_next:
        revision = Revision(None, error="it holds another config's next template; name that one")
    launchers = cluster.launchers(key)
    groups = cluster.group_writes.laid_over(key, cluster.groups(key))
    staging = _staging(key, revision, cluster, pacer)
    uses_groups = groups or _is_gang(revision) or (staging and _is_gang(staging.revision))
    with_models = [each for each in launchers if each.models is Models.SOME]
    refusal, rollout = history.refusals.get(key), history.rollouts.get(config)
    elsewhere = 0
    if revision and refusal and any(each.template_hash != revision.hash for each in launchers):
        replaced = cluster.occupancy.nodes_with(config, revision.hash)
        elsewhere = sum(replaced.values()) - replaced.get(key.node, 0)
        elsewhere += pacer.making_room_elsewhere(key)
    return Snapshot(
        key=key,
        node=cluster.types.nodes.get(key.node),
        revision=revision,
        desired=allocator.shares.desired(key) if config in cluster.configs or launchers else (),
        demand=demand,
        launchers=launchers,
        invalid_policies=cluster.invalid_policies(config),
        graces=history.graces.of(key, demand.requesters),
        groups=groups,
        groups_problem=cluster.problem_with(OptionalApi.POD_GROUPS, key.namespace)
        if uses_groups
        else None,
        refusal=refusal,
        backoff=history.backoffs.get(key),
        pending_checks=cluster.pod_writes.checks(key, cluster.options.expectation_timeout),
        were_ready=history.were_ready,
        orphans=history.orphans.get(key, ()),
        target=allocator.target(key),
        values={each.uid: inventory.value(each) for each in with_models} if with_models else None,
        sleepers=sum(len(inventory.sleepers(each) or ()) for each in with_models if each.live),
        steering=_steering(key, launchers, cluster)
        if revision and revision.options.steer
        else None,
        rollout_since=rollout.since if rollout else 0.0,
        rollout_denial=pacer.denial(key, staged=False),
        replaced_elsewhere=elsewhere,
        staged_hashes=history.staged.get(config),
        staging=staging,
    )


def _is_gang(revision: Revision | None) -> bool:
    return bool(revision and revision.template and revision.template.gang)


def _staging(
    key: Key, live: Revision | None, cluster: Cluster, pacer: RolloutPacer
) -> Staging | None:
    config = cluster.templates.next_of(key.config_ref)
    revision = cluster.revisions.get(config) if config else None
    if not (live and config and revision and revision.usable) or revision.hash == live.hash:
        return None
    refusal = cluster.history.refusal(key_under(key, config), revision.hash)
    return Staging(config[1], revision, refusal, pacer.denial(key, staged=True))


def _steering(key: Key, launchers: tuple[Launcher, ...], cluster: Cluster) -> dict[str, Steering]:
    in_use, steering = cluster.occupancy.gpus_in_use(key.node), {}
    for launcher in launchers:
        if launcher.idle:
            contents = cluster.inventory.contents.get(launcher.uid)
            labels = steering_labels(cluster, launcher, in_use)
            steering[launcher.uid] = Steering(labels, contents.known if contents else ())
    return steering
