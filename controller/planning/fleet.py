"""The indexes together. Each change returns the keys whose snapshot it altered, and no others."""

from collections.abc import Iterable
from typing import TypeVar

from msgspec import structs

from controller.launcher.hashing import config_hash
from controller.model.configs import Config, ServerConfig
from controller.model.groups import Group
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher, Requester
from controller.model.policies import Ask, Policy
from controller.planning.graces import Graces, wanted_by
from controller.planning.node_types import NodeTypes, Ref, changed_configs
from controller.planning.occupancy import Occupancy, Shift
from controller.planning.options import Options
from controller.planning.revisions import Revision, Trial, revise
from controller.planning.snapshot import Snapshot

Pod = Launcher | Requester
K = TypeVar("K")
V = TypeVar("V")


class Fleet:
    """The `apply_*` methods take a store's old and new record. At least one is not None."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.types = NodeTypes()
        self.occupancy = Occupancy()
        self.policies: dict[Ref, Policy] = {}
        self.configs: dict[Ref, Config] = {}
        self.revisions: dict[Ref, Revision] = {}
        self.groups_problems: dict[str, str] = {}  # by namespace; "" stands for all of them
        self._graces = Graces()
        self._invalid: dict[str, dict[str, Policy]] = {}  # by namespace, then by name
        self._groups: dict[str, tuple[Group, ...]] = {}  # by node

    def snapshot(self, key: Key) -> Snapshot:
        config = (key.namespace, key.config)
        demand = self.occupancy.demand(key)
        revision = self.revisions.get(config)
        groups = tuple(each for each in self._groups.get(key.node, ()) if each.key == key)
        uses_groups = groups or (revision and revision.template and revision.template.gang)
        launchers = self.occupancy.launchers(key)
        return Snapshot(
            key=key,
            node=self.types.nodes.get(key.node),
            revision=revision,
            asks=self._asks(key),
            demand=demand,
            launchers=launchers,
            template_proven=self._is_proven(config),
            invalid_policies=self._invalid_policies_of(config),
            graces=self._graces.of(key, demand.requesters),
            groups=groups,
            groups_problem=self.groups_problem(key.namespace) if uses_groups else None,
        )

    def groups_problem(self, namespace: str) -> str | None:
        return self.groups_problems.get(namespace, self.groups_problems.get(""))

    def keys(self) -> set[Key]:
        """Every key that wants or has anything."""
        configs = {config for each in self.types.types.values() for config in each.asks}
        return self._keys_of({*configs, *self.occupancy.configs()}) | self._group_keys()

    def looks_short(self, key: Key) -> bool:
        """A quick guess at whether a plan would create something. It only orders work."""
        demand = self.occupancy.demand(key)
        live = sum(launcher.live for launcher in self.occupancy.launchers(key))
        return demand.waiting > 0 or live < wanted_by(self._asks(key), demand.requesters)

    def keys_on(self, node: str) -> set[Key]:
        asked = (Key(namespace, node, config) for namespace, config in self.types.asks_of(node))
        grouped = (group.key for group in self._groups.get(node, ()))
        return {*asked, *self.occupancy.keys_on(node), *grouped}

    def apply_node(self, old: Node | None, new: Node | None, now: float) -> set[Key]:
        name = new.name if new else old.name if old else ""
        before = self.types.asks_of(name)
        self.types.set_node(name, new)
        changed = changed_configs(before, self.types.asks_of(name))
        if new is None:
            self._graces.node_removed(name)
        elif old and changed and self.options.node_grace:
            self._graces.node_changed(old, before, now, self.options.node_grace)
        dirty = {Key(namespace, name, config) for namespace, config in changed}
        if old is None or new is None or _placement(old) != _placement(new):
            dirty |= self.keys_on(name)
        return dirty

    def apply_policy(self, old: Policy | None, new: Policy | None, now: float) -> set[Key]:
        namespace, name = ref = _ref(old, new)
        _set(self.policies, ref, new)
        if old and new and (old.rule, old.configs) == (new.rule, new.configs):
            return set()
        dirty = {
            Key(namespace, node, config)
            for (_, config), nodes in self.types.set_rule(ref, new.rule if new else None)
            for node in nodes
        }
        for node in self._graces.policies_changed(self.types.asks_if, now):
            dirty.update(self.occupancy.keys_on(node))

        invalid = self._invalid.setdefault(namespace, {})
        _set(invalid, name, new if new and new.rule is None else None)
        _set(self._invalid, namespace, invalid or None)
        for policy in (old, new):
            if policy and policy.rule is None:
                held = (c for c in self.occupancy.configs() if _holds(policy, c))
                dirty |= self._keys_of(held)
        return dirty

    def apply_config(self, old: Config | None, new: Config | None, now: float) -> set[Key]:
        ref = _ref(old, new)
        _set(self.configs, ref, new)
        if old and new and _pod_inputs(old) == _pod_inputs(new):
            return set()
        previous = self.revisions.get(ref)
        # While a config is being deleted, the garbage collector would undo each create.
        usable = new and new.meta.deletion_timestamp is None
        revision = revise(new, previous, self.options) if new and usable else None
        _set(self.revisions, ref, revision)
        return set() if revision == previous else self._keys_of([ref])

    def apply_trial(self, config: Ref, trial: Trial) -> set[Key]:
        if self.revisions[config].trial == trial:
            return set()
        self.revisions[config] = structs.replace(self.revisions[config], trial=trial)
        return self._keys_of([config])

    def apply_server_config(
        self, old: ServerConfig | None, new: ServerConfig | None, now: float
    ) -> set[Key]:
        either = new or old
        assert either
        config = new.config if new else None
        shifts = self.occupancy.set_server_config((either.namespace, either.name), config)
        return self._shifted(shifts, now)

    def apply_pod(self, old: Pod | None, new: Pod | None, now: float) -> set[Key]:
        launchers = [pod for pod in (old, new) if isinstance(pod, Launcher)]
        if len(launchers) == 2 and _same_but_for_version(*launchers):
            # The new version is stored all the same: a delete needs it as its precondition.
            self.occupancy.update_version(launchers[1])
            return set()
        configs = {(each.namespace, each.config) for each in launchers if each.ready}
        proven = {config: self._is_proven(config) for config in configs}
        dirty = self._shifted(self.occupancy.set_pod(old, new), now)
        dirty.update(launcher.key for launcher in launchers)
        for config, was_proven in proven.items():
            if self._is_proven(config) != was_proven:
                dirty.update(self._keys_in_rollout(config))
        return dirty

    def apply_group(self, old: Group | None, new: Group | None, now: float) -> set[Key]:
        if old:
            others = tuple(each for each in self._groups[old.key.node] if each != old)
            _set(self._groups, old.key.node, others or None)
        if new:
            self._groups[new.key.node] = (*self._groups.get(new.key.node, ()), new)
        if old and new and _same_but_for_version(old, new):
            return set()
        return {group.key for group in (old, new) if group}

    def apply_groups_problem(self, namespace: str, problem: str | None) -> set[Key]:
        if self.groups_problems.get(namespace) == problem:
            return set()
        _set(self.groups_problems, namespace, problem)
        gangs = (ref for ref, r in self.revisions.items() if r.template and r.template.gang)
        return self._keys_of(gangs) | self._group_keys()

    def _asks(self, key: Key) -> tuple[Ask, ...]:
        return self.types.asks_of(key.node).get((key.namespace, key.config), ())

    def _shifted(self, shifts: Iterable[Shift], now: float) -> set[Key]:
        dirty = set()
        for key, before in shifts:
            dirty.add(key)
            fell = self.occupancy.demand(key).requesters < before.requesters
            if fell and self.options.demand_grace:
                # Without the policies' counts, so that lowering one still acts at once.
                spares = (structs.replace(ask, count=0) for ask in self._asks(key))
                wanted = wanted_by(spares, before.requesters)
                self._graces.demand_fell(key, wanted, now, self.options.demand_grace)
        return dirty

    def _keys_of(self, configs: Iterable[Ref]) -> set[Key]:
        wanted = set(configs)
        keys = {key for key in self._group_keys() if (key.namespace, key.config) in wanted}
        for config in wanted:
            nodes = (*self.types.nodes_asked_for(config), *self.occupancy.nodes_of(config))
            keys.update(Key(config[0], node, config[1]) for node in nodes)
        return keys

    def _group_keys(self) -> set[Key]:
        return {group.key for on_node in self._groups.values() for group in on_node}

    def _keys_in_rollout(self, config: Ref) -> Iterable[Key]:
        template = self.revisions[config].template
        assert template
        for node in self.occupancy.nodes_of(config):
            key = Key(config[0], node, config[1])
            current = config_hash(template.hash, node)
            if any(each.config_hash != current for each in self.occupancy.launchers(key)):
                yield key

    def _is_proven(self, config: Ref) -> bool:
        revision = self.revisions.get(config)
        template = revision.template if revision else None
        return template is not None and self.occupancy.has_ready(config, template.hash)

    def _invalid_policies_of(self, config: Ref) -> tuple[str, ...]:
        invalid = self._invalid.get(config[0])
        if not invalid:
            return ()
        return tuple(sorted(name for name, policy in invalid.items() if _holds(policy, config)))


def _holds(policy: Policy, config: Ref) -> bool:
    names_it = policy.configs is None or config[1] in policy.configs
    return names_it and policy.meta.namespace == config[0]


def _ref(old: Policy | Config | None, new: Policy | Config | None) -> Ref:
    either = new or old
    assert either
    return either.meta.namespace, either.meta.name


def _set(mapping: dict[K, V], key: K, value: V | None) -> None:
    if value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _placement(node: Node) -> object:
    return node.taints, node.deleting, node.draining


def _pod_inputs(config: Config) -> object:
    meta = config.meta
    return config.pod_template, config.error, meta.uid, meta.annotations, meta.deletion_timestamp


def _same_but_for_version(old: Launcher | Group, new: Launcher | Group) -> bool:
    return structs.replace(old, version=new.version) == new
