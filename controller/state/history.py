"""What the controller knows that no object in the cluster shows. The leader saves it."""

from collections.abc import Iterable

from msgspec import Struct, structs

from cache.backoff import doubling
from controller.launcher.hashing import Hashes
from controller.model.names import Key, Ref
from controller.model.occupants import OtherPods
from controller.model.pods import Launcher
from controller.model.server_configs import ServerConfig
from controller.state.counting import put, put_in
from controller.state.graces import Graces
from controller.state.model_facts import NO_FACTS, ModelFacts
from controller.state.node_faults import NodeFaults
from controller.state.options import Options
from controller.state.refusals import QuotaLack, Refusal, is_same_refusal
from controller.state.usage import Usage

FIRST_REFUSAL_DELAY = 0.5
MOST_FORMER_TEMPLATES = 8
AVOID_SECONDS = 600.0
FIRST_PRELOAD_DELAY, LONGEST_PRELOAD_DELAY = 60.0, 3600.0

Scope = Key | Ref
"""One key, or a whole config."""


class FailureBackoff(Struct, frozen=True):
    """The backoff after launchers of one key have failed one after another."""

    template_hash: str
    failures: int
    failed_at: float
    retry_at: float
    replacements: frozenset[str] = frozenset()
    """The launchers created since. Only their failure counts, as one eviction may end many Pods."""


class StagedHash(Struct, frozen=True):
    """Marks the launchers of one template hash as staged, so that they are not taken for old."""

    next_config: str
    live_hash: str
    """The live config's template when they were last known to be staged."""
    until: float | None = None
    """When the launchers are deleted. Set once the next config no longer has the template."""


class Rollout(Struct, frozen=True):
    """When a config got its current template, in place of another or to be staged."""

    template_hash: str
    since: float
    complete: bool = False


class FormerTemplate(Struct, frozen=True, array_like=True):
    template_hash: str
    until: float
    """When its config got another template."""


class VersionChoice(Struct, frozen=True):
    """The FMA version that a namespace's binder has shown."""

    version: str
    setting: str
    """`--fma-version` at the time. Another value voids the choice."""
    switches: tuple[float, ...]
    """The times of the latest switches. The last one was to this version."""

    @property
    def since(self) -> float:
        return max(self.switches, default=0.0)


class PreloadFailure(Struct, frozen=True):
    """The latest of a run of failed loads: of one model, on one node, or of one config."""

    digest: str
    """The model's digest, if the failure is a model's."""
    message: str
    attempts: int
    retry_at: float

    @classmethod
    def after(
        cls, earlier: "PreloadFailure | None", digest: str, message: str, now: float
    ) -> "PreloadFailure":
        """Returns the failure that follows `earlier`. Concurrent loads count as one attempt."""
        if earlier and now < earlier.retry_at:
            return earlier
        attempts = earlier.attempts + 1 if earlier else 1
        delay = doubling(attempts, FIRST_PRELOAD_DELAY, LONGEST_PRELOAD_DELAY)
        return cls(digest, message[:600], attempts, now + delay)


class History:
    def __init__(self, options: Options) -> None:
        self.graces = Graces()
        self.node_faults = NodeFaults()
        self.backoffs: dict[Key, FailureBackoff] = {}
        self.refusals: dict[Scope, Refusal] = {}
        self.were_ready: set[str] = set()
        """The UIDs of launchers that are not Ready now, and that we saw Ready."""
        self.trimming: set[str] = set()
        """The UIDs of the launchers that we are trimming, until they are gone. It is not saved."""
        self.orphans: dict[Key, tuple[Launcher, ...]] = {}
        """Pods of ours that admission stripped of their identity, until we have deleted them."""
        self.rollouts: dict[Ref, Rollout] = {}
        self.staged: dict[Ref, dict[str, StagedHash]] = {}  # by live config, then by hash
        self.shares: dict[tuple[Ref, str], dict[str, int]] = {}
        """How each total is spread: by policy and config name, and then by node."""
        self.former_templates: dict[Ref, tuple[FormerTemplate, ...]] = {}  # the newest first
        self.avoided: dict[Key, float] = {}  # until when, the earliest first
        self.suspect_budgets: dict[str, float] = {}  # by node: since when
        self.usage: dict[Ref, Usage] = {}  # by model
        self.preload_failures: dict[Ref, dict[str, PreloadFailure]] = {}  # by model, then template
        self.place_failures: dict[Scope, PreloadFailure] = {}
        """Failed preloads that are the fault of a key's node, or of a config's namespace."""
        self.suspect_gpus: dict[Key, dict[str, float]] = {}
        """The GPUs on which a model failed to load, and until when loads avoid them."""
        self.facts: dict[tuple[Ref, str], ModelFacts] = {}  # by config and digest
        self.relearnt: set[tuple[Ref, str]] = set()
        """The facts that have changed, until the allocator has read them."""
        self.gpu_mebibytes: dict[Ref, dict[str, int]] = {}
        """By config and hardware: the memory of a GPU, as preloaders reported it."""
        self.canaries: dict[Ref, tuple[str, frozenset[str]]] = {}
        """By live config: a staged template, and the hardware on which it has loaded a model."""
        self.other_pods: dict[str, OtherPods] = {}  # by node
        self.foreign_hashes: dict[Ref, str] = {}
        """By config: its template hash when the binder created a launcher with another hash."""
        self.fma_versions: dict[str, VersionChoice] = {}  # by namespace
        self.template_hashes: dict[Ref, tuple[Hashes, ...]] = {}
        """By live config: the hashes of each template that launchers may have, the newest first."""
        self.uses_pool: dict[Ref, bool] = {}
        """By config: whether a bind has shown that its `inferencePorts` override a model's port."""
        self.budget_refusals: dict[str, str] = {}
        """By namespace: why our PodDisruptionBudget cannot be written."""
        self._options = options
        self._changes = 0

    @property
    def changes(self) -> int:
        """Counts the changes that must be saved."""
        return self._changes + self.graces.changes + self.node_faults.changes

    def touch(self) -> None:
        self._changes += 1

    def created(self, key: Key, name: str) -> None:
        if backoff := self.backoffs.get(key):
            self.backoffs[key] = structs.replace(
                backoff, replacements=backoff.replacements | {name}
            )
            self.touch()

    def failed(self, key: Key, name: str, template_hash: str, now: float) -> None:
        """Starts or extends the key's backoff after a launcher or its PodGroup failed.

        For staged launchers, `key` has the next config's name.
        """
        backoff, options = self.backoffs.get(key), self._options
        if backoff is None or backoff.template_hash != template_hash:
            self.backoffs[key] = FailureBackoff(template_hash, 1, now, retry_at=now)
        elif name in backoff.replacements:
            delay = doubling(backoff.failures, options.replace_backoff, options.replace_backoff_max)
            self.backoffs[key] = FailureBackoff(
                template_hash, backoff.failures + 1, now, now + delay
            )
        self.touch()

    def replaced_template(self, config: Ref, old_hash: str, new_hash: str, now: float) -> None:
        earlier = self.former_templates.get(config, ())
        formers = (
            FormerTemplate(old_hash, now),
            *(x for x in earlier if x.template_hash != old_hash),
        )
        kept = [each for each in formers if each.template_hash not in ("", new_hash)]
        put(self.former_templates, config, tuple(kept[:MOST_FORMER_TEMPLATES]) or None)
        self.touch()

    def avoid(self, key: Key, now: float) -> None:
        """Keeps totals off a node for a while, after a launcher could not be scheduled there."""
        while self.avoided and self.avoided[oldest := next(iter(self.avoided))] <= now:
            del self.avoided[oldest]
        self.avoided.pop(key, None)
        self.avoided[key] = now + AVOID_SECONDS
        self.touch()

    def set_suspect_budget(self, node: str, since: float | None) -> None:
        if self.suspect_budgets.get(node) != since:
            put(self.suspect_budgets, node, since)
            self.touch()

    def end_backoff(self, key: Key) -> None:
        if self.backoffs.pop(key, None) is not None:
            self.touch()

    def refusal(self, scope: Scope, template_hash: str) -> Refusal | None:
        refusal = self.refusals.get(scope)
        return refusal if refusal and refusal.template_hash == template_hash else None

    def refused(
        self,
        scope: Scope,
        template_hash: str,
        message: str,
        now: float,
        quota: QuotaLack | None = None,
    ) -> Refusal:
        """Records a refused create, and sets its retry with exponential backoff."""
        earlier = self.refusal(scope, template_hash)
        if earlier and is_same_refusal(earlier.message, message):
            message = earlier.message
        else:
            self.touch()
        if earlier and now < earlier.retry_at:
            # Several requests that were under way together are one attempt.
            refusal = structs.replace(earlier, message=message, at=now, quota=quota)
        else:
            attempts = earlier.attempts + 1 if earlier else 1
            delay = doubling(attempts, FIRST_REFUSAL_DELAY, self._options.refusal_backoff_max)
            refusal = Refusal(template_hash, message, attempts, now + delay, now, quota)
        self.refusals[scope] = refusal
        return refusal

    def end_refusal(self, scope: Scope) -> None:
        """Forgets a refusal, as the create has succeeded or is no longer needed."""
        if self.refusals.pop(scope, None) is not None:
            self.touch()

    def end_refusals_of(self, config: Ref) -> None:
        """Forgets all refusals of a config that was deleted or got another template."""
        for scope in list(self.refusals):
            if config == config_of(scope):
                self.end_refusal(scope)

    def forget_config(self, config: Ref) -> None:
        self.rollouts.pop(config, None)
        self.former_templates.pop(config, None)
        self.canaries.pop(config, None)
        self.gpu_mebibytes.pop(config, None)
        self.foreign_hashes.pop(config, None)
        self.template_hashes.pop(config, None)
        self.uses_pool.pop(config, None)
        for scope in [each for each in self.place_failures if config_of(each) == config]:
            del self.place_failures[scope]
        for by_key in (self.backoffs, self.avoided, self.suspect_gpus):
            for key in [each for each in by_key if each.config_ref == config]:
                del by_key[key]

    def preload_failure(self, model: ServerConfig, template_hash: str) -> PreloadFailure | None:
        failure = self.preload_failures.get(model.ref, {}).get(template_hash)
        return failure if failure and failure.digest == model.digest else None

    def preload_failed(self, model: ServerConfig, template_hash: str, why: str, now: float) -> None:
        earlier = self.preload_failure(model, template_hash)
        failures = self.preload_failures.get(model.ref, {})
        failures[template_hash] = PreloadFailure.after(earlier, model.digest, why, now)
        # Keep two: one for the live template, and one for the staged.
        self.preload_failures[model.ref] = dict(
            sorted(failures.items(), key=lambda x: x[1].retry_at)[-2:]
        )
        self.touch()

    def end_preload_failure(self, model: Ref, template_hash: str) -> None:
        if template_hash in self.preload_failures.get(model, ()):
            put_in(self.preload_failures, model, template_hash, None)
            self.touch()

    def place_failed(self, scope: Scope, why: str, now: float) -> None:
        earlier = self.place_failures.get(scope)
        self.place_failures[scope] = PreloadFailure.after(earlier, "", why, now)
        self.touch()

    def end_place_failure(self, scope: Scope) -> None:
        if self.place_failures.pop(scope, None) is not None:
            self.touch()

    def suspect(self, key: Key, gpus: Iterable[str], now: float) -> None:
        """Makes loads prefer other GPUs for a while, as these may have caused a failure."""
        kept = {gpu: until for gpu, until in self.suspect_gpus.get(key, {}).items() if now < until}
        put(self.suspect_gpus, key, kept | dict.fromkeys(gpus, now + LONGEST_PRELOAD_DELAY) or None)
        self.touch()

    def learn(self, config: Ref, digest: str, **figures: float) -> None:
        """Updates some of the facts about a `modelServerConfig`."""
        before = self.facts.get((config, digest), NO_FACTS)
        if (after := structs.replace(before, **figures)) != before:
            self.facts[config, digest] = after
            self.relearnt.add((config, digest))
            self.touch()

    def forget_node(self, node: str) -> None:
        self.set_suspect_budget(node, None)
        self.other_pods.pop(node, None)
        self.node_faults.by_node.pop(node, None)
        for by_key in (self.place_failures, self.suspect_gpus):
            for key in [each for each in by_key if isinstance(each, Key) and each.node == node]:
                del by_key[key]

    def set_orphan(self, key: Key, name: str, pod: Launcher | None) -> None:
        others = tuple(each for each in self.orphans.get(key, ()) if each.name != name)
        put(self.orphans, key, (*others, pod) if pod else others or None)
        self.touch()

    def set_were_ready(self, uid: str, present: bool) -> None:
        if present != (uid in self.were_ready):
            (self.were_ready.add if present else self.were_ready.discard)(uid)
            self.touch()

    def open_keys(self) -> set[Key]:
        """Returns the keys that must be planned once more for their entries to end."""
        refused = (scope for scope in self.refusals if isinstance(scope, Key))
        return {*self.backoffs, *self.orphans, *refused}


def config_of(scope: Scope) -> Ref:
    return scope.config_ref if isinstance(scope, Key) else scope
