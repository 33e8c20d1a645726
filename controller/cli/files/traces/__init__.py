"""Reads a trace of starts: a CSV, replica counts from Prometheus, or the controller's own log."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from controller.cli.files.documents import label_of, read_text
from controller.cli.files.traces import logs, replicas, requests
from controller.cli.files.traces.tables import Table
from controller.cli.files.traces.values import LONGEST, Row
from controller.model.fields import InvalidError
from controller.reporting.starts import STARTED

MOST_STARTS = 200_000


def read_trace(
    name: str, columns: Mapping[str, str] | None = None, idle_timeout: float | None = None
) -> list[Row]:
    """Returns the starts in order. Raises InvalidError."""
    text = read_text(name)
    try:
        rows = list(islice(_starts(text, columns or {}, idle_timeout), MOST_STARTS + 1))
        if len(rows) > MOST_STARTS:
            raise InvalidError(f"it has more than {MOST_STARTS:,} starts; split it")
        if not rows:
            raise InvalidError("it has no starts")
        rows.sort(key=lambda each: each.time)
        if (longest := max(rows, key=lambda each: each.duration)).duration > LONGEST:
            raise InvalidError(f"the start of {longest.place} lasts for more than a year")
        if rows[-1].time - rows[0].time > LONGEST:
            raise InvalidError(f"{rows[0].place} and {rows[-1].place} are more than a year apart")
    except InvalidError as error:
        raise InvalidError(f"{label_of(name)}: {error}") from None
    return rows


def _starts(text: str, columns: Mapping[str, str], idle_timeout: float | None) -> Iterator[Row]:
    if STARTED in text:
        starts = logs.starts(text)
    elif re.match(r'[\s\[]*\{\s*"', text):
        starts = replicas.starts(replicas.from_prometheus(text, columns.get("model")))
    elif (table := Table(text, columns)).has_counts:
        starts = replicas.starts(replicas.from_table(table))
    else:
        return requests.starts(table, idle_timeout)
    if idle_timeout:
        raise InvalidError("--idle-timeout is for a CSV with a row for each request")
    return starts
