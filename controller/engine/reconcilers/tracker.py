"""Turns an action into a write, and records its outcome in the expectations and the history."""

from msgspec import structs

from controller.allocation.reasons import DeleteReason
from controller.engine.context import Context
from controller.engine.reconcilers.dry_runs import DryRuns, is_as_built, refusal_message
from controller.engine.writes import FailureKind, Outcome, Priority, Write
from controller.launcher.additions import with_additions
from controller.launcher.kai import pod_group
from controller.launcher.template import hostname_warning, launcher_pod
from controller.model import names
from controller.model.names import Key, Ref
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher
from controller.planning.actions import (
    Action,
    Create,
    Delete,
    DeleteGroup,
    MarkStuck,
    Patch,
    PutGroup,
    Verify,
    is_staging,
)
from controller.planning.events import EventRecord
from controller.state.expectations import Expectation
from controller.state.refusals import ALTERED

# A quota covers a namespace, so for this long one refusal applies to the config's other nodes.
_QUOTA_ANSWER_SECONDS = 1.0
# A create that is not found may still be in progress. By the fourth read it has timed out.
_LOOKS_FOR_A_LOST_CREATE = 4
_NEW_SECONDS = 10.0


class WriteTracker:
    def __init__(self, context: Context, dry_runs: DryRuns) -> None:
        self.creating: dict[Key, str] = {}
        """The Pod name of each create that is in flight."""
        self._context, self._dry_runs = context, dry_runs
        self._cluster, self._history = context.cluster, context.cluster.history
        self._pods, self._groups = context.cluster.pod_writes, context.cluster.group_writes

    def begin(self, key: Key, action: Action, priority: Priority, now: float) -> Write | None:
        """Builds the write for an action. Returns None if a quota is known to refuse it."""
        if isinstance(action, Delete):
            inventory, launcher = self._cluster.inventory, action.launcher
            inventory.set_leaving(launcher.uid, True)
            if action.why.is_trim:
                self._history.trimming.add(launcher.uid)
            node = self._cluster.reported_nodes.get(key.node)
            return Write(key, action, priority, node=node, sleepers=inventory.names_in(launcher))
        if not isinstance(action, Create | PutGroup):
            return Write(key, action, priority)
        config = key.config_ref
        if action.staged:
            config = self._cluster.templates.next_of(config) or config
        revision = self._cluster.revisions.get(config)
        template = revision.template if revision else None
        write = Write(key, action, priority, config=config, template=template)
        if isinstance(action, Create):
            return self._begin_create(write, action, now)
        if action.existing:
            return write
        assert template and template.gang
        body = pod_group(template.gang, key, action.min_member)
        return structs.replace(write, name=body["metadata"]["name"], body=body)

    def record(self, result: Outcome, now: float) -> str:
        """Records a write's outcome. Returns why it must be retried, or an empty string."""
        write, failure = result.write, result.failure
        match action := write.request:
            case Create():
                return self._created(action, result, now)
            case Delete():
                if failure is None or (
                    result.seen and (result.pod is None or result.pod.terminating)
                ):
                    self._announce_loss(write, action)
                # An orphan is in no cache, so no watch event would clear its `leaving` mark.
                cached = (each.uid for each in self._cluster.occupancy.launchers(write.key))
                if failure or action.launcher.uid not in cached:
                    self._cluster.inventory.set_leaving(action.launcher.uid, False)
                    self._history.trimming.discard(action.launcher.uid)
                return self._deleted(action, result, now)
            case MarkStuck() | Patch():
                return self._patched(action, result, now)
            case PutGroup() | DeleteGroup():
                return self._grouped(action, result, now)
            case Verify(name) if result.seen:
                self._saw(write.key, name, result, now)
        return failure.message if failure else ""

    def note_removal(self, old: Launcher, new: Launcher | None, now: float) -> None:
        """Backs off when others evict a launcher, or delete one before it could start."""
        if not old.idle or old.evicted or old.uid in self._cluster.inventory.leaving:
            return
        is_deleted = new is None or new.terminating
        is_new = not (old.ready or old.was_ready) and now < old.created + _NEW_SECONDS
        if (new and new.evicted and not new.requester) or (is_deleted and is_new):
            self._back_off(old, now)

    def note_group_removal(self, group: PodGroup, now: float) -> None:
        """Backs off when others delete a PodGroup. We never delete one that has members."""
        members = (x for x in self._cluster.launchers(group.key) if x.group == group.name)
        if member := next(members, None):
            self._back_off(member, now, group.name)

    def _begin_create(self, write: Write, action: Create, now: float) -> Write | None:
        cluster, key, template = self._cluster, write.key, write.template
        assert template
        node, live = cluster.types.nodes[key.node], key.config_ref
        repeated = self._pods.uncertain_name(key, template.hash)
        answer = self._history.refusal(write.config, template.hash)
        lacks_quota = answer and answer.quota and now - answer.at < _QUOTA_ANSWER_SECONDS
        if answer and lacks_quota and not (repeated or self._must_ask(key, action, template.hash)):
            self._history.refused(_scope(write), template.hash, answer.message, now, answer.quota)
            return None

        name = repeated or self._context.new_name(template)
        hostname = node.labels.get(names.HOSTNAME)
        if warning := hostname_warning(node.name, hostname):
            config, once = cluster.configs[live], (live, warning)
            event = EventRecord(config, "HostnameMismatch", warning, once_per=once)
            self._context.events.append(event)
        self._pods.note(key, name, Expectation(None, now, template_hash=template.hash))
        self.creating[key] = name
        body = with_additions(
            launcher_pod(template, node.name, hostname, name, cluster.fma.of(key.namespace)),
            controlled=cluster.options.controller_owner,
            allows_scale_down=bool(cluster.revisions[live].options.allow_scale_down),
        )
        slow = write.config in self._dry_runs.slow
        return structs.replace(
            write, name=name, body=body, repeated=bool(repeated), may_be_slow=slow
        )

    def _must_ask(self, key: Key, action: Create, template_hash: str) -> bool:
        """Whether to send a create although a quota has just refused another.

        That is so if a requester waits, or if old launchers could free quota.
        """
        has_old = any(each.template_hash != template_hash for each in self._cluster.launchers(key))
        return bool(self._cluster.occupancy.demand(key).waiting or (has_old and not action.staged))

    def _created(self, action: Create, result: Outcome, now: float) -> str:
        write, failure = result.write, result.failure
        key, template = write.key, write.template
        assert template
        del self.creating[key]
        if result.pod and is_as_built(result):
            self._pods.note(key, write.name, Expectation(result.pod, now))
            self._history.created(_scope(write), write.name)
            self._history.end_refusal(_scope(write))
            if failure is None:
                self._dry_runs.note_duration(result)
                self._dry_runs.accepted(result)
            return ""
        if result.pod:
            # Admission altered the Pod so that we cannot count it, and would create it endlessly.
            self._pods.forget(key, write.name)
            self._note_orphan(key, write.name, result.pod)
            self._history.refused(_scope(write), template.hash, ALTERED, now)
            self._dry_runs.recheck(write.config)
            return ""
        assert failure
        if not failure.uncertain and not write.repeated:
            self._pods.forget(key, write.name)
        if failure.kind is FailureKind.TIMEOUT:
            self._dry_runs.note_duration(result)
        return self._refused(action, result, now)

    def _refused(self, action: Action, result: Outcome, now: float) -> str:
        write, failure, template = result.write, result.failure, result.write.template
        assert failure
        if failure.kind is FailureKind.TRANSIENT or template is None:
            return failure.message
        if isinstance(action, Create) and write.config not in self._cluster.revisions:
            return ""
        message, quota = refusal_message(failure), failure.quota
        self._history.refused(_scope(write), template.hash, message, now, quota)
        if quota:
            self._history.refused(write.config, template.hash, message, now, quota)
            victims = self._context.allocator.quota
            if not is_staging(action) and (key := victims.make_room(write.key, quota, now)):
                self._context.scheduler.mark(key, write.priority)
        return ""

    def _deleted(self, action: Delete, result: Outcome, now: float) -> str:
        launcher, failure = action.launcher, result.failure
        if action.why is DeleteReason.ORPHANED:
            if failure is None or result.seen:
                self._note_orphan(launcher.key, launcher.name, result.pod, launcher.uid)
            moved_on = result.seen and result.pod != launcher
            return failure.message if failure and not moved_on else ""
        if result.seen:
            self._saw(launcher.key, launcher.name, result, now, launcher)
            # It may have been our own delete, repeated after a dead connection.
            if result.pod is None or result.pod.terminating:
                self._note_failure(action, now)
            return failure.message if failure and result.pod == launcher else ""
        if failure is None or failure.uncertain:
            gone = Expectation(launcher, now, gone=True, doubted=failure is not None)
            self._pods.note(launcher.key, launcher.name, gone)
            self._note_failure(action, now)
        return failure.message if failure else ""

    def _patched(self, action: MarkStuck | Patch, result: Outcome, now: float) -> str:
        launcher, failure, pod = action.launcher, result.failure, result.pod
        if not result.seen:
            return failure.message if failure else ""
        self._saw(launcher.key, launcher.name, result, now, launcher)
        if failure:
            return failure.message if pod == launcher else ""
        if pod is None or structs.replace(pod, version=launcher.version) == launcher:
            return "admission undoes our changes to a launcher's metadata"
        if isinstance(action, MarkStuck) and action.explanation:
            self._context.events.append(EventRecord(launcher, "LauncherStuck", action.explanation))
        return ""

    def _grouped(self, action: PutGroup | DeleteGroup, result: Outcome, now: float) -> str:
        write = result.write
        existing = action.existing if isinstance(action, PutGroup) else action.group
        failure, group = result.failure, result.group
        if existing and (failure.outdated if failure else isinstance(action, DeleteGroup)):
            self._groups.note(write.key, existing.name, Expectation(existing, now, gone=True))
            return ""
        if failure:
            is_gang = write.template and write.template.gang
            return self._refused(action, result, now) if is_gang else failure.message
        assert group
        if existing is None:
            self._history.created(_scope(write), group.name)
        self._groups.note(write.key, group.name, Expectation(group, now))
        return ""

    def _saw(
        self, key: Key, name: str, result: Outcome, now: float, last_known: Launcher | None = None
    ) -> None:
        """Overlays the cache with what the API server has just shown of one Pod."""
        earlier = self._pods.of(key).get(name)
        last_known = last_known or (earlier.record if earlier else None)
        asked = earlier.times_asked + 1 if earlier else 0
        if result.pod and result.intact:
            self._pods.note(key, name, Expectation(result.pod, now, times_asked=asked))
        elif last_known:
            self._pods.note(key, name, Expectation(last_known, now, gone=True))
        elif earlier and result.pod is None and asked < _LOOKS_FOR_A_LOST_CREATE:
            earlier.at, earlier.times_asked = now, asked
        else:
            self._pods.forget(key, name)
            if earlier and result.pod:
                self._note_orphan(key, name, result.pod)

    def _note_orphan(self, key: Key, name: str, pod: Launcher | None, uid: str = "") -> None:
        is_ours_to_delete = (
            pod and not pod.requester and not pod.terminating and uid in ("", pod.uid)
        )
        self._history.set_orphan(key, name, pod if is_ours_to_delete else None)

    def _note_earlier_replacement(self, stuck: Launcher) -> None:
        """Records the replacement that was created for a waiting requester before the backoff."""
        key, occupancy = stuck.key, self._cluster.occupancy
        launchers = self._cluster.launchers(key)
        others = [each for each in launchers if each.idle and each.uid != stuck.uid]
        if others and occupancy.demand(key).waiting:
            self._history.created(key, max(others, key=lambda each: each.created).name)

    def _note_failure(self, action: Delete, now: float) -> None:
        launcher = action.launcher
        if action.why not in (DeleteReason.FINISHED, DeleteReason.STUCK):
            return
        if self._back_off(launcher, now) and action.why is DeleteReason.STUCK:
            self._note_earlier_replacement(launcher)
        reason = "LauncherFinished" if launcher.finished else "LauncherReplaced"
        cause = launcher.finished or launcher.unschedulable or launcher.waiting or "not Ready"
        message = f"deleted launcher {launcher.name} on {launcher.node}: {cause}"
        self._context.events.append(EventRecord(launcher, reason, message, once_per=launcher.uid))

    def _back_off(self, launcher: Launcher, now: float, name: str = "") -> bool:
        """Starts the key's backoff. Returns False for an old launcher, which starts none."""
        key, templates = launcher.key, self._cluster.templates
        for config in filter(None, (key.config_ref, templates.next_of(key.config_ref))):
            revision = self._cluster.revisions.get(config)
            if revision and revision.hash == launcher.template_hash:
                self._history.failed(
                    key_under(key, config), name or launcher.name, revision.hash, now
                )
                return True
        return False

    def _announce_loss(self, write: Write, action: Delete) -> None:
        launcher, config = action.launcher, self._cluster.configs.get(write.key.config_ref)
        if write.sleepers:
            text = (
                f"deleted launcher {launcher.name} on {launcher.node} ({action.why.value}), "
                f"in which {', '.join(write.sleepers)} slept"
            )
            reason = "SleepersTrimmed" if action.why.is_trim else "SleepersDeleted"
            event = EventRecord(config or launcher, reason, text, warning=False, once_per=text)
            self._context.events.append(event)


def _scope(write: Write) -> Key:
    """Returns the key for the write's refusals. A staged create uses the next config's name."""
    return key_under(write.key, write.config)


def key_under(key: Key, config: Ref) -> Key:
    return Key(key.namespace, key.node, config[1])
