"""Recurring windows of time, each given by a cron line and a duration."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from msgspec import Struct

from controller.model import annotations as syntax
from controller.model import names
from controller.model.annotations import OptionReader, Syntax

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Schedule(Struct, frozen=True):
    cron: str
    zone: str
    seconds: float

    def is_open(self, now: float) -> bool:
        return now < self._starts_around(now)[0] + self.seconds

    def next_change(self, now: float) -> float:
        """Returns when to look again. Windows may overlap, so nothing need have changed by then."""
        latest, following = self._starts_around(now)
        return latest + self.seconds if now < latest + self.seconds else following

    def _starts_around(self, now: float) -> tuple[float, float]:
        return _starts_around(self.cron, self.zone, int(now // 60) * 60)


def read_schedule(reader: OptionReader) -> Schedule | None:
    """Returns None if there is none, or if it is invalid. The reader then has the error."""
    line = reader.read(names.SCHEDULE, _CRON)
    seconds = reader.read(names.DURATION, _LENGTH)
    reader.require_together(names.SCHEDULE, names.DURATION)
    return Schedule(*line, seconds) if line and seconds else None


@lru_cache(maxsize=4096)
def _starts_around(cron: str, zone: str, minute: int) -> tuple[float, float]:
    """Returns the last start in or before that minute, and the first one after it."""
    moment = datetime.fromtimestamp(minute + 30, ZoneInfo(zone))
    latest = next(CronSim(cron, moment, reverse=True), None)
    following = next(CronSim(cron, moment), None)
    # No start for decades ahead: look again in a year.
    after = following.timestamp() if following else minute + 365 * 86400
    return latest.timestamp() if latest else float("-inf"), max(after, minute + 60)


def _cron(text: str) -> tuple[str, str]:
    words, zone = text.split(), "UTC"
    if words and words[0].startswith(("CRON_TZ=", "TZ=")):
        zone = words.pop(0).partition("=")[2]
    cron = _SHORTHANDS.get(" ".join(words), " ".join(words))
    if len(text) > 500 or len(cron.split()) != 5:
        raise ValueError
    try:
        CronSim(cron, datetime.fromtimestamp(0, ZoneInfo(zone)))
    except (CronSimError, ZoneInfoNotFoundError, OSError):
        raise ValueError from None
    return cron, zone


def _length(text: str) -> float:
    if (seconds := syntax.DURATION.parse(text)) < 1:
        raise ValueError
    return seconds


_CRON = Syntax(_cron, 'a cron line of five fields, such as "CRON_TZ=Europe/Berlin 30 7 * * 1-5"')
_LENGTH = Syntax(_length, 'a duration of a second or more, such as "10h"')
