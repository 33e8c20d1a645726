"""Reads a trace of starts: a CSV as people save it, or the controller's own log."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from controller.cli.files.documents import label_of, read_text
from controller.model.duration import parse_duration
from controller.model.fields import InvalidError, invalid
from controller.reporting.starts import ENDED, STARTED

MOST_STARTS = 200_000
_COLUMNS = ("time", "model", "duration")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_NUMBER = re.compile(r"\d{1,19}([.,]\d{1,12})?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
# The year 2286 in seconds, and 1970 in milliseconds.
_LATEST = 1e10
_LONGEST = 366 * 86400.0


class Row(NamedTuple):
    place: str
    time: float
    model: str
    """Its name, which may follow its namespace and a slash."""
    duration: float
    gpus: int = 0


class _Line(Struct):
    event: str = ""
    timestamp: str = ""
    pod: str = ""
    model: str = ""
    gpus: str = ""


def read_trace(name: str) -> list[Row]:
    """Returns the starts in order. Raises InvalidError."""
    text = read_text(name)
    try:
        rows = list(islice((_log if STARTED in text else _table)(text), MOST_STARTS + 1))
        if len(rows) > MOST_STARTS:
            raise InvalidError(f"it has more than {MOST_STARTS:,} starts; split it")
        if not rows:
            raise InvalidError("it has no starts")
        rows.sort(key=lambda each: each.time)
        if rows[-1].time - rows[0].time > _LONGEST:
            raise InvalidError(f"{rows[0].place} and {rows[-1].place} are more than a year apart")
    except InvalidError as error:
        raise InvalidError(f"{label_of(name)}: {error}") from None
    return rows


def _table(text: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="").readlines()
    above, separator, header = _header(lines)
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    zoned: bool | None = None
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            place = f"row {above + 1 + reader.line_num}"
            if not any(cells) or [each.lower() for each in cells] == header:
                continue
            if any(cells[len(header) :]):
                raise InvalidError(f"it has more cells than the header; quote any {separator!r}")
            given = dict(zip(header, cells, strict=False))
            if missing := [each for each in _COLUMNS if not given.get(each)]:
                raise InvalidError(f"its {missing[0]} is empty")
            time, has_zone = _time(given["time"])
            if zoned is not None and zoned != has_zone:
                raise InvalidError("some times have a zone and some have none; give each one")
            zoned, gpus = has_zone, _gpus(given.get("gpus", ""))
            yield Row(place, time, given["model"], _duration(given["duration"]), gpus)
    except (InvalidError, csv.Error) as error:
        raise InvalidError(f"row {above + 1 + reader.line_num}: {error}") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the number of lines above it, its separator, and its names."""
    for above, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            header = [cell.strip().strip('"').strip().lower() for cell in line.split(separator)]
            if twice := [x for x in (*_COLUMNS, "gpus") if header.count(x) > 1]:
                raise InvalidError(f"row {above + 1}: the column {twice[0]} appears twice")
            if {*_COLUMNS} <= {*header}:
                return above, separator, header
    raise InvalidError(
        f"none of its first {_HEADER_WITHIN} rows is a header with the columns time, model and "
        f'duration, and it is no log of the controller with the line "{STARTED}"'
    )


def _number(text: str, column: str) -> float | None:
    if _GROUPED.fullmatch(text):
        raise invalid(column, text, "may have a decimal comma or a thousands separator")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _time(text: str) -> tuple[float, bool]:
    """Also returns whether the time is absolute. One without a zone is taken for UTC."""
    if (seconds := _number(text, "time")) is not None:
        if seconds >= _LATEST:
            raise invalid("time", text, "is too large for Unix seconds; is it in milliseconds?")
        return seconds, True
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise invalid(
            "time", text, "is not ISO 8601, as 2026-03-01T09:30:00Z, or Unix seconds"
        ) from None
    if not 0 <= seconds < _LATEST:
        raise invalid("time", text, "is not between the years 1970 and 2286")
    return seconds, moment.tzinfo is not None or text.upper().endswith("UTC")


def _duration(text: str) -> float:
    seconds = _number(text, "duration")
    with suppress(ValueError):
        seconds = parse_duration(text) if seconds is None else seconds
    if seconds is None or not 0 <= seconds <= _LONGEST:
        raise invalid("duration", text, "is not seconds or a duration as 1h30m, of up to a year")
    return seconds


def _gpus(text: str) -> int:
    if text and not re.fullmatch(r"[1-9]\d?(\.0+)?", text, re.ASCII):
        raise invalid("gpus", text, "is not a whole number from 1 to 99")
    return int(float(text or 0))


def _log(text: str) -> Iterator[Row]:
    """`kubectl logs` may put a Pod's name or a time before each line."""
    events = []
    for number, line in enumerate(text.splitlines(), start=1):
        if STARTED in line or ENDED in line:
            try:
                entry = msgspec.json.decode(line[line.find("{") :], type=_Line)
                time = _time(entry.timestamp)[0]
                model = f"{entry.pod.partition('/')[0]}/{entry.model}"
                events.append((Row(f"line {number}", time, model, 0, _gpus(entry.gpus)), entry))
            except (msgspec.DecodeError, RecursionError, InvalidError) as error:
                raise InvalidError(f"line {number} is not of --log-format=json: {error}") from None
    events.sort(key=lambda each: each[0].time)
    running: dict[str, Row] = {}
    for row, entry in events:
        if entry.event == STARTED:
            running.setdefault(entry.pod, row)
        elif entry.event == ENDED and (start := running.pop(entry.pod, None)):
            yield start._replace(duration=row.time - start.time)
    yield from (x._replace(duration=events[-1][0].time - x.time) for x in running.values())
