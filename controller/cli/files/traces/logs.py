"""Finds the controller's lines about starts, in its own log or in an export of a log store."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from controller.cli.errors import warn
from controller.cli.files.traces.values import Row, read_count, read_time
from controller.model.fields import InvalidError, Json, as_text
from controller.reporting.starts import ENDED, STARTED

_PAYLOAD = "jsonPayload."
_OBJECT = re.compile(r'\{\s*"')


def starts(text: str) -> Iterator[Row]:
    events, place = [], "the log"
    try:
        for place, record in _records(text):
            entries = list(_entries(record, None))
            if not entries:
                raise InvalidError("it is not of --log-format=json, or its export is cut short")
            events += [_event(place, entry) for entry in entries]
    except (InvalidError, RecursionError, csv.Error) as error:
        raise InvalidError(f"{place}: {error}") from None
    events.sort(key=lambda each: each[0].time)
    started = {pod for _, event, pod in events if event == STARTED}
    if unmatched := {pod for _, _, pod in events} - started:
        warn(f"leaving out the requesters whose start is not in the log: {len(unmatched)}")
    running: dict[str, Row] = {}
    for row, event, pod in events:
        if event == STARTED:
            running.setdefault(pod, row)
        elif start := running.pop(pod, None):
            yield start._replace(duration=row.time - start.time)
    yield from (x._replace(duration=events[-1][0].time - x.time) for x in running.values())


def _event(place: str, entry: Json) -> tuple[Row, str, str]:
    time = read_time(as_text(entry["timestamp"], "timestamp"), "timestamp")[0]
    model = f"{entry['pod'].partition('/')[0]}/{as_text(entry.get('model'), 'model')}"
    gpus = read_count(str(entry["gpus"]), "gpus", 1, 99) if entry.get("gpus") else 0
    return Row(place, time, model, 0, gpus), entry["event"], entry["pod"]


def _records(text: str) -> Iterator[tuple[str, Any]]:
    """Yields what has one of our lines in it: a whole JSON file, rows of a CSV, or lines."""
    with suppress(ValueError):
        whole = json.loads(text)
        for number, each in enumerate(whole if isinstance(whole, list) else [whole], start=1):
            if _mentions_ours(str(each)):
                yield f"entry {number}", each
        return
    lines = io.StringIO(text, newline="")
    if '""event""' in text or f"{_PAYLOAD}event" in text.partition("\n")[0]:
        for row in (reader := csv.DictReader(lines)):
            if _mentions_ours(str(row)):
                fields = {str(name).removeprefix(_PAYLOAD): cell for name, cell in row.items()}
                yield f"row {reader.line_num}", fields
    else:
        yield from ((f"line {n}", x) for n, x in enumerate(lines, start=1) if _mentions_ours(x))


def _mentions_ours(text: str) -> bool:
    return STARTED in text or ENDED in text


def _entries(value: Any, timestamp: object) -> Iterator[Json]:
    """Finds our entries at any depth, as objects or as text. Cloud Logging moves their time out."""
    if isinstance(value, str) and _mentions_ours(value):
        # `kubectl logs` and logcli put a Pod's name, a time or labels before the line.
        for match in islice(_OBJECT.finditer(value), 3):
            with suppress(ValueError):
                decoded = json.JSONDecoder().raw_decode(value, match.start())[0]
                if _mentions_ours(str(decoded)):
                    yield from _entries(decoded, timestamp)
                    return
    elif isinstance(value, dict):
        timestamp = value.get("timestamp") or timestamp
        # Loki's labels may repeat the entry's fields, but their `pod` is the controller's.
        pod = value.get("pod")
        if value.get("event") in (STARTED, ENDED) and isinstance(pod, str) and "/" in pod:
            yield value | {"timestamp": timestamp}
        else:
            yield from _entries(list(value.values()), timestamp)
    elif isinstance(value, list):
        for each in value:
            yield from _entries(each, timestamp)
