"""What a leader remembers about keys, beyond what the caches hold."""

from msgspec import structs

from controller.model.groups import Group
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.planning.options import Options
from controller.planning.outcome import Plan
from controller.planning.snapshot import Question, Refusal, Snapshot, Streak
from controller.planning.unobserved import Unobserved

FIRST_REFUSAL_DELAY = 0.5
_LONGEST_QUESTION_DELAY = 60.0


class Memory:
    def __init__(self, options: Options) -> None:
        self.pods: Unobserved[Launcher] = Unobserved()
        self.groups: Unobserved[Group] = Unobserved()
        self._options = options
        self._refusals: dict[Key, Refusal] = {}
        self._streaks: dict[Key, Streak] = {}

    def unobserved_keys(self) -> set[Key]:
        return {*self.pods.keys(), *self.groups.keys()}

    def complete(self, cached: Snapshot, pod_version: int, group_version: int) -> Snapshot:
        key = cached.key
        launchers = self.pods.overlay(key, cached.launchers, pod_version)
        return structs.replace(
            cached,
            launchers=launchers,
            groups=self.groups.overlay(key, cached.groups, group_version),
            refusal=self._refusals.get(key),
            streak=self._streaks.get(key),
            questions=self._questions(key),
        )

    def planned(self, key: Key, plan: Plan) -> None:
        """Drops what the plan shows to be over."""
        if plan.streak_over:
            del self._streaks[key]
        if not plan.tally.refusal:
            self._refusals.pop(key, None)

    def uncertain_name(self, key: Key) -> str | None:
        """The name of a create that may have been stored. The next create must reuse it."""
        return next((name for name, w in self.pods.of(key).items() if w.record is None), None)

    def created(self, key: Key, name: str) -> None:
        self._refusals.pop(key, None)
        if streak := self._streaks.get(key):
            self._streaks[key] = structs.replace(streak, replacements=streak.replacements | {name})

    def refused(self, key: Key, template_hash: str, message: str, now: float) -> None:
        attempts = self._refusals[key].attempts + 1 if key in self._refusals else 1
        delay = _doubling(attempts, FIRST_REFUSAL_DELAY, self._options.refusal_backoff_max)
        self._refusals[key] = Refusal(template_hash, message, attempts, now + delay)

    def failed(self, launcher: Launcher, now: float) -> None:
        streak = self._streaks.get(launcher.key)
        if streak is None or streak.template_hash != launcher.template_hash:
            self._streaks[launcher.key] = Streak(launcher.template_hash, 1, now, retry_at=now)
        elif launcher.name in streak.replacements:
            options = self._options
            delay = _doubling(streak.failures, options.replace_backoff, options.replace_backoff_max)
            self._streaks[launcher.key] = Streak(
                launcher.template_hash, streak.failures + 1, now, now + delay
            )

    def _questions(self, key: Key) -> tuple[Question, ...]:
        timeout = self._options.expectation_timeout
        longest = max(timeout, _LONGEST_QUESTION_DELAY)
        return tuple(
            Question(name, w.at + _doubling(w.times_asked + 1, timeout, longest), w.doubted)
            for name, w in self.pods.of(key).items()
            if w.doubted or not w.gone
        )


def _doubling(step: int, first: float, longest: float) -> float:
    return min(first * (1 << min(step - 1, 40)), longest)
