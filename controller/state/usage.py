"""What each model's starts have shown: how often, where, and whether they worked."""

import math
from enum import StrEnum

from msgspec import Struct

from controller.model.placements import Placement

HALF_LIFE = 6 * 3600.0
_LOOP_STARTS = 3
_LOOP_SECONDS = 1800.0
_DEATHS_FORGOTTEN_SECONDS = 6 * 3600.0


class Loss(StrEnum):
    """How a model lost a sleeper."""

    EVICTED = "evicted"
    EDITED = "edited"
    ROLLOUT = "rollout"
    LAUNCHER_DELETED = "launcher_deleted"


class Usage(Struct, omit_defaults=True):
    starts: float = 0.0
    """The number of starts, decayed by `HALF_LIFE` up to `last_start`."""
    last_start: float = 0.0
    placement: Placement | None = None
    """How its last requester was scheduled."""
    loss: Loss | None = None
    """How it last lost a sleeper."""
    failed_starts: int = 0
    """How many requesters in a row were bound, and ended without being served."""
    failed_at: float = 0.0
    unhashable: str = ""
    """A digest of the model for which the binder computed another instance ID than we do."""
    deaths: int = 0
    """How many of its sleepers have died one after another, with no start between."""
    died_at: float = 0.0
    trimmed: bool = False
    """Whether its last deleted launcher was trimmed. Earlier releases cannot read a new `Loss`."""

    @property
    def last_loss(self) -> str | None:
        return "trimmed" if self.trimmed and self.loss is Loss.LAUNCHER_DELETED else self.loss

    def rate(self, now: float) -> float:
        """Returns the model's starts per hour."""
        return self._decayed(now) * math.log(2) / HALF_LIFE * 3600

    def note_start(self, now: float) -> None:
        self.starts, self.last_start = self._decayed(now) + 1, now

    def note_failed_start(self, scheduled_at: float, now: float) -> None:
        """Counts a failed start. Replicas that waited together count once, as in a scale-down."""
        if now > self.failed_at + _LOOP_SECONDS:
            self.failed_starts = 0
        # The API's times are in whole seconds.
        if not self.failed_starts or scheduled_at >= self.failed_at - 1:
            self.failed_starts += 1
        self.failed_at = now

    def note_death(self, asleep_since: float, now: float) -> None:
        """Counts a sleeper that died. Those that slept at the same time count once."""
        if now > self.died_at + _DEATHS_FORGOTTEN_SECONDS:
            self.deaths = 0
        if not self.deaths or asleep_since >= int(self.died_at):
            self.deaths, self.died_at = self.deaths + 1, now

    def is_crash_looping(self, now: float) -> bool:
        return self.failed_starts >= _LOOP_STARTS and now < self.failed_at + _LOOP_SECONDS

    def _decayed(self, now: float) -> float:
        return self.starts * math.pow(2, min(self.last_start - now, 0) / HALF_LIFE)
