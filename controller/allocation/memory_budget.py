"""Divides a node's budget for the memory of idle launchers among its keys."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from controller.allocation.fit import memory_of
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher, Models
from controller.model.population_policies import DesiredCount, wanted_by
from controller.model.requests import MEMORY
from controller.state.cluster import Cluster


class IdleLimit(NamedTuple):
    """The most launchers that a key may have beyond its demand."""

    current: int
    staged: int
    budget: int
    old: int = 0
    """The same for launchers of an earlier template, at their own size."""


class _Claim(NamedTuple):
    memory: int
    wanted: int
    existing: int
    with_sleepers: int
    staged_memory: int
    old_memory: int = 0


def idle_limits(
    cluster: Cluster, node: Node, desired_of: Callable[[Key], tuple[DesiredCount, ...]]
) -> dict[Key, IdleLimit]:
    """Returns a limit only for the keys that the budget holds back."""
    amount = node.memory_budget or cluster.options.idle_memory_budget
    if amount is None or (amount.percent and MEMORY not in node.allocatable):
        return {}
    budget = amount.of(node.allocatable.get(MEMORY, 0))
    keys = cluster.keys_on(node.name)
    claims = {key: claim for key in keys if (claim := _claim(cluster, key, desired_of(key)))}
    if sum(c.wanted * (c.memory + c.staged_memory) for c in claims.values()) <= budget:
        return {}
    # The annotation may have been meant to raise the budget, so what exists stays.
    kept = {k: min(c.existing, c.wanted) for k, c in claims.items() if node.bad_memory_budget}
    if untried := [key for key in claims if cluster.revisions[key.config_ref].untried]:
        # Its dry run may yet fail, so the others neither grow into its share nor shrink for it.
        as_it_is = claims | {key: _claim_for_what_exists(cluster, key) for key in untried}
        kept = {k: min(n, claims[k].existing) for k, n in _divide(budget, as_it_is, kept).items()}
    granted = _divide(budget, claims, kept)

    # A new template that is too large, perhaps by a typo, must not cost the launchers that fit.
    as_before = {k: c._replace(memory=c.old_memory or c.memory) for k, c in claims.items()}
    old = granted if as_before == claims else _divide(budget, as_before, kept)

    # Staged launchers get what is left, as they never displace a current one.
    left, limits = budget - sum(granted[k] * c.memory for k, c in claims.items()), {}
    for key, claim in sorted(claims.items()):
        staged = granted[key]
        if claim.staged_memory:
            staged = min(staged, max(left, 0) // claim.staged_memory)
            left -= staged * claim.staged_memory
        if staged < claim.wanted:
            limits[key] = IdleLimit(
                granted[key], staged, budget, old[key] if claim.old_memory else 0
            )
    return limits


def _divide(budget: int, claims: Mapping[Key, _Claim], kept: Mapping[Key, int]) -> Counter[Key]:
    """Grants one launcher at a time to the namespace that has least, and in it to the config."""
    granted = Counter({k: c.wanted for k, c in claims.items() if not c.memory} | dict(kept))
    used: Counter[str] = Counter()
    for key, number in granted.items():
        used[key.namespace] += number * claims[key].memory

    def turn(key: Key) -> tuple[int, bool, int, bool, Key]:
        claim, number = claims[key], granted[key]
        is_empty, is_new = number >= claim.with_sleepers, number >= claim.existing
        return used[key.namespace], is_empty, number * claim.memory, is_new, key

    while True:
        left = budget - used.total()
        waiting = [k for k, c in claims.items() if granted[k] < c.wanted and 0 < c.memory <= left]
        if not waiting:
            return granted
        key = min(waiting, key=turn)
        granted[key] += 1
        used[key.namespace] += claims[key].memory


def _claim(cluster: Cluster, key: Key, desired: tuple[DesiredCount, ...]) -> _Claim | None:
    revision = cluster.revisions.get(key.config_ref)
    if revision is None or revision.options.is_next:
        return None
    if revision.malformed:
        return _claim_for_what_exists(cluster, key)
    demand, launchers = cluster.occupancy.demand(key), cluster.occupancy.launchers(key)
    bound = sum(each.live and bool(each.requester) for each in launchers)
    in_demand = max(demand.requesters, bound)
    idle, existing = _idle(cluster, key)
    graces = cluster.history.graces.of(key, demand.requesters)
    graced = min(max((grace.count for grace in graces), default=0) - in_demand, existing)
    next_config = cluster.templates.next_of(key.config_ref)
    staging = cluster.revisions.get(next_config) if next_config else None
    is_staging = staging and staging.hash not in ("", revision.hash)
    return _Claim(
        memory_of(revision.dry_run.requests),
        max(wanted_by(desired, demand.requesters) - in_demand, graced, 0),
        existing,
        sum(each.models is Models.SOME for each in idle),
        memory_of(staging.dry_run.requests) if staging and is_staging else 0,
        max((memory_of(x.requests) for x in idle if x.template_hash != revision.hash), default=0),
    )


def _claim_for_what_exists(cluster: Cluster, key: Key) -> _Claim:
    """For a config of which nothing is created or deleted."""
    idle, existing = _idle(cluster, key)
    memory = max((memory_of(each.requests) for each in idle), default=0)
    return _Claim(memory, existing, existing, existing, 0)


def _idle(cluster: Cluster, key: Key) -> tuple[list[Launcher], int]:
    """Returns the idle launchers that are not staged, and how many no requester waits for."""
    staged = cluster.history.staged.get(key.config_ref, {})
    idle = [x for x in cluster.occupancy.launchers(key) if x.idle and x.template_hash not in staged]
    return idle, max(len(idle) - cluster.occupancy.demand(key).waiting, 0)
