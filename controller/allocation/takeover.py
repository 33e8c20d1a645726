"""Gives a grace to the surplus that a new leader finds, as its cause may have gone unseen."""

from controller.allocation.account import DesiredOf
from controller.allocation.holds import retention
from controller.allocation.key_view import KeyView
from controller.model.names import Key
from controller.model.population_policies import wanted_by
from controller.state.cluster import Cluster
from controller.state.graces import Grace, GraceKind
from controller.state.revisions import keep_alive
from controller.state.suspects import suspicions


def grace_surplus(
    cluster: Cluster, key: Key, desired_of: DesiredOf, for_preloading: int, now: float
) -> None:
    """Starts the graces that the key would have if this replica had seen its count fall.

    Call it before the key's first plan.
    """
    launchers, desired = cluster.occupancy.launchers(key), desired_of(key)
    if len(launchers) <= wanted_by(desired, cluster.occupancy.demand(key).requesters):
        return
    view = KeyView.of(cluster, key, desired, for_preloading)
    kept, options = retention(view, now), cluster.options
    warm = [list(filter(view.has_been_ready, each)) for each in (view.current, view.old)]
    existing = view.occupied + max(map(len, warm))
    going = (launcher for launcher, hold in (*kept.surplus, *kept.old) if hold is None)
    if existing <= view.asked or not any(map(view.has_been_ready, going)):
        return
    seconds = options.node_grace
    if _may_be_a_typo(cluster, key):
        seconds = max(seconds, options.suspect_grace)
    for kind, lasts in (
        (GraceKind.NODE, seconds),
        (GraceKind.DEMAND, keep_alive(view.state.revision, options)),
    ):
        if lasts:
            cluster.history.graces.add(key, Grace(kind, existing, now + lasts, takeover=True), now)


def _may_be_a_typo(cluster: Cluster, key: Key) -> bool:
    """Whether a suspect policy names the key's config, or one that does not exist."""
    policies = (ref for ref in cluster.types.rules if ref[0] == key.namespace)
    named = {config for ref in policies for config in suspicions(cluster.types, ref)}
    return any(x == key.config or (key.namespace, x) not in cluster.configs for x in named)
