"""A plan in the making, with the key's launchers sorted into the classes that rules speak of."""

from controller.launcher.hashing import config_hash
from controller.model.pods import Launcher
from controller.planning.graces import wanted_by
from controller.planning.options import Options
from controller.planning.outcome import Action, Code, Delete, Reason, Why
from controller.planning.snapshot import Snapshot


class Draft:
    def __init__(self, snapshot: Snapshot, now: float, options: Options) -> None:
        self.snapshot, self.now, self.options = snapshot, now, options
        self.actions: list[Action] = []
        self.reasons: list[Reason] = []
        self.wake_at: float | None = None
        self.leaving: set[str] = set()

        self.template = snapshot.revision.template if snapshot.revision else None
        self.current_hash = (
            config_hash(self.template.hash, snapshot.key.node) if self.template else None
        )
        usable_node = snapshot.node is not None and not snapshot.node.draining
        self.wanted = wanted_by(snapshot.asks, snapshot.demand.requesters) if usable_node else 0

        # Terminating launchers are in none of these, nor are bound ones that have finished.
        self.bound: list[Launcher] = []
        self.current: list[Launcher] = []
        self.stale: list[Launcher] = []
        self.finished: list[Launcher] = []
        for launcher in snapshot.launchers:
            if launcher.requester:
                if launcher.live:
                    self.bound.append(launcher)
            elif launcher.live:
                is_current = launcher.config_hash == self.current_hash
                (self.current if is_current else self.stale).append(launcher)
            elif not launcher.terminating:
                self.finished.append(launcher)

        self.idle_wanted = max(self.wanted - len(self.bound), 0)
        self.missing = max(self.idle_wanted - len(self.current), 0)

        refusal = snapshot.refusal
        applies = refusal and self.template and refusal.template_hash == self.template.hash
        self.refusal = refusal if applies and self.missing else None

    def delete(self, launcher: Launcher, why: Why) -> None:
        assert not launcher.requester, "deleting a bound launcher would end its requester"
        self.actions.append(Delete(launcher, why))
        self.leaving.add(launcher.name)

    def say(self, code: Code, text: str, until: float | None = None, count: int = 0) -> None:
        reason = Reason(code, text, until, count)
        if reason not in self.reasons:
            self.reasons.append(reason)

    def before(self, moment: float) -> bool:
        """Whether the moment is still ahead. If so, the key is planned again when it comes."""
        if self.now >= moment:
            return False
        self.wake_at = moment if self.wake_at is None else min(self.wake_at, moment)
        return True
