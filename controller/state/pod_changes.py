"""Updates the indexes when a launcher, a requester or a preloader changes."""

from controller.model import names
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.requesters import InactiveRequester, Requester
from controller.state.counting import either, put
from controller.state.history import History
from controller.state.inventory import Inventory
from controller.state.learning import Learning
from controller.state.node_faults import FIRST_AVOID_SECONDS
from controller.state.occupancy import Occupancy
from controller.state.preloads import Preloads


class PodChanges:
    """Each method returns the keys whose steering the change may alter."""

    def __init__(
        self,
        occupancy: Occupancy,
        inventory: Inventory,
        preloads: Preloads,
        history: History,
        learning: Learning,
    ) -> None:
        self.pending: dict[str, InactiveRequester] = {}
        """The requesters that have no node yet, by UID."""
        self.ending: dict[str, InactiveRequester] = {}
        self._occupancy, self._inventory, self._preloads = occupancy, inventory, preloads
        self._history, self._learning = history, learning

    def launcher_changed(self, old: Launcher | None, new: Launcher, now: float) -> set[Key]:
        self.observe(old, new, now)
        if new.ready or (old and old.ready):
            self._history.set_were_ready(new.uid, new.live and not (new.ready or new.was_ready))
        dirty = self._rivals_for_warm(old, new)
        if _bound_gpus(old) != _bound_gpus(new):
            dirty |= self.with_models_on(new.node)
        if new.requester and not (old and old.requester == new.requester):
            self._learning.bound(new, is_new=old is None, now=now)
        if new.serving and not (old and old.serving):
            self._learning.serving(new)
        if old and old.idle and new.finished:
            self._learning.sleepers_died(new, self._inventory.instances(new), now)
        return dirty

    def launcher_left(self, launcher: Launcher, now: float) -> set[Key]:
        before = self._inventory.contents.get(launcher.uid)
        self._inventory.remove(launcher)
        self._learning.contents_changed(launcher, before, now)
        self._history.set_were_ready(launcher.uid, False)
        if not self._occupancy.launchers(launcher.key):
            self._history.graces.remove(launcher.key)
        freed = self.with_models_on(launcher.node) if launcher.binding else set()
        return freed | self._rivals_for_warm(launcher, None)

    def observe(self, old: Launcher | None, new: Launcher, now: float) -> bool:
        """Updates the launcher's inventory. Returns whether its contents changed."""
        before = self._inventory.contents.get(new.uid)
        if changed := self._inventory.observe(old, new, now):
            self._learning.contents_changed(new, before, now)
        return changed

    def requester_changed(
        self, old: Requester | None, new: Requester | None, now: float
    ) -> set[Key]:
        is_same_pod = old and new and old.uid == new.uid
        if old and not is_same_pod:
            self._learning.requester_left(old, now)
        if new:
            self._learning.requester_changed(old if is_same_pod else None, new, now)
        if new and not is_same_pod:
            # Its launcher may have been listed before the requester and its model.
            for launcher in list(self._occupancy.launchers_on(new.node)):
                is_its = launcher.requester_uid == new.uid
                if is_its and self.observe(launcher, launcher, now) and launcher.serving:
                    self._learning.serving(launcher)
        if old and new and is_same_pod and old.gpus == new.gpus:
            return set()
        return {key for each in (old, new) if each for key in self.with_models_on(each.node)}

    def inactive_changed(
        self, old: InactiveRequester | None, new: InactiveRequester | None
    ) -> None:
        for each, value in ((old, None), (new, new)):
            if each and each.ending:
                put(self.ending, each.pod.uid, value)
            elif each and not each.pod.node:
                put(self.pending, each.pod.uid, value)

    def judge_node(self, old: object, new: object, now: float) -> set[Key]:
        """Notes what a requester or a preloader shows of its node's health."""
        faults, pod = self._history.node_faults, new
        if isinstance(new, InactiveRequester):
            pod = new.pod
        if isinstance(pod, Preloader) and pod.sleepers():
            node = pod.job.node
            is_news = faults.worked(node, pod.namespace, pod.created)
        elif isinstance(pod, Requester) and pod.ready_since and not pod.node_fault:
            node = pod.node
            is_news = faults.worked(node, pod.namespace, pod.scheduled_at)
        elif isinstance(pod, Requester) and pod.node_fault and self._is_evidence(old, pod, now):
            node = pod.node
            is_news = faults.failed(node, pod.namespace, pod.node_fault, min(pod.scheduled_at, now))
        else:
            return set()
        return set(self._occupancy.keys_on(node)) if is_news else set()

    def _is_evidence(self, old: object, failed: Requester, now: float) -> bool:
        """Whether a failed requester says something about the node now.

        It does if it was never served and is recent, as a failed Pod can stay for days.
        """
        was_served = isinstance(old, Requester) and old.uid == failed.uid and old.ready_since
        if was_served or now >= failed.scheduled_at + FIRST_AVOID_SECONDS:
            return False
        return not any(
            each.ready_since and each.scheduled_at > failed.scheduled_at
            for each in self._occupancy.requesters_on(failed.node)
            if each.namespace == failed.namespace
        )

    def preloader_changed(
        self, old: Preloader | None, new: Preloader | None, now: float
    ) -> set[Key]:
        pod = either(old, new)
        # It may be one that we were creating.
        old = self._preloads.pods.get(pod.ref)
        if old and not (new and new.job.node == old.job.node):
            self._preloads.set(old, present=False)
        if new:
            self._preloads.set(new, present=True)
        dirty: set[Key] = set()
        for each in filter(None, (old, new)):
            dirty |= self.with_models_on(each.job.node) if each.job.expected else set()
            for launcher in self._occupancy.launchers(each.key):
                dirty.add(launcher.key)
                if each.loads_into(launcher.uid):
                    self.observe(launcher, launcher, now)
        return dirty

    def with_models_on(self, node: str) -> set[Key]:
        """Returns the node's keys that have instances, and so depend on which GPUs are free."""
        contents = self._inventory.contents
        launchers = self._occupancy.launchers_on(node) if contents else ()
        return {each.key for each in launchers if each.uid in contents}

    def candidates_for_warm(self, namespace: str, node: str) -> set[Key]:
        """Returns the keys that could take the `warm` label, or none if a launcher has it."""
        peers = self._peers(namespace, node)
        return set() if any(map(_is_labelled_warm, peers)) else {x.key for x in peers if x.ready}

    def _rivals_for_warm(self, old: Launcher | None, new: Launcher | None) -> set[Key]:
        """Returns the keys that must give up or take over the `warm` label after this change.

        Only one launcher of a namespace on a node has that label, whatever its config.
        """
        pod, was, is_now = either(old, new), _is_labelled_warm(old), _is_labelled_warm(new)
        if was == is_now and (was or not (old and old.ready)):
            return set()
        if is_now:
            return {x.key for x in self._peers(pod.namespace, pod.node) if _is_labelled_warm(x)}
        return self.candidates_for_warm(pod.namespace, pod.node)

    def _peers(self, namespace: str, node: str) -> list[Launcher]:
        return [x for x in self._occupancy.launchers_on(node) if x.namespace == namespace]


def _is_labelled_warm(launcher: Launcher | None) -> bool:
    return bool(
        launcher and launcher.idle and launcher.ready and names.WARM in launcher.steering_labels
    )


def _bound_gpus(launcher: Launcher | None) -> tuple[str, ...]:
    return launcher.binding.gpus if launcher and launcher.binding else ()
