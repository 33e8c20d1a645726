"""Finds policies that are valid yet look like a typo, and starts the graces of a policy edit."""

from collections.abc import Iterator

from controller.model import names
from controller.model.names import Key, Ref
from controller.model.population_policies import Policy, any_applies
from controller.state.graces import Grace, GraceKind, Graces
from controller.state.node_types import NodeTypes
from controller.state.occupancy import Occupancy
from controller.state.options import Options


def config_missing(config: str) -> str:
    return f'LauncherConfig "{config}" does not exist'


def suspicions(types: NodeTypes, policy: Ref) -> dict[str, str]:
    """Returns the configs for which the policy has a count that has no effect, each with why."""
    rule = types.rules.get(policy)
    if rule is None:
        return {}
    counted = {config: count for config, count in rule.counts.items() if count}
    selected, why = types.types_of(policy), ""
    if not selected:
        why = "it selects no node; `explain NODE` says why"
    elif rule.count_per and not any(
        ask.count for each in selected for ask in each.selected_by[policy].values()
    ):
        why = f"no node that it selects has {rule.count_per}, which its {names.COUNT_PER} names"
    existing = types.existing_among(policy[0], counted)
    reasons = ((name, why if name in existing else config_missing(name)) for name in counted)
    return {config: reason for config, reason in reasons if reason}


class PolicyGraces:
    def __init__(
        self, types: NodeTypes, occupancy: Occupancy, graces: Graces, options: Options
    ) -> None:
        self._types, self._occupancy = types, occupancy
        self._graces, self._options = graces, options

    def edited(
        self, ref: Ref, old: Policy | None, changed: set[Key], was_suspect: set[str], now: float
    ) -> set[Key]:
        """Starts and ends graces after an edit. Returns the keys whose earlier graces changed."""
        suspect = suspicions(self._types, ref).keys()
        earlier = self._graces.held_by(ref)
        became_suspect = bool(suspect - was_suspect)
        # A policy that is deleted and created again is one edit, so its running graces count.
        asked = {key: grace.count for key, grace in earlier if became_suspect and grace.until > now}
        asked |= self._asked_before(old, changed) if old else {}
        rule = self._types.rules.get(ref)
        for key, count in asked.items():
            dropped = rule and (key.config in suspect or key.config not in rule.counts)
            if became_suspect and dropped:
                self._start(key, GraceKind.SUSPECT, count, ref, now)
            elif not any_applies(self._types.desired_of(key.node).get(key.config_ref, ())):
                self._start(key, GraceKind.POLICY, count, ref, now)
        for key, grace in earlier:
            # A count that is lowered for a config that the policy does serve acts at once.
            if rule and key.config in rule.counts and key.config not in suspect:
                self._shorten(key, grace, now)
        return {key for key, _ in earlier}

    def end_for_mended(self, invalid: set[Ref], now: float) -> set[Key]:
        """Ends the long grace of each policy that is no longer suspect. Returns its keys."""
        ended = set()
        for ref in self._graces.keys_by_suspect.keys() - invalid:
            if not suspicions(self._types, ref):
                for key, grace in self._graces.held_by(ref):
                    self._shorten(key, grace, now)
                    ended.add(key)
        return ended

    def _shorten(self, key: Key, grace: Grace, now: float) -> None:
        if grace.cause is GraceKind.SUSPECT:
            self._graces.remove(key, grace)
            if grace.until > now:
                self._start(
                    key, GraceKind.POLICY, grace.count, Ref(key.namespace, grace.policy), now
                )

    def _start(self, key: Key, kind: GraceKind, count: int, policy: Ref, now: float) -> None:
        options = self._options
        seconds = options.suspect_grace if kind is GraceKind.SUSPECT else options.policy_grace
        if count and seconds:
            self._graces.add(key, Grace(kind, count, now + seconds, policy[1]), now)

    def _asked_before(self, old: Policy, changed: set[Key]) -> Iterator[tuple[Key, int]]:
        for key in changed:
            launchers, node = self._occupancy.launchers(key), self._types.nodes.get(key.node)
            if not (launchers and node and may_name(old, key.config_ref)):
                continue
            if old.rule is None:
                # While the policy was invalid, it kept all the key's launchers.
                yield key, len(launchers)
            elif (units := old.rule.units(node)) is not None:
                spare = self._occupancy.demand(key).requesters + old.rule.spare
                yield key, max(old.rule.counts[key.config] * units, spare if old.rule.spare else 0)


def may_name(policy: Policy, config: Ref) -> bool:
    """Whether the policy names the config. With an unreadable list, it may name any."""
    named = policy.configs is None or config[1] in policy.configs
    return named and policy.meta.namespace == config[0]
