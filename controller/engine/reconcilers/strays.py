"""Sees to a launcher whose preloader ended without saying that nothing is left awake in it.

Another preloader, a cleanup, removes the instance. If it cannot, the launcher goes once it is idle.
"""

from collections.abc import Callable, Mapping

from msgspec import structs

from controller.allocation.spares.stock import CONFIRMATION_SECONDS
from controller.engine.context import Context
from controller.engine.writes import Priority
from controller.launcher.preloader_pod import placement_like
from controller.model.fields import Json
from controller.model.names import Ref
from controller.model.placements import Placement
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.model.preloads import Cleanup, Job
from controller.state.history import Stray

# A bound launcher cannot be deleted instead, so these are spread over a long load.
_MOST_CLEANUPS = 8

Create = Callable[[str, Job, Placement, Json, float], None]
"""Takes a preloader's namespace, job, placement and owner, and the time."""


class Strays:
    def __init__(self, context: Context, create: Create, ended_at: Mapping[Ref, float]) -> None:
        self.due_at: float | None = None
        self._context, self._cluster = context, context.cluster
        self._history, self._stock = context.cluster.history, context.allocator.stock
        self._occupancy = context.cluster.occupancy
        self._create, self._ended_at = create, ended_at

    def refresh(self, now: float) -> None:
        self.due_at = None
        for uid, stray in list(self._history.strays.items()):
            if stray.since is not None and self._context.synced(stray.key.namespace):
                self._see_to(uid, stray, now)

    def note_end(self, pod: Preloader) -> None:
        """A cleanup that failed has freed its GPUs, so there is no time to wait for a signature."""
        uid = pod.job.cleanup.launcher if pod.job.cleanup else ""
        stray = self._history.strays.get(uid)
        if stray and stray.cleanups and stray.key == pod.key:
            launcher = self._occupancy.launcher(stray.key, uid)
            if (pod.report and pod.report.cleaned) or self._is_clear(launcher):
                self._history.set_stray(uid, structs.replace(stray, abandoned=False))
            else:
                self._abandon(uid, stray)

    def _is_clear(self, launcher: Launcher | None) -> bool:
        return launcher is None or self._cluster.inventory.sleepers(launcher) is not None

    def _see_to(self, uid: str, stray: Stray, now: float) -> None:
        launcher = self._occupancy.launcher(stray.key, uid)
        pods = self._cluster.preloads.on(stray.key.node)
        if any(x.is_active and x.job.cleanup and x.job.cleanup.launcher == uid for x in pods):
            return
        assert stray.since is not None
        is_clear = self._is_clear(launcher)
        tries = 1 if is_clear or launcher is None or launcher.idle else _MOST_CLEANUPS
        # The binder may take an abandoned launcher before our delete does.
        if stray.abandoned and not is_clear and stray.cleanups >= tries:
            return
        if is_clear or stray.cleanups:
            # The signature lags, whether an instance came or went.
            cleaners = (self._ended_at.get(x.ref, 0.0) for x in pods if x.job.cleanup)
            if (since := max(stray.since, *cleaners, 0.0)) != stray.since:
                self._history.set_stray(uid, stray := structs.replace(stray, since=since))
            pause = CONFIRMATION_SECONDS * 2 ** max(min(stray.cleanups, tries) - 1, 0)
            if now < (due_at := since + pause):
                self.due_at = min(due_at, self.due_at or due_at)
                return
        if is_clear or launcher is None:
            self._history.set_stray(uid, None)
            self._stock.changes += 1
        elif (
            stray.cleanups >= tries
            or (launcher.idle and (stray.abandoned or self._occupancy.has_waiting(launcher.node)))
            or not self._send_cleanup(launcher, stray, now)
        ):
            self._abandon(uid, stray)

    def _abandon(self, uid: str, stray: Stray) -> None:
        if not stray.abandoned:
            self._history.set_stray(uid, structs.replace(stray, abandoned=True))
            self._context.scheduler.mark(stray.key, Priority.WAITING_REQUESTER)

    def _send_cleanup(self, launcher: Launcher, stray: Stray, now: float) -> bool:
        """Returns False if its config or node is gone."""
        cluster, key = self._cluster, stray.key
        revision = cluster.revisions.get(key.config_ref)
        config = cluster.configs.get(key.config_ref)
        if not (revision and revision.template and config and key.node in cluster.types.nodes):
            return False
        tried = structs.replace(stray, cleanups=stray.cleanups + 1, since=now)
        self._history.set_stray(launcher.uid, tried)
        # While it holds the instance's GPUs, or the launcher is bound, nobody can adopt it.
        job = Job(
            1,
            self._context.with_suffix("preloader-"),
            key.node,
            key.config,
            stray.gpus * launcher.idle,
            expected=stray.expected * launcher.idle,
            cleanup=Cleanup(launcher.uid, launcher.address, stray.preloader),
        )
        wish = self._stock.wishes.get(Ref(key.namespace, stray.model))
        like_launchers = placement_like(revision.template, revision.dry_run.tolerations)
        owner = {"kind": "LauncherConfig", "name": key.config, "uid": config.meta.uid}
        self._create(key.namespace, job, wish.placement if wish else like_launchers, owner, now)
        return True
