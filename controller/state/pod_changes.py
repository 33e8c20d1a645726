"""Takes the changes of launchers, requesters and preloaders into the indexes."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from controller.model import names
from controller.model.names import Key
from controller.model.nodes import Node
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.preloads import Status
from controller.model.requesters import InactiveRequester, Requester
from controller.state.counting import either, put
from controller.state.gpus import Gpus
from controller.state.history import History, Stray
from controller.state.inventory import Inventory
from controller.state.learning import Learning
from controller.state.occupancy import Occupancy
from controller.state.preloads import Preloads, results_of


class PodChanges:
    """Each method returns the keys whose steering the change may alter."""

    def __init__(
        self,
        nodes: Mapping[str, Node],
        occupancy: Occupancy,
        inventory: Inventory,
        preloads: Preloads,
        gpus: Gpus,
        history: History,
        learning: Learning,
    ) -> None:
        self.pending: dict[str, InactiveRequester] = {}
        """The requesters that have no node yet, by UID."""
        self.ending: dict[str, InactiveRequester] = {}
        self._nodes, self._occupancy, self._inventory = nodes, occupancy, inventory
        self._preloads, self._gpus = preloads, gpus
        self._history, self._learning = history, learning

    def launcher_changed(self, old: Launcher | None, new: Launcher, now: float) -> set[Key]:
        self.observe(old, new, now)
        if new.ready or (old and old.ready):
            self._history.set_were_ready(new.uid, new.live and not (new.ready or new.was_ready))
        dirty = self._rivals_for_warm(old, new)
        if self._gpus.adopt_order(new.node, new.gpu_order) or _bound_gpus(old) != _bound_gpus(new):
            dirty |= self.with_models_on(new.node)
        if new.requester and not (old and old.requester == new.requester):
            self._learning.bound(new, is_new=old is None, now=now)
            dirty |= self._learn_order(new.requester_uid, new.node, _bound_gpus(new))
        return dirty

    def launcher_left(self, launcher: Launcher) -> set[Key]:
        before = self._inventory.contents.get(launcher.uid)
        self._inventory.remove(launcher)
        self._learning.contents_changed(launcher, before)
        self._history.set_were_ready(launcher.uid, False)
        self._history.set_stray(launcher.uid, None)
        if not self._occupancy.launchers(launcher.key):
            self._history.graces.remove(launcher.key)
        freed = self.with_models_on(launcher.node) if launcher.binding else set()
        return freed | self._rivals_for_warm(launcher, None)

    def observe(self, old: Launcher | None, new: Launcher, now: float) -> bool:
        """Returns whether the launcher's contents changed."""
        before = self._inventory.contents.get(new.uid)
        if changed := self._inventory.observe(old, new, now):
            self._learning.contents_changed(new, before)
        return changed

    def requester_changed(
        self, old: Requester | None, new: Requester | None, now: float
    ) -> set[Key]:
        dirty = set()
        if old and not (new and new.uid == old.uid):
            self._learning.requester_left(old, now)
            self._gpus.stop_awaiting(old.uid)
            dirty, old = self.with_models_on(old.node) if old.gpus else set(), None
        if new:
            if old is None and not new.gpus and new.ready_since is None:
                self._await_gpus(new.uid, new.node)
            self._learning.requester_changed(old, new, now)
            if new.gpus != (old.gpus if old else ()):
                dirty |= self._learn_order(new.uid, new.node, new.gpus) | self.with_models_on(
                    new.node
                )
        return dirty

    def inactive_changed(
        self, old: InactiveRequester | None, new: InactiveRequester | None
    ) -> None:
        for each, value in ((old, None), (new, new)):
            if each:
                put(self.ending if each.ending else self.pending, each.pod.uid, value)

    def preloader_changed(
        self, old: Preloader | None, new: Preloader | None, now: float
    ) -> set[Key]:
        pod = either(old, new)
        # It may be one that we were creating.
        old, node = self._preloads.pods.get(pod.ref), pod.job.node
        if old:
            self._preloads.set(old, present=False)
        if new and new.scheduled and new.is_active and not (old and old.scheduled):
            self._await_gpus(new.uid, node)
        if new:
            self._preloads.set(new, present=True)
        dirty = self.with_models_on(node)
        if new and new.report and len(new.report.gpus) == new.job.gpus and old and not old.report:
            dirty |= self._learn_order(new.uid, node, new.report.gpus)
        elif new is None:
            self._gpus.stop_awaiting(pod.uid)
        self._note_strays(pod, is_over=new is None or not new.is_active, now=now)
        targets = {load.launcher for load in pod.job.loads}
        for launcher in list(self._occupancy.launchers_on(node)):
            if launcher.uid in targets and launcher.namespace == pod.namespace:
                self.observe(launcher, launcher, now)
                dirty.add(launcher.key)
        return dirty

    def with_models_on(self, node: str) -> set[Key]:
        """Returns the keys whose sleepers may come into reach, or go out of it, with a GPU."""
        contents = self._inventory.contents
        return {x.key for x in self._occupancy.launchers_on(node) if x.uid in contents}

    def _note_strays(self, pod: Preloader, *, is_over: bool, now: float) -> None:
        history, statuses = self._history, {x.launcher: y.status for x, y in results_of(pod)}
        for load in pod.job.loads if pod.scheduled else ():
            stray = history.strays.get(load.launcher)
            stray = stray if stray and stray.preloader == pod.name else None
            status = statuses.get(load.launcher)
            # After a crash, it may report without having seen what its earlier run left.
            if status is Status.LOADED or (
                pod.report and not pod.restarts and status is not Status.LEFT
            ):
                history.set_stray(
                    load.launcher, None if stray else history.strays.get(load.launcher)
                )
            elif stray is None or (is_over and stray.since is None):
                marked = Stray(pod.key, pod.name, load.model.name, pod.job.gpus, pod.job.expected)
                history.set_stray(
                    load.launcher, structs.replace(marked, since=now if is_over else None)
                )

    def _await_gpus(self, uid: str, node: str) -> None:
        occupancy = self._occupancy
        bound = {each.requester_uid for each in occupancy.launchers_on(node) if each.binding}
        others = [each for each in occupancy.requesters_on(node) if each.uid != uid]
        starting = [each.uid for each in others if not (each.gpus or each.uid in bound)]
        starting += (each.uid for each in self._preloads.on(node) if each.is_active)
        is_ending = bound - {uid, *(each.uid for each in others)} or any(
            each.pod.node == node for each in self.ending.values()
        )
        for other in starting:  # Either may be given its GPUs first.
            self._gpus.stop_awaiting(other)
        self._gpus.await_gpus(uid, node, is_alone=not (starting or is_ending))

    def _learn_order(self, uid: str, node: str, given: tuple[str, ...]) -> set[Key]:
        if not self._gpus.learn(uid, node, given):
            return set()
        hardware = self._nodes[node].hardware
        alike: Iterable[Node] = (each for each in self._nodes.values() if each.hardware == hardware)
        return {key for each in alike for key in self._occupancy.keys_on(each.name)}

    def _rivals_for_warm(self, old: Launcher | None, new: Launcher | None) -> set[Key]:
        """One launcher of a namespace on a node has the `warm` label, whatever its config."""
        pod, was, is_now = either(old, new), _is_labelled_warm(old), _is_labelled_warm(new)
        if was == is_now and (was or not (old and old.ready)):
            return set()
        peers = [x for x in self._occupancy.launchers_on(pod.node) if x.namespace == pod.namespace]
        labelled = {each.key for each in peers if _is_labelled_warm(each)}
        return labelled if is_now else set() if labelled else {x.key for x in peers if x.ready}


def _is_labelled_warm(launcher: Launcher | None) -> bool:
    return bool(
        launcher and launcher.idle and launcher.ready and names.WARM in launcher.steering_labels
    )


def _bound_gpus(launcher: Launcher | None) -> tuple[str, ...]:
    return launcher.binding.gpus if launcher and launcher.binding else ()
