"""Recurring windows of time, each given by a cron line and a duration."""

import math
from functools import lru_cache

from msgspec import Struct

from controller.model import annotations as syntax
from controller.model import names
from controller.model.annotations import OptionReader, Syntax
from controller.model.cron import Cron, parse_cron


class Schedule(Struct, frozen=True):
    cron: Cron
    seconds: float

    def is_open(self, now: float) -> bool:
        return now < self._starts_around(now)[0] + self.seconds

    def next_change(self, now: float) -> float:
        """Returns when to look again. Windows may overlap, so nothing need have changed by then."""
        latest, following = self._starts_around(now)
        return latest + self.seconds if now < latest + self.seconds else following

    def _starts_around(self, now: float) -> tuple[float, float]:
        return _starts_around(self.cron, int(now // 60) * 60)


def read_schedule(reader: OptionReader) -> Schedule | None:
    """Returns None if there is none, or if it is invalid. The reader then has the error."""
    line = reader.read(names.SCHEDULE, _CRON)
    seconds = reader.read(names.DURATION, _LENGTH)
    reader.require_together(names.SCHEDULE, names.DURATION)
    return Schedule(line, seconds) if line and seconds else None


@lru_cache(maxsize=4096)
def _starts_around(cron: Cron, minute: int) -> tuple[float, float]:
    """Returns the last start in or before that minute, and the first one after it."""
    latest, following = cron.latest(minute), cron.following(minute)
    # The clocks may skip every start for years. Then look again in a year.
    return -math.inf if latest is None else latest, following or minute + 365 * 86400


def _length(text: str) -> float:
    if (seconds := syntax.DURATION.parse(text)) < 1:
        raise ValueError
    return seconds


_CRON = Syntax(
    parse_cron, 'a cron line of five fields, such as "CRON_TZ=Europe/Berlin 30 7 * * 1-5"'
)
_LENGTH = Syntax(_length, 'a duration of a second or more, such as "10h"')
