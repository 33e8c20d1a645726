"""Cron lines, read as a CronJob's are.

Python's cron libraries follow Debian's cron, which joins the two day fields and treats a change of
the clocks otherwise than robfig/cron, which Kubernetes uses.
"""

import re
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from msgspec import Struct

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_RANGE = re.compile(r"(?:[*?]|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_STAR = re.compile(r"(?:^|,)[*?](?:/0*1)?(?:,|$)")
# Eight years may pass without a 29 February.
_MOST_DAYS_APART = 8 * 366

_zones = cache(available_timezones)


class Cron(Struct, frozen=True):
    """It fires whenever the zone's clocks show a time that matches.

    So a time that they skip does not fire, and one that they repeat fires twice.
    """

    zone: str
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    days: tuple[int, ...]
    months: tuple[int, ...]
    weekdays: tuple[int, ...]
    either_day: bool
    """Neither day field is `*`, so a match of one of them is enough."""

    def latest(self, now: float) -> float | None:
        """Returns the last time that it fired, which may be now."""
        return self._nearest(now, forward=False)

    def following(self, now: float) -> float | None:
        """Returns the first time that it fires after now."""
        return self._nearest(now, forward=True)

    def _nearest(self, now: float, *, forward: bool) -> float | None:
        day = datetime.fromtimestamp(now, ZoneInfo(self.zone)).date()
        step = timedelta(days=1 if forward else -1)
        for _ in range(_MOST_DAYS_APART):
            if times := [each for each in self._times_on(day) if (each > now) == forward]:
                return min(times) if forward else max(times)
            day += step
        return None

    def _times_on(self, day: date) -> list[float]:
        if day.month not in self.months:
            return []
        matches = (day.day in self.days, day.isoweekday() % 7 in self.weekdays)
        if not (any(matches) if self.either_day else all(matches)):
            return []
        zone, midnight = ZoneInfo(self.zone), datetime.combine(day, time(), UTC).timestamp()
        shown = [midnight + 3600 * hour + 60 * each for hour in self.hours for each in self.minutes]
        ends = (datetime.combine(day, each, zone) for each in (time(), time(23, 59, fold=1)))
        offsets = set(map(_offset, ends))
        if len(offsets) == 1:
            return [each - offset for offset in offsets for each in shown]
        return [
            each - offset
            for offset in offsets
            for each in shown
            if _offset(datetime.fromtimestamp(each - offset, zone)) == offset
        ]


def parse_cron(text: str) -> Cron:
    """Raises ValueError, also for a line that never fires."""
    words, zone = text.split(), "UTC"
    if words and words[0].startswith(("CRON_TZ=", "TZ=")):
        zone = words.pop(0).partition("=")[2]
    # ZoneInfo would take any other text for a path, or for a module to import.
    if len(text) > 500 or (zone != "UTC" and zone not in _zones()):
        raise ValueError
    line = " ".join(words)
    minutes, hours, days, months, weekdays = _SHORTHANDS.get(line, line).split()
    cron = Cron(
        zone,
        _field(minutes, 0, 59),
        _field(hours, 0, 23),
        _field(days, 1, 31),
        _field(months, 1, 12, _MONTHS),
        # A CronJob refuses 7, which every other cron takes for Sunday.
        tuple(each % 7 for each in _field(weekdays, 0, 6, _WEEKDAYS, also=7)),
        either_day=not (_STAR.search(days) or _STAR.search(weekdays)),
    )
    if cron.following(0) is None:
        raise ValueError
    return cron


def _field(
    text: str, least: int, most: int, names: tuple[str, ...] = (), also: int = 0
) -> tuple[int, ...]:
    """Returns the values that a field lists. `also` is allowed only where it is written out."""

    def number(word: str) -> int:
        if word in names:
            return least + names.index(word)
        if not (word.isdigit() and least <= int(word) <= max(most, also)):
            raise ValueError
        return int(word)

    values: set[int] = set()
    for part in filter(None, text.lower().split(",")):
        if not (found := _RANGE.fullmatch(part)):
            raise ValueError
        first = number(found["first"]) if found["first"] else least
        if found["last"]:
            last = number(found["last"])
        else:
            last = first if found["first"] and not found["step"] else max(most, first)
        if first > last:
            raise ValueError
        values.update(range(first, last + 1, int(found["step"] or 1)))
    if not values:
        raise ValueError
    return tuple(sorted(values))


def _offset(moment: datetime) -> float:
    return (moment.utcoffset() or timedelta()).total_seconds()
