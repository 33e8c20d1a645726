"""Tells a table of requests from one of starts, and derives starts from it."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from statistics import median

from controller.cli.files.traces.tables import Table
from controller.cli.files.traces.values import Row
from controller.model.duration import format_duration
from controller.model.fields import InvalidError, show

_MOST_REQUESTS = 1_000_000
_FEWEST_ROWS, _SAMPLED_ROWS = 10, 10_000
_SHORTEST_LIFE = 30.0
_REQUEST_COLUMN = re.compile(r"tokens|request.?id|ttft", re.I)


def starts(table: Table, idle_timeout: float | None) -> Iterator[Row]:
    """Returns the rows themselves, unless a timeout says that they are requests."""
    rows = table.rows()
    if idle_timeout:
        return _scale_from_zero(list(islice(rows, _MOST_REQUESTS + 1)), idle_timeout)
    sample = list(islice(rows, _SAMPLED_ROWS))
    telling = next(filter(_REQUEST_COLUMN.search, table.header), None)
    usual = median(x.duration for x in sample) if len(sample) >= _FEWEST_ROWS else _SHORTEST_LIFE
    otherwise = "If each row is a replica's start, give --idle-timeout=0s"
    if not table.has_durations:
        sign = "it does not have all of the columns time, model and duration"
        otherwise = "If it has a duration or an end, give --trace-columns duration=NAME or end=NAME"
    elif idle_timeout is None and telling:
        sign = f"it has the column {show(telling)}"
    elif idle_timeout is None and usual < _SHORTEST_LIFE:
        sign = f"half of its rows last {format_duration(round(usual, 3))} or less"
    else:
        return chain(sample, rows)
    raise InvalidError(
        f"it seems to have a row for each request, not for each start of a replica: {sign}. "
        "With --idle-timeout=5m, a model starts at a request and stops after 5 minutes without "
        f"one. {otherwise}"
    )


def _scale_from_zero(requests: list[Row], idle_timeout: float) -> Iterator[Row]:
    """Runs one replica of a model from a request until it has been idle for the timeout."""
    if len(requests) > _MOST_REQUESTS:
        raise InvalidError(f"it has more than {_MOST_REQUESTS:,} requests; split it")
    running: dict[str, Row] = {}
    for request in sorted(requests, key=lambda each: each.time):
        start = running.get(model := request.model.lower())
        if start and request.time > start.time + start.duration:
            yield start
            start = None
        start = start or request
        needed = request.time - start.time + request.duration + idle_timeout
        running[model] = start._replace(duration=max(start.duration, needed))
    yield from running.values()
