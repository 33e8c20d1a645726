"""Tracks which models sleep in which launcher, on which GPUs, and how much each was used."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, structs

from controller.model.configs import Config
from controller.model.instances import MOST_INSTANCES, Instance
from controller.model.names import Key, Ref
from controller.model.pods import Launcher, Models
from controller.model.server_configs import ServerConfig
from controller.state.counting import count, index, put
from controller.state.preloads import Preloads
from controller.state.signatures import match_signature

_HALF_LIFE = 1800.0
# A signature follows a bind within seconds. An instance that it has not shown by now never ran.
_CONFIRMATION_SECONDS = 600.0
_UNKNOWN_VALUE = 1.0
# A wake takes about 4 s. A requester that left sooner than this says nothing about its sleeper.
_WAKE_SECONDS = 10.0
LAST_COPY = 1e9
"""Added to the value of a launcher without which a model would sleep nowhere."""

_Copy = tuple[str, str]
"""A template's hash, which is of one config, and a model's digest."""


class Contents(Struct, frozen=True, gc=False):
    key: Key
    known: tuple[Instance, ...]
    """Every instance that may be in the launcher, least recently used first."""
    running: tuple[Instance, ...] | None
    """The instances that its signature shows, or None if it matches none that we know."""
    requester: str = ""
    awake: str = ""
    """The ID of the instance that serves that requester."""
    template_hash: str = ""
    """Empty unless the launcher is Ready, and so could serve its models."""
    waking_since: float | None = None
    """When the binder began to wake one of its sleepers. None once that serves."""
    has_stopped: bool = False
    """An instance's process has died. That instance still takes its port and its place."""

    @property
    def is_awake_gone(self) -> bool:
        """Whether the signature shows that the instance for the bound requester does not run."""
        return self.running is not None and all(each.id != self.awake for each in self.running)


class Inventory:
    def __init__(self, preloads: Preloads, configs: Mapping[Ref, Config]) -> None:
        self._preloads, self._configs = preloads, configs
        self.server_configs: dict[Ref, ServerConfig] = {}
        self.contents: dict[str, Contents] = {}  # by the launcher's UID
        self._models: dict[tuple[str, str, str], list[ServerConfig]] = {}  # by config and digest
        self._holders: dict[tuple[str, str], set[str]] = {}  # UIDs, by namespace and digest
        self._unwakeable: dict[tuple[Key, str, str], set[str]] = {}  # with template and digest
        self.leaving: set[str] = set()
        """The UIDs of the launchers that we are deleting."""
        self._copies: dict[_Copy, Counter[Key]] = {}
        self._revalued: set[Key] = set()
        self.models_by_config: dict[Ref, set[Ref]] = {}
        self.declared: dict[Ref, set[Ref]] = {}
        """By config, the models that ask for spares."""
        self._utilizations: dict[Ref, Counter[float]] = {}  # by config

    def sleepers(self, launcher: Launcher) -> tuple[Instance, ...] | None:
        """Returns the launcher's sleeping instances, or None if its contents are unknown."""
        contents = self.contents.get(launcher.uid)
        if contents is None:
            return () if launcher.models is Models.NONE else None
        if contents.running is None or not contents.awake:
            return contents.running
        return tuple(each for each in contents.running if each.id != contents.awake)

    def models_of(self, launcher: Launcher, instance: Instance) -> list[ServerConfig]:
        """Returns the InferenceServerConfigs whose requesters could wake this instance."""
        return self._models.get((launcher.namespace, launcher.config, instance.digest), [])

    def bound_model(self, launcher: Launcher) -> ServerConfig | None:
        """Returns the model that the launcher is bound for, unless that was edited since."""
        if (binding := launcher.binding) is None:
            return None
        model = self.server_configs.get(Ref(launcher.namespace, binding.model))
        return model if model and model.is_served_by(binding, self.pool_of(launcher)) else None

    def pool_of(self, launcher: Launcher) -> tuple[int, ...]:
        config = self._configs.get(launcher.config_ref)
        return config.ports if config else ()

    def models_with(self, config: Ref, digest: str) -> list[ServerConfig]:
        return self._models.get((config.namespace, config.name, digest), [])

    def instances(self, launcher: Launcher) -> tuple[Instance, ...]:
        """Returns every instance that takes room in the launcher, awake or asleep.

        While the signature matches nothing that we know, all known instances count.
        """
        if (contents := self.contents.get(launcher.uid)) is None:
            return ()
        if contents.running is None:
            return contents.known
        if contents.awake and contents.is_awake_gone and not contents.has_stopped:
            return (*contents.running, *(x for x in contents.known if x.id == contents.awake))
        return contents.running

    def may_be_unsigned(self, launcher: Launcher) -> bool:
        """Whether the signature shows no instance, and yet the launcher was just bound for one."""
        contents = self.contents.get(launcher.uid)
        return bool(contents and contents.known) and launcher.models is Models.NONE

    def shows(self, launcher: Launcher, instance: Instance | None) -> bool:
        """Whether the launcher's signature shows that the instance runs."""
        contents = self.contents.get(launcher.uid)
        running = contents.running if contents else None
        return instance is not None and any(each.id == instance.id for each in running or ())

    def highest_utilization(self, config: Ref) -> float:
        """Returns the --gpu-memory-utilization of the config's most demanding model, or else 0."""
        return max(self._utilizations.get(config, ()), default=0.0)

    def has_failed_wake(self, launcher: Launcher, instance: Instance) -> bool:
        """Whether the model has a sleeper on this node that did not wake, and has not since."""
        if not self._unwakeable:
            return False
        return (launcher.key, launcher.template_hash, instance.digest) in self._unwakeable

    def names_in(self, launcher: Launcher) -> tuple[str, ...]:
        """Returns the names of the models that sleep in a live launcher, for messages."""
        if launcher.models is not Models.SOME or not launcher.live:
            return ()
        if (sleepers := self.sleepers(launcher)) is None:
            # A hidden launcher has only its load, which has not succeeded yet.
            return () if launcher.preloader else ("unknown models",)
        return tuple(each.model for each in sleepers)

    def holders(self, namespace: str, digest: str) -> Collection[str]:
        """Returns the UIDs of the launchers that run this model."""
        return self._holders.get((namespace, digest), ())

    def values(self, launchers: Iterable[Launcher]) -> dict[str, float] | None:
        """Returns a value, by UID, for each of one key's launchers that has, or may have, models.

        A launcher with a model's last copy, or with a declared spare, ranks highest. Next come the
        sleepers' uses, halved for each half hour unused and shared with the copies on other nodes.
        The value is the logarithm of that sum at a fixed time, so time alone never changes the
        order.
        """
        values: dict[str, float] = {}
        only_here: dict[_Copy, list[str]] = {}
        for launcher in launchers:
            if launcher.models is not Models.SOME:
                if self.may_be_unsigned(launcher):
                    values[launcher.uid] = _UNKNOWN_VALUE
                continue
            sleepers = self.sleepers(launcher)
            useful = [each for each in sleepers or () if self.models_of(launcher, each)]
            values[launcher.uid] = _UNKNOWN_VALUE if sleepers is None else 0.0
            latest, uses = max((each.last_used for each in useful), default=0), 0.0
            for each in useful:
                keys = self._copies.get(copy := (launcher.template_hash, each.digest), ())
                recency = 2 ** ((each.last_used - latest) / _HALF_LIFE)
                uses += max(each.uses, 1) * recency / max(len(keys), 1)
                elsewhere = len(keys) - (launcher.key in keys)
                declared = (x.preload.most_declared for x in self.models_of(launcher, each))
                if elsewhere < max(1, *declared) and launcher.idle:
                    only_here.setdefault(copy, []).append(launcher.uid)
            if useful:
                values[launcher.uid] = 2 * _UNKNOWN_VALUE + latest / _HALF_LIFE + math.log2(uses)
        # The models with the fewest copies choose first, so that few launchers keep them all.
        keepers: set[str] = set()
        for uids in sorted(only_here.values(), key=len):
            if keepers.isdisjoint(uids):
                keepers.add(max(uids, key=lambda uid: (values[uid], uid)))
        for uid in keepers:
            values[uid] += LAST_COPY
        return values or None

    def set_leaving(self, uid: str, leaving: bool) -> None:
        """Marks a launcher as being deleted by us, so that it is no copy of its models."""
        contents = self.contents.get(uid)
        self._count_copies(uid, contents, -1)
        (self.leaving.add if leaving else self.leaving.discard)(uid)
        self._count_copies(uid, contents, +1)

    def take_revalued(self) -> set[Key]:
        """Returns the keys that have got or lost the last copy of a model since the last call."""
        keys, self._revalued = self._revalued, set()
        return keys

    def set_server_config(self, old: ServerConfig | None, new: ServerConfig | None) -> None:
        for each, present in ((old, False), (new, True)):
            if each:
                put(self.server_configs, each.ref, each if present else None)
                index(self.models_by_config, each.config_ref, each.ref, present)
                is_declared = present and each.preload.is_declared
                index(self.declared, each.config_ref, each.ref, is_declared)
                utilizations = self._utilizations.get(each.config_ref, Counter())
                count(utilizations, each.gpu_memory_utilization, 1 if present else -1)
                put(self._utilizations, each.config_ref, utilizations or None)
                key = each.namespace, each.config, each.digest
                models = [x for x in self._models.get(key, ()) if x.name != each.name]
                if present:
                    models.append(each)
                put(self._models, key, sorted(models, key=lambda x: x.name) or None)

    def remove(self, launcher: Launcher) -> bool:
        """Forgets a launcher. Returns whether anything was known of it."""
        was_known = self._set(launcher.uid, None)
        self.leaving.discard(launcher.uid)
        return was_known

    def observe(self, old: Launcher | None, new: Launcher, now: float) -> bool:
        """Notes a launcher's latest state. Returns whether its contents changed."""
        before = self.contents.get(new.uid)
        preloader = self._preloads.of(new)
        preloaded = preloader.sleepers().get(new.uid) if preloader else None
        if not (before or new.binding or new.inventory or preloaded):
            return False
        known = {preloaded.id: preloaded} if preloaded else {}
        known |= {each.id: each for each in before.known} if before else {}
        if old is None or old.inventory != new.inventory:
            for saved in new.inventory or ():
                seen = known.get(saved.id, saved)
                # What we saw ourselves outranks an annotation that a tenant can write.
                uses, last = max((seen.uses, seen.last_used), (saved.uses, saved.last_used))
                digest, last = seen.digest or saved.digest, min(last, int(now))
                known[saved.id] = structs.replace(seen, digest=digest, uses=uses, last_used=last)
        awake = new.binding.id if new.binding else ""
        same_bind = before and (before.requester, before.awake) == (new.requester, awake)
        if before and before.awake in known and not same_bind:
            left = known[before.awake]
            failed = left.wake_failed or now >= (before.waking_since or now) + _WAKE_SECONDS
            known[left.id] = structs.replace(left, last_used=int(now), wake_failed=failed)
        if new.binding and not (same_bind and known[awake].digest):
            known[awake] = self._used(new, known.get(awake), not same_bind, now)

        waking_since = None
        if awake and new.serving:
            known[awake] = structs.replace(known[awake], wake_failed=False)
        elif awake and before:
            was_asleep = any(each.id == awake for each in before.running or ())
            waking_since = before.waking_since if same_bind else now if was_asleep else None

        in_order = sorted(known.values(), key=lambda each: (each.id == awake, each.last_used))
        kept, running, stopped = _confirmed(tuple(in_order[-MOST_INSTANCES:]), new, before, now)
        template = new.template_hash if new.live and new.ready else ""
        contents = Contents(
            new.key, kept, running, new.requester, awake, template, waking_since, stopped
        )
        return self._set(new.uid, contents)

    def _used(self, launcher: Launcher, seen: Instance | None, again: bool, now: float) -> Instance:
        binding = launcher.binding
        assert binding
        digest = model.digest if (model := self.bound_model(launcher)) else ""
        uses = (seen.uses if seen else 0) + again
        digest = seen.digest if seen and seen.digest else digest
        usage = min(uses, 2**31), int(now), bool(seen and seen.wake_failed)
        return Instance(binding.id, binding.model, digest, binding.gpus, *usage)

    def _set(self, uid: str, contents: Contents | None) -> bool:
        before = self.contents.get(uid)
        if before == contents:
            return False
        for each, present in ((before, False), (contents, True)):
            for instance in (each.running or ()) if each else ():
                assert each
                index(self._holders, (each.key.namespace, instance.digest), uid, present)
                if instance.wake_failed:
                    failed = each.key, each.template_hash, instance.digest
                    index(self._unwakeable, failed, uid, present)
        self._count_copies(uid, contents, +1)
        self._count_copies(uid, before, -1)
        put(self.contents, uid, contents)
        return True

    def _count_copies(self, uid: str, contents: Contents | None, step: int) -> None:
        if not (contents and contents.template_hash) or uid in self.leaving:
            return
        for instance in contents.running or ():
            keys = self._copies.setdefault(
                copy := (contents.template_hash, instance.digest), Counter()
            )
            if count(keys, contents.key, step) and len(keys) == 1 + (step > 0):
                self._revalued.update(keys)
            put(self._copies, copy, keys or None)


def _confirmed(
    known: tuple[Instance, ...], launcher: Launcher, before: Contents | None, now: float
) -> tuple[tuple[Instance, ...], tuple[Instance, ...] | None, bool]:
    """Matches the known instances against the launcher's signature.

    Returns the instances to remember, those that run, and whether any has stopped.
    """
    states: dict[str, str] | None = {} if launcher.models is Models.NONE else None
    if launcher.models is Models.SOME:
        states = match_signature(tuple(each.id for each in known), launcher.signature)
    if states is None:
        return known, None, False
    awake = launcher.binding.id if launcher.binding else ""
    ran = {each.id for each in before.running or ()} if before else set()
    kept = tuple(
        each
        for each in known
        if each.id in states
        or each.id == awake
        or (each.id not in ran and now - each.last_used < _CONFIRMATION_SECONDS)
    )
    running = tuple(each for each in kept if states.get(each.id) == "running")
    # The two are nearly always equal, and one tuple takes less memory.
    return kept, kept if running == kept else running, len(running) < len(states)
