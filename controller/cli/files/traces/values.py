"""Reads a trace's times, durations and counts. What has two readings is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
from dateutil import parser
from pytimeparse.timeparse import timeparse

from controller.model.duration import parse_duration
from controller.model.fields import invalid

LONGEST = 366 * 86400.0
UNITS = {
    word: seconds
    for seconds, words in (
        (1e-9, "ns nanos nanoseconds"),
        (1e-6, "us µs micros microseconds"),
        (1e-3, "ms msec millis milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for word in words.split()
}
_NUMBER = re.compile(r"\d{1,19}([.,]\d{1,20})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
# For durations only: an exponent has cost a Unix time its last digits.
_SPREADSHEET_NUMBER = re.compile(r"\d(\.\d+)?[eE][-+]?\d+|\d{1,3}(,\d{3})+\.\d+", re.ASCII)
_LATEST = 1e10  # The year 2286
_DEFAULTS = datetime.fromisoformat("2000-01-01"), datetime.fromisoformat("2004-03-03")


class Row(NamedTuple):
    place: str
    time: float
    model: str
    """Its name, which may follow its namespace and a slash."""
    duration: float
    gpus: int = 0


def read_time(text: str, column: str = "time", unit: float | None = None) -> tuple[float, bool]:
    """Returns a Unix time, and whether the text fixes its zone. Without one, UTC is assumed."""
    if (number := _number(text, column)) is not None:
        # Since 2001, Unix time has had 10 digits in seconds, 13 in milliseconds, and so on.
        finer = (each for each in (1e-3, 1e-6, 1e-9) if 1e9 <= number * each < _LATEST)
        seconds, is_absolute = number * (unit or next(finer, 1)), True
    else:
        moment = _moment(text, column)
        is_absolute = moment.tzinfo is not None
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 <= seconds < _LATEST:
        raise invalid(column, text, "is not between the years 1970 and 2286")
    return seconds, is_absolute


def _moment(text: str, column: str) -> datetime:
    # dateutil takes GMT+1 for an hour behind, as POSIX does and people do not.
    plain = re.sub(r" ?(UTC|GMT)(?=[+-]\d)|(?<=[+-]\d{4}) [A-Z]+$", "", text[:100].upper())
    with suppress(ValueError):
        return datetime.fromisoformat(plain)
    with suppress(ValueError, OverflowError):
        # Both defaults, and both orders, must agree. After the year, the month always comes first.
        is_open = not re.match(r"\d{4}", plain)
        one, other = (
            parser.parse(plain, default=default, tzinfos=_zone, dayfirst=flip, yearfirst=flip)
            for default, flip in ((_DEFAULTS[0], False), (_DEFAULTS[1], is_open))
        )
        if one == other and len(text) <= 100:
            return one
    raise invalid(
        column,
        text,
        "is not ISO 8601, as 2026-03-01T09:30:00Z, nor Unix time, nor a date with only one reading",
    )


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may be one of several zones")
    return offset


def read_duration(text: str, column: str, unit: float | None) -> float:
    amount = text.rstrip("abcdefghijklmnopqrstuvwxyzµ")
    own_unit = UNITS.get(text[len(amount) :]) if amount != text else unit or 1
    if re.fullmatch(r"\d*:\d+([.,]\d+)?", text):
        raise invalid(column, text, "may be hours or minutes; write it as 00:05:00")
    if own_unit and _SPREADSHEET_NUMBER.fullmatch(amount.strip()):
        seconds: float | None = float(amount.replace(",", "")) * own_unit
    elif own_unit and (number := _number(amount.strip(), column)) is not None:
        seconds = number * own_unit
    else:
        seconds = _spelled(text) if len(text) <= 64 else None
    if seconds is None or not 0 <= seconds <= LONGEST:
        expected = "seconds, or a duration as 1h30m, 5 mins or 00:05:00, of up to a year"
        raise invalid(column, text, f"is not {expected}")
    return seconds


def _spelled(text: str) -> float | None:
    with suppress(ValueError):
        return parse_duration(text)
    with suppress(msgspec.ValidationError):
        return msgspec.convert(text, timedelta).total_seconds()
    with suppress(ValueError):
        return timeparse(text)
    return None


def read_count(text: str, column: str, least: int, most: int) -> int:
    # 1.000 and 1,000 may be a thousand.
    match = re.fullmatch(r"(\d{1,9})([.,](?!000$)0+)?", text, re.ASCII)
    if not (match and least <= int(match[1]) <= most):
        raise invalid(column, text, f"is not a whole number from {least} to {most}")
    return int(match[1])


def _number(text: str, column: str) -> float | None:
    if _GROUPED.fullmatch(text):
        raise invalid(column, text, "may have a decimal comma or a thousands separator")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
