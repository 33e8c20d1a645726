"""Learns from Pod changes what no object records: how each model is used, and its needs."""

from collections.abc import Iterable, Mapping

from controller.launcher.hashing import config_hash
from controller.launcher.model_specs import model_spec
from controller.model.instances import Instance
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.quantity import MIB
from controller.model.requesters import Requester
from controller.model.server_configs import ServerConfig
from controller.state.fma_versions import FmaVersions
from controller.state.history import History
from controller.state.inventory import Contents, Inventory
from controller.state.occupancy import Occupancy
from controller.state.options import Options
from controller.state.revisions import Revision, keep_alive
from controller.state.usage import Loss, Usage

# A Pod this young was created while we watched, and so from the config as we have it.
_JUST_CREATED_SECONDS = 10.0


class Learning:
    """Updates the history from Pod changes. A standby runs it too; saved history overrides it."""

    def __init__(
        self,
        history: History,
        inventory: Inventory,
        occupancy: Occupancy,
        revisions: Mapping[Ref, Revision],
        fma: FmaVersions,
        options: Options,
    ) -> None:
        self._fma, self._options = fma, options
        self._history, self._inventory = history, inventory
        self._occupancy, self._revisions = occupancy, revisions

    def model_changed(self, old: ServerConfig | None, new: ServerConfig | None) -> None:
        history = self._history
        if old and not (new and (new.config, new.digest) == (old.config, old.digest)):
            self._keep_facts_for_sleepers(old)
        if old and new is None:
            history.usage.pop(old.ref, None)
            history.preload_failures.pop(old.ref, None)
        elif old and new and old.digest != new.digest and (usage := history.usage.get(new.ref)):
            usage.failed_starts = usage.deaths = 0
            if usage.loss or self._inventory.holders(old.namespace, old.digest):
                usage.loss = Loss.EDITED
            history.touch()
        elif new and old is None:
            for node in self._occupancy.requesting_nodes().get(new.ref, ()):
                for requester in self._occupancy.requesters_on(node):
                    if requester.model == new.ref:
                        self.requester_changed(requester, requester, 0.0)

    def requester_changed(self, old: Requester | None, new: Requester, now: float) -> None:
        if (usage := self._usage(new.model)) is None:
            return
        if old is None and new.ready_since is None:
            usage.note_start(now)
            revision = self._revisions.get(self._inventory.server_configs[new.model].config_ref)
            if revision and revision.options.preloads:
                self._history.touch()
        if usage.placement != new.placement and new.placement.gpus:
            usage.placement = new.placement
            self._history.touch()
        is_served = new.ready_since and not (old and old.ready_since)
        if is_served and (usage.failed_starts or usage.deaths):
            usage.failed_starts = usage.deaths = 0
            self._history.touch()

    def requester_left(self, requester: Requester, now: float) -> None:
        """Counts a failed start if the requester ended while bound and unserved.

        The binder deletes a requester whose instance has stopped.
        """
        fault = self._history.node_faults.of(requester.node, requester.namespace)
        if fault and fault.at >= requester.scheduled_at:
            return  # Its node is to blame, and not its model.
        launchers = self._occupancy.launchers_on(requester.node)
        bound = any(x.requester_uid == requester.uid and x.ready and x.live for x in launchers)
        if bound and requester.ready_since is None and (usage := self._usage(requester.model)):
            usage.note_failed_start(requester.scheduled_at, now)
            self._history.touch()

    def contents_changed(self, launcher: Launcher, before: Contents | None, now: float) -> None:
        """Notes why models have lost a sleeper."""
        after = self._inventory.contents.get(launcher.uid)
        is_trimmed = after is None and launcher.uid in self._history.trimming
        if is_trimmed:
            self._history.trimming.remove(launcher.uid)
        for instance in before.known if before else ():
            self._forget_if_unused(launcher.config_ref, instance.digest)
        if before is None or (after and after.running is None):
            return
        revision, loss = self._revisions.get(launcher.config_ref), Loss.EVICTED
        if after is None:
            is_old = revision and revision.hash != launcher.template_hash
            loss = Loss.ROLLOUT if is_old else Loss.LAUNCHER_DELETED
        left = {each.id for each in after.running or ()} | {after.awake} if after else set()
        lost = [each for each in before.running or () if each.id not in left]
        for instance in lost:
            for model in self._inventory.models_of(launcher, instance):
                usage = self._usage(model.ref)
                if usage and (usage.loss, usage.trimmed) != (loss, is_trimmed):
                    usage.loss, usage.trimmed = loss, is_trimmed
                    self._history.touch()
        # The binder evicts only from a launcher that it binds.
        if after and not (before.requester or after.requester):
            self.sleepers_died(launcher, lost, now)

    def sleepers_died(self, launcher: Launcher, sleepers: Iterable[Instance], now: float) -> None:
        for instance in sleepers:
            for model in self._inventory.models_of(launcher, instance):
                if usage := self._usage(model.ref):
                    usage.note_death(instance.last_used, now)
                    self._history.touch()

    def serving(self, launcher: Launcher) -> None:
        """Notes how many GPUs the launcher's model is served with."""
        binding, config = launcher.binding, launcher.config_ref
        for each in self._inventory.instances(launcher) if binding else ():
            if binding and each.id == binding.id and self._inventory.models_of(launcher, each):
                self._history.learn(config, each.digest, gpus=len(each.gpus))

    def bound(self, launcher: Launcher, *, is_new: bool, now: float) -> None:
        """Checks the binder's hashes, port and instance ID against ours, when it binds."""
        is_just_created = is_new and now < launcher.created + _JUST_CREATED_SECONDS
        if is_just_created and self._fma.is_other(launcher):
            self._fma.follow(launcher, now)
            self._keep_sleepers(launcher.key, now)
        self._check_hash(launcher, is_just_created)
        binding, model = launcher.binding, self._inventory.bound_model(launcher)
        if not (binding and model):
            return
        if (pool := self._inventory.pool_of(launcher)) and model.port:
            self._note_port(model, binding.port, pool)
        if (spec := model_spec(model, (binding.port,))) and (usage := self._usage(model.ref)):
            agrees = spec.instance_id(binding.gpus) == binding.id
            # A launcher that serves may have been bound before its model was edited.
            if (agrees or not launcher.serving) and usage.unhashable != (
                digest := "" if agrees else model.digest
            ):
                usage.unhashable = digest
                self._history.touch()

    def _keep_facts_for_sleepers(self, gone: ServerConfig) -> None:
        """Keeps a deleted model's size while it has sleepers, and otherwise forgets its facts."""
        history = self._history
        if size := gone.preload.sleep_memory:
            history.learn(gone.config_ref, gone.digest, declared_mebibytes=min(size // MIB, 2**26))
        self._forget_if_unused(gone.config_ref, gone.digest)

    def _forget_if_unused(self, config: Ref, digest: str) -> None:
        has_sleepers = self._inventory.holders(config.namespace, digest)
        if not (has_sleepers or self._inventory.models_with(config, digest)):
            self._history.facts.pop((config, digest), None)

    def _keep_sleepers(self, key: Key, now: float) -> None:
        """Gives the key a grace, as the binder's own launcher makes one of ours surplus."""
        if seconds := keep_alive(self._revisions.get(key.config_ref), self._options):
            live = sum(each.live for each in self._occupancy.launchers(key))
            self._history.graces.demand_fell(key, live, now, seconds)

    def _note_port(self, model: ServerConfig, port: int, pool: tuple[int, ...]) -> None:
        """Records whether the binder takes ports from the pool, if this bind shows that."""
        uses_pool, config = port != model.port, model.config_ref
        if (uses_pool or port not in pool) and self._history.uses_pool.get(config) != uses_pool:
            self._history.uses_pool[config] = uses_pool
            self._history.touch()
            models = map(
                self._inventory.server_configs.get, self._inventory.models_by_config[config]
            )
            self._history.relearnt.update((config, each.digest) for each in models if each)

    def _check_hash(self, launcher: Launcher, is_just_created: bool) -> None:
        config, history = launcher.config_ref, self._history
        if not ((revision := self._revisions.get(config)) and revision.hash):
            return
        is_current = launcher.config_hash == config_hash(revision.hash, launcher.node)
        if is_current and not self._fma.is_other(launcher):
            if history.foreign_hashes.pop(config, None):
                history.touch()
        elif is_just_created and not launcher.ready:
            formers = (each.template_hash for each in history.former_templates.get(config, ()))
            if all(launcher.config_hash != config_hash(each, launcher.node) for each in formers):
                history.foreign_hashes[config] = revision.hash
                history.touch()

    def _usage(self, model: Ref) -> Usage | None:
        if model not in self._inventory.server_configs:
            return None
        return self._history.usage.get(model) or self._history.usage.setdefault(model, Usage())
