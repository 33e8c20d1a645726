"""Collects the actions and reasons of one key's plan."""

from controller.allocation.key_view import KeyView
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.model.pods import Launcher
from controller.planning.actions import Action, Delete
from controller.planning.plans import Reason
from controller.planning.snapshots import Snapshot
from controller.state.options import Options
from controller.state.refusals import Refusal


class PlanBuilder(KeyView):
    def __init__(self, snapshot: Snapshot, now: float, options: Options) -> None:
        super().__init__(snapshot)
        self.snapshot, self.now, self.options = snapshot, now, options
        self.actions: list[Action] = []
        self.reasons: list[Reason] = []
        self.wake_at: float | None = None
        self.leaving: set[str] = set()
        self.expendable: list[Launcher] = []
        granted = snapshot.target.grant.idle
        self.wanted = self.asked if granted is None else min(self.asked, self.in_demand + granted)
        self.idle_wanted = max(self.wanted - self.occupied, 0)
        self.missing = max(self.idle_wanted - len(self.current), 0)

    @property
    def refusal(self) -> Refusal | None:
        """The last refusal of a create, while it still matters."""
        refusal = self.snapshot.refusal
        applies = refusal and self.template and refusal.template_hash == self.template.hash
        return refusal if applies and self.missing else None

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
