"""Combines all the indexes. Each change returns exactly the keys whose plan it may alter."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto

from msgspec import structs

from controller.launcher.hashing import Hashes
from controller.model import names
from controller.model.configs import Config
from controller.model.devices import DeviceClaim, DeviceClass, ResourceSlice
from controller.model.disruption_budgets import DisruptionBudget
from controller.model.limit_ranges import LimitRange
from controller.model.names import Key, Ref
from controller.model.nodes import Node
from controller.model.pod_groups import PodGroup
from controller.model.pods import GoPopulator, Launcher, Orphan
from controller.model.population_policies import DesiredCount, Policy, any_applies, wanted_by
from controller.model.quantity import MIB
from controller.model.quotas import Quota
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.state.counting import either, index, put, put_in
from controller.state.expectations import Expectations
from controller.state.fma_versions import FmaVersions
from controller.state.gpus import Gpus
from controller.state.halts import Halts
from controller.state.history import History
from controller.state.inventory import Inventory
from controller.state.key_limit import KeyLimit
from controller.state.learning import Learning
from controller.state.node_types import NodeTypes
from controller.state.occupancy import Occupancy, Shift
from controller.state.options import Options
from controller.state.pod_changes import PodChanges
from controller.state.preloads import Preloads
from controller.state.profiles import Profiles
from controller.state.revisions import DryRun, keep_alive
from controller.state.slices import Slices
from controller.state.suspects import PolicyGraces, may_name, suspicions
from controller.state.templates import Templates
from controller.state.timers import Timers

Pod = Launcher | Requester


class OptionalApi(Enum):
    """An API that a cluster may lack, or that we may have no permission for."""

    POD_GROUPS = auto()
    DEVICES = auto()
    BUDGETS = auto()
    QUOTAS = auto()


class Cluster:
    """Everything that the engine knows about the cluster.

    The `apply_*` methods take an object's old and new record. At least one is not None.
    """

    def __init__(self, options: Options, served: tuple[str, ...]) -> None:
        self.options, self.served = options, served
        self.listed: set[str] = set()
        """The served namespaces whose lists are complete."""
        self.pod_writes: Expectations[Launcher] = Expectations()
        self.group_writes: Expectations[PodGroup] = Expectations()
        self.history, self.halts = History(options), Halts()
        self.templates = Templates(options, self.history)
        self.configs, self.revisions = self.templates.configs, self.templates.revisions
        self.types = NodeTypes(self.templates.existing)
        self.occupancy = Occupancy()
        self.preloads, self.slices = Preloads(), Slices()
        self.inventory = Inventory(self.preloads, self.configs)
        self.fma = FmaVersions(options, self.history, self.templates, self.occupancy)
        nodes, history = self.types.nodes, self.history
        self.profiles = Profiles(self.inventory, history, self.configs, self.revisions)
        self._learning = Learning(
            history, self.inventory, self.occupancy, self.revisions, self.fma, options
        )
        self.pods = PodChanges(
            self.occupancy, self.inventory, self.preloads, history, self._learning
        )
        self.gpus = Gpus(
            nodes,
            self.occupancy,
            self.slices,
            self.preloads,
            history,
            self.pods.ending,
            steers_devices=options.steer_devices,
        )
        self.preloading: set[Ref] = set()
        """The configs that have a model to preload, so that their pools grow to keep sleepers."""
        self.policies: dict[Ref, Policy] = {}
        """The policies as they apply now, with their schedules resolved."""
        self.windows: Timers[Ref, Policy] = Timers()
        """For each policy with a schedule: when a window may next open or close."""
        self.quotas: dict[str, dict[str, Quota]] = {}  # by namespace, then by name
        self.limit_ranges: dict[str, dict[str, LimitRange]] = {}  # the same
        self.reported_nodes: dict[str, Node] = {}
        """The nodes as the watch reports them. `types.nodes` also counts GPUs in ResourceSlices."""
        self.gpu_memory: dict[str, int] = {}
        """By node. It is kept while a label or a slice is gone, as during a driver's restart."""
        self.device_classes: dict[str, DeviceClass] = {}
        self.budgets: dict[str, dict[str, DisruptionBudget]] = {}  # by namespace, then by name
        self.bound: dict[str, dict[str, Launcher]] = {}  # the same
        self.go_populators: set[GoPopulator] = set()
        self.key_limit = KeyLimit(self.types, self.policies, options.max_keys)
        self._graces = self.history.graces
        self._policy_graces = PolicyGraces(self.types, self.occupancy, self._graces, options)
        self._problems: dict[tuple[OptionalApi, str], str] = {}  # by served namespace
        self._versions: dict[tuple[type, str], int] = {}  # how far each cache has come
        self._invalid: dict[str, set[Ref]] = {}  # by namespace
        self._orphans: dict[str, Orphan] = {}  # by UID
        self._groups: dict[str, tuple[PodGroup, ...]] = {}  # by node

    def desired(self, key: Key) -> tuple[DesiredCount, ...]:
        """Returns what the policies ask for, before a total is spread."""
        return self.types.desired_of(key.node).get(key.config_ref, ())

    def groups(self, key: Key) -> tuple[PodGroup, ...]:
        on_node = self._groups.get(key.node)
        return tuple(each for each in on_node if each.key == key) if on_node else ()

    def launchers(self, key: Key) -> tuple[Launcher, ...]:
        """Returns the key's launchers, with our own writes laid over the cache."""
        return self.pod_writes.laid_over(key, self.occupancy.launchers(key))

    def served_as(self, namespace: str) -> str:
        """Returns the entry of `served` that covers the namespace."""
        return "" if self.served == ("",) else namespace

    def problem_with(self, api: OptionalApi, namespace: str) -> str | None:
        """Returns why the API cannot be used: None if it can, and "" while that is unknown."""
        return self._problems.get((api, self.served_as(namespace)))

    def why_quotas_are_unknown(self, namespace: str) -> str:
        """Returns why the namespace's quotas cannot be read, or an empty string if they can."""
        if (problem := self.problem_with(OptionalApi.QUOTAS, namespace)) is None:
            return ""
        return f"ResourceQuotas cannot be read: {problem or 'they are being listed'}"

    def policy_errors(self, policy: Ref) -> tuple[str, ...]:
        return self.policies[policy].errors or tuple(filter(None, [self.key_limit.error(policy)]))

    def invalid_policies(self, config: Ref) -> tuple[str, ...]:
        """Returns the invalid or refused policies that keep this config's surplus launchers."""
        invalid = self._invalid.get(config[0])
        if not invalid:
            return ()
        return tuple(sorted(ref[1] for ref in invalid if may_name(self.policies[ref], config)))

    def keys(self) -> set[Key]:
        """Returns every key that wants or has anything."""
        return self.keys_of({*self.configs, *self.occupancy.configs()}) | self._group_keys()

    def keys_in(self, served: str) -> Iterator[Key]:
        """Yields every key of a served namespace, including those that only its history has."""
        for config in sorted({*self.configs, *self.occupancy.configs()}):
            if served in ("", config[0]):
                yield from sorted(self.keys_of([config]))
        for key in self._group_keys() | self.history.open_keys():
            named = self.configs.get(key.config_ref)
            if served in ("", key.namespace) and not (named and named.options.is_next):
                yield key

    def keys_of(self, configs: Iterable[Ref]) -> set[Key]:
        """Returns the configs' keys. A missing config has keys only with launchers or demand."""
        wanted = set(configs)
        keys = {key for key in self._group_keys() if key.config_ref in wanted} if wanted else set()
        for config in wanted:
            asked = self.types.nodes_asked_for(config) if config in self.configs else ()
            nodes = (*asked, *self.occupancy.nodes_of(config))
            keys.update(Key(config[0], node, config[1]) for node in nodes)
        return keys

    def keys_on(self, node: str) -> set[Key]:
        asked = (Key(space, node, config) for space, config in self.types.configs_asked_of(node))
        grouped = (group.key for group in self._groups.get(node, ()))
        return {*asked, *self.occupancy.keys_on(node), *grouped}

    def looks_short(self, key: Key) -> bool:
        """Guesses whether the key's plan would create a launcher. It is used only to order work."""
        demand = self.occupancy.demand(key)
        live = sum(launcher.live for launcher in self.occupancy.launchers(key))
        return demand.waiting > 0 or live < wanted_by(self.desired(key), demand.requesters)

    def set_listed(self, versions: Mapping[str, tuple[int, int]]) -> None:
        self.listed = set(versions)
        for served, (pods, groups) in versions.items():
            self._versions[Launcher, served], self._versions[PodGroup, served] = pods, groups

    def drop_observed(self, key: Key) -> bool:
        """Forgets the key's writes that the caches show. Returns whether there were any."""
        dropped, served = False, self.served_as(key.namespace)
        if self.pod_writes.of(key) and served in self.listed:
            version = self._versions[Launcher, served]
            dropped = self.pod_writes.drop_observed(key, self.occupancy.launchers(key), version)
        if self.group_writes.of(key) and served in self.listed:
            version = self._versions[PodGroup, served]
            dropped |= self.group_writes.drop_observed(key, self.groups(key), version)
        return dropped

    def unobserved_keys(self) -> set[Key]:
        """Returns the keys with a write that the caches may not show yet."""
        return {*self.pod_writes.keys(), *self.group_writes.keys()}

    def drop_observed_writes(self) -> set[Key]:
        """Forgets all writes that the caches show. Returns the keys that had unconfirmed writes."""
        for key in (keys := self.unobserved_keys()):
            self.drop_observed(key)
        return keys

    def rewind(self) -> set[Key]:
        """Forgets every version, after a restore of etcd. Returns the keys affected."""
        keys = self.unobserved_keys()
        self.pod_writes.clear()
        self.group_writes.clear()
        self._versions = dict.fromkeys(self._versions, 0)
        # The restore may undo a delete that the watch never showed.
        return keys.union(*(self.apply_orphan(each, each) for each in [*self._orphans.values()]))

    def forget_leaders_state(self) -> None:
        """Drops the state that is valid only while we lead.

        A new leader restores it from history.
        """
        history = self.history
        for each in (history.refusals, history.backoffs, history.shares, history.avoided):
            each.clear()
        self.pod_writes.clear()
        self.group_writes.clear()
        for uid in list(self.inventory.leaving):
            self.inventory.set_leaving(uid, False)
        for pod in [each for each in self.preloads.pods.values() if not each.uid]:
            self.preloads.set(pod, present=False)
        self.preloads.stopping.clear()

    def apply_node(self, old: Node | None, new: Node | None, now: float) -> set[Key]:
        name = either(old, new).name
        put(self.reported_nodes, name, new)
        return self._set_node(name, now)

    def apply_slice(
        self, old: ResourceSlice | None, new: ResourceSlice | None, now: float
    ) -> set[Key]:
        nodes = self.slices.apply(old, new)
        return {key for x in nodes for key in self._set_node(x, now) | self.pods.with_models_on(x)}

    def apply_budget(self, old: DisruptionBudget | None, new: DisruptionBudget | None) -> None:
        budget = either(old, new)
        put_in(self.budgets, budget.namespace, budget.name, new)

    def apply_device_class(self, old: DeviceClass | None, new: DeviceClass | None) -> None:
        put(self.device_classes, either(old, new).name, new)

    def apply_policy(self, old: Policy | None, new: Policy | None, now: float) -> set[Key]:
        ref = either(old, new).meta.ref
        if new and new.schedule:
            self.windows.set(ref, new.schedule.next_change(now), new)
        else:
            self.windows.cancel(ref)
        old, new = self.policies.get(ref), new and new.at(now)
        put(self.policies, ref, new)
        if old and new and (old.rule, old.configs) == (new.rule, new.configs):
            return set()
        types, rule = self.types, new.rule if new else None
        was_suspect, was_refused = set(suspicions(types, ref)), ref in types.refused
        changed = types.change_rule(ref, rule)
        dirty = self._enforce_limit(len(types.nodes) * len(rule.counts) if rule else 0, but=ref)
        index(self._invalid, ref[0], ref, bool(new and self.policy_errors(ref)))

        if ref not in types.refused and not was_refused:
            dirty.update(
                Key(ref[0], n, c) for configs, nodes in changed for c in configs for n in nodes
            )
        elif ref not in types.refused:
            dirty |= self._keys_asked_by(new)
        elif not was_refused:
            dirty |= self._keys_asked_by(old)
        for policy in filter(None, (old, new)):
            # An invalid policy keeps launchers on any node, and so does a missing config.
            holds = policy.rule is None or was_refused or ref in types.refused
            configs = [c for c in self.occupancy.configs() if holds or c not in self.configs]
            dirty |= self.keys_of(config for config in configs if may_name(policy, config))
        for node in self._graces.policies_changed(types.desired_if, now):
            dirty.update(self.occupancy.keys_on(node))
        for key in dirty & self._graces.by_key.keys():
            if any_applies(self.desired(key)):  # The edit explains what the key has too many of.
                self._graces.end_takeover(key)
        dirty |= self._policy_graces.edited(ref, old, dirty, was_suspect, now)
        if old and old.rule and rule and (old.rule.total is None) != (rule.total is None):
            dirty |= self._keys_asked_by(new)  # The same counts now mean something else.
        return dirty | self._end_suspect_graces(now)

    def apply_config(self, old: Config | None, new: Config | None, now: float) -> set[Key]:
        leaving = self.keys_of([old.meta.ref]) if old and not new else set()
        changed = self.templates.apply(old, new, now)
        self._note_preloading(changed)
        for live in {self.templates.live_of(each) for each in changed} & self.revisions.keys():
            revisions = self.revisions[live], self.templates.staging_of(live)
            hashes = [each.template.hashes for each in revisions if each and each.template]
            self.add_template_hashes(live, hashes, now)
        if new and new.ports != (old.ports if old else ()):
            # A launcher may have been listed before the config whose port pool it uses.
            for launcher in self.fma.launchers_of(new.meta.ref):
                self.pods.observe(launcher, launcher, now)
        dirty = (
            self._enforce_limit(len(self.types.nodes) if old is None else 0) if changed else set()
        )
        for config in changed if old else ():
            # One of its launchers may have been about to get the node's `warm` label.
            for node in self.occupancy.nodes_of(config):
                dirty |= self.pods.candidates_for_warm(config.namespace, node)
        return dirty | leaving | self.keys_of(changed) | self._end_suspect_graces(now)

    def add_template_hashes(self, config: Ref, hashes: Iterable[Hashes], now: float) -> None:
        """Records a config's template hashes, and translates those of its indexed launchers.

        The caller must mark the launchers' keys for planning.
        """
        for launcher in (
            self.fma.launchers_of(config) if self.fma.add_hashes(config, hashes) else ()
        ):
            if (identified := self.fma.identified(launcher)) is not launcher:
                self.apply_pod(launcher, identified, now)
                for write in self.pod_writes.of(launcher.key).values():
                    write.record = write.record and self.fma.identified(write.record)

    def apply_dry_run(self, config: Ref, dry_run: DryRun) -> set[Key]:
        before = self.revisions[config].dry_run
        if before == dry_run:
            return set()
        self.templates.set_dry_run(config, dry_run)
        keys = self.keys_of([self.templates.live_of(config)])
        if structs.replace(before, tolerations=dry_run.tolerations) != dry_run:
            return keys
        nodes = self.types.nodes
        return {key for key in keys if key.node in nodes and nodes[key.node].taints}

    def apply_server_config(
        self, old: ServerConfig | None, new: ServerConfig | None, now: float
    ) -> set[Key]:
        ref = either(old, new).ref
        old = self.inventory.server_configs.get(ref)
        configs = [each.config_ref for each in (old, new) if each]

        def of_whole_configs() -> list[tuple[float, bool]]:
            return [(self.inventory.highest_utilization(x), x in self.preloading) for x in configs]

        before = of_whole_configs()
        self.inventory.set_server_config(old, new)
        self._note_preloading(configs)
        self._learning.model_changed(old, new)
        dirty = self._shifted(
            self.occupancy.set_server_config(ref, new.config if new else None), now
        )
        if of_whole_configs() != before:
            dirty |= self.keys_of(configs)
        # A launcher may have been listed before the server config that it is bound for.
        for launcher in self.occupancy.bound_for(ref):
            if self.pods.observe(launcher, launcher, now):
                dirty.add(launcher.key)
            if launcher.serving:
                self._learning.serving(launcher)
        for each in filter(None, (old, new)):
            holders = self.inventory.holders(each.namespace, each.digest)
            dirty.update(self.inventory.contents[uid].key for uid in holders)
        return dirty

    def apply_pod(self, old: Pod | None, new: Pod | None, now: float) -> set[Key]:
        was, is_now = (pod if isinstance(pod, Launcher) else None for pod in (old, new))
        if is_now:
            self._reached(is_now, is_now.key)
        if bound := next((each for each in (is_now, was) if each and each.requester), None):
            put_in(self.bound, bound.namespace, bound.name, bound if bound is is_now else None)
        if was and is_now and _same_but_for_version(was, is_now):
            # The new version is stored all the same: a delete needs it as its precondition.
            self.occupancy.update_version(is_now)
            return set()
        dirty = self._shifted(self.occupancy.set_pod(old, new), now)
        if was and not (is_now and is_now.uid == was.uid):
            dirty |= self.pods.launcher_left(was, now) | {was.key}
            was = None
        if is_now:
            dirty |= self.pods.launcher_changed(was, is_now, now)
            dirty.update(each.key for each in (was, is_now) if each)
        before, after = (pod if isinstance(pod, Requester) else None for pod in (old, new))
        if before or after:
            dirty |= self.pods.requester_changed(before, after, now)
        return dirty

    def apply_claim(self, old: DeviceClaim | None, new: DeviceClaim | None) -> set[Key]:
        nodes = self.slices.apply_claim(old, new)
        return {key for node in nodes for key in self.occupancy.keys_on(node)}

    def apply_quota(self, old: Quota | None, new: Quota | None) -> None:
        quota = either(old, new)
        put_in(self.quotas, quota.namespace, quota.name, new)

    def apply_limit_range(self, old: LimitRange | None, new: LimitRange | None) -> None:
        limit_range = either(old, new)
        put_in(self.limit_ranges, limit_range.namespace, limit_range.name, new)

    def apply_orphan(self, old: Orphan | None, new: Orphan | None) -> set[Key]:
        """Indexes a Pod of ours whose identity admission has stripped, so that it is deleted."""
        if old:
            del self._orphans[old.pod.uid]
            self.history.set_orphan(old.pod.key, old.pod.name, None)
        if new:
            self._orphans[new.pod.uid] = new
            self.history.set_orphan(new.pod.key, new.pod.name, new.pod)
        return {each.pod.key for each in (old, new) if each}

    def apply_go_populator(self, pod: GoPopulator, present: bool) -> None:
        (self.go_populators.add if present else self.go_populators.discard)(pod)

    def apply_group(self, old: PodGroup | None, new: PodGroup | None) -> set[Key]:
        if old:
            others = tuple(each for each in self._groups[old.key.node] if each != old)
            put(self._groups, old.key.node, others or None)
        if new:
            self._reached(new, new.key)
            self._groups[new.key.node] = (*self._groups.get(new.key.node, ()), new)
        if old and new and _same_but_for_version(old, new):
            return set()
        return {group.key for group in (old, new) if group}

    def apply_availability(
        self, api: OptionalApi, served: str, problem: str | None
    ) -> set[Key] | None:
        """Records whether an API can be used. Returns the affected keys, or None if unchanged."""
        if self._problems.get((api, served)) == problem:
            return None
        put(self._problems, (api, served), problem)
        if api is not OptionalApi.POD_GROUPS:
            return set()
        gangs = (ref for ref, r in self.revisions.items() if r.template and r.template.gang)
        return self.keys_of(map(self.templates.live_of, gangs)) | self._group_keys()

    def is_steered(self, key: Key) -> bool:
        revision = self.revisions.get(key.config_ref)
        return revision is None or revision.options.is_steered

    def _note_preloading(self, configs: Iterable[Ref]) -> None:
        for config in configs:
            (self.preloading.add if self._preloads(config) else self.preloading.discard)(config)

    def _preloads(self, config: Ref) -> bool:
        """Whether the config has a model to preload.

        An invalid annotation counts too, so that a typo costs no sleeper.
        """
        revision = self.revisions.get(config)
        if revision is None or config not in self.inventory.models_by_config:
            return False
        options = revision.options
        is_asked = options.preloads or names.PRELOAD in options.errors
        is_off = options.steer is False or options.is_next
        return bool(is_asked or config in self.inventory.declared) and not is_off

    def _reached(self, record: Launcher | PodGroup, key: Key) -> None:
        """Advances the cache's version. Events come in order, so it shows all earlier writes."""
        cache = type(record), self.served_as(key.namespace)
        self._versions[cache] = max(record.version, self._versions.get(cache, 0))

    def _set_node(self, name: str, now: float) -> set[Key]:
        types, reported = self.types, self.reported_nodes.get(name)
        old, new = types.nodes.get(name), reported and self.slices.with_gpus(reported)
        before, keys_before = types.desired_of(name), self.keys_on(name)
        types.set_node(name, new)
        listed = new and (self.slices.gpu_memory(name) or new.gpu_mebibytes * MIB)
        if listed or new is None:
            put(self.gpu_memory, name, listed or None)
        dirty: set[Key] = set()
        if types.desired_of(name) is not before:
            dirty = self._enforce_limit(len(self.configs)) | self._end_suspect_graces(now)
        keys = keys_before | self.keys_on(name)
        changed = {key for key in keys if self.desired(key) != before.get(key.config_ref, ())}
        if new is None:
            self._graces.node_removed(name)
            self.history.forget_node(name)
        elif old and self.options.node_grace:
            occupied = filter(self.occupancy.launchers, changed)
            if any(_is_lowered(before.get(k.config_ref, ()), self.desired(k)) for k in occupied):
                self._graces.node_changed(old, before, now, self.options.node_grace)
        moved = old is None or new is None or _placement(old) != _placement(new)
        return dirty | (keys if moved else changed)

    def _shifted(self, shifts: Iterable[Shift], now: float) -> set[Key]:
        dirty = set()
        for key, before in shifts:
            dirty.add(key)
            seconds = keep_alive(self.revisions.get(key.config_ref), self.options)
            fell = self.occupancy.demand(key).requesters < before.requesters
            if fell and seconds and self.occupancy.launchers(key):
                # Leave out the policies' counts, so that lowering one still acts at once.
                spares = (structs.replace(ask, count=0) for ask in self.desired(key))
                self._graces.demand_fell(key, wanted_by(spares, before.requesters), now, seconds)
        return dirty

    def _enforce_limit(self, most_new_keys: int, but: Ref | None = None) -> set[Key]:
        dirty: set[Key] = set()
        for ref in self.key_limit.enforce(most_new_keys) - {but}:
            policy = self.policies[ref]
            index(self._invalid, ref[0], ref, ref in self.types.refused)
            held = (config for config in self.occupancy.configs() if may_name(policy, config))
            dirty |= self._keys_asked_by(policy) | self.keys_of(held)
        return dirty

    def _keys_asked_by(self, policy: Policy | None) -> set[Key]:
        if policy is None or (rule := policy.rule) is None:
            return set()
        namespace = policy.meta.namespace
        configs = self.types.existing_among(namespace, rule.counts)
        nodes = (n.name for n in self.types.nodes.values() if rule.first_failure(n) is None)
        return {Key(namespace, node, config) for node in nodes for config in configs}

    def _end_suspect_graces(self, now: float) -> set[Key]:
        if not self._graces.keys_by_suspect:
            return set()
        return self._policy_graces.end_for_mended(set().union(*self._invalid.values()), now)

    def _group_keys(self) -> set[Key]:
        return {group.key for on_node in self._groups.values() for group in on_node}


def _is_lowered(before: tuple[DesiredCount, ...], after: tuple[DesiredCount, ...]) -> bool:
    now = {ask.policy: ask.count for ask in after}
    return any(now.get(ask.policy, -1) < ask.count for ask in before)


def _placement(node: Node) -> Node:
    """Reduces a node to what plans read of it, to tell whether a change matters."""
    gpus = node.shares_per_gpu, node.has_whole_gpus, node.is_partitioned, node.gpu_mebibytes
    return structs.replace(node, labels={"hardware": node.hardware, "gpus": str(gpus)})


def _same_but_for_version(old: Launcher | PodGroup, new: Launcher | PodGroup) -> bool:
    return structs.replace(old, version=new.version) == new
