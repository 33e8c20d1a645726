"""A plan in the making, with the key's launchers sorted into the classes that rules speak of."""

from collections.abc import Iterable

from controller.allocation.value import has_been_ready, most_valuable_first
from controller.launcher.hashing import config_hash
from controller.model.configs import NO_OPTIONS
from controller.model.pods import Launcher
from controller.model.population_policies import wanted_by
from controller.planning.actions import Action, Delete, DeleteReason
from controller.planning.plans import Reason, ReasonCode
from controller.planning.snapshots import Snapshot
from controller.state.options import Options
from controller.state.refusals import Refusal


class PlanBuilder:
    def __init__(self, snapshot: Snapshot, now: float, options: Options) -> None:
        self.snapshot, self.now, self.options = snapshot, now, options
        self.actions: list[Action] = []
        self.reasons: list[Reason] = []
        self.wake_at: float | None = None
        self.leaving: set[str] = set()

        revision = snapshot.revision
        self.template = revision.template if revision else None
        self.config_options = revision.options if revision else NO_OPTIONS
        self.current_hash = (
            config_hash(self.template.hash, snapshot.key.node) if self.template else None
        )

        # Terminating launchers are in none of these, nor are bound ones that have finished.
        self.bound: list[Launcher] = []
        self.current: list[Launcher] = []
        self.stale: list[Launcher] = []
        self.staged: list[Launcher] = []
        """Finished ones too, which are kept to show why staging halted."""
        self.finished: list[Launcher] = []
        for launcher in snapshot.launchers:
            if launcher.terminating or (launcher.requester and launcher.finished):
                continue
            if launcher.requester:
                self.bound.append(launcher)
            elif launcher.template_hash in (snapshot.staged_hashes or ()):
                self.staged.append(launcher)
            elif launcher.finished:
                self.finished.append(launcher)
            else:
                is_current = launcher.config_hash == self.current_hash
                (self.current if is_current else self.stale).append(launcher)

        usable_node = snapshot.node is not None and not snapshot.node.draining
        self.asked = wanted_by(snapshot.desired, snapshot.demand.requesters) if usable_node else 0
        self.in_demand = max(snapshot.demand.requesters, len(self.bound))
        limit = snapshot.target.limit
        self.wanted = min(self.asked, self.in_demand + limit.current) if limit else self.asked
        self.idle_wanted = max(self.wanted - len(self.bound), 0)
        self.missing = max(self.idle_wanted - len(self.current), 0)

    @property
    def refusal(self) -> Refusal | None:
        """The last refusal of a create, while it still matters."""
        refusal = self.snapshot.refusal
        applies = refusal and self.template and refusal.template_hash == self.template.hash
        return refusal if applies and self.missing else None

    def has_been_ready(self, launcher: Launcher) -> bool:
        return has_been_ready(launcher, self.snapshot.were_ready)

    def ranked(self, launchers: Iterable[Launcher]) -> list[Launcher]:
        """Returns the most valuable first."""
        return most_valuable_first(launchers, self.snapshot.values, self.snapshot.were_ready)

    def delete(self, launcher: Launcher, why: DeleteReason, *, checks_node: bool = False) -> None:
        assert not launcher.requester, "deleting a bound launcher would end its requester"
        if launcher.name not in self.leaving:
            self.actions.append(Delete(launcher, why, checks_node))
            self.leaving.add(launcher.name)

    def say(self, code: ReasonCode, text: str, until: float | None = None, count: int = 0) -> None:
        reason = Reason(code, text, until, count)
        if reason not in self.reasons:
            self.reasons.append(reason)

    def wait_until(self, moment: float) -> bool:
        """Whether the moment is still ahead. If so, the key is planned again when it comes."""
        if self.now >= moment:
            return False
        self.wake_at = moment if self.wake_at is None else min(self.wake_at, moment)
        return True
