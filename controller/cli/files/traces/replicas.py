"""Derives starts from replica counts: Prometheus's JSON of a range query, or Grafana's CSV."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise, zip_longest
from statistics import median
from typing import NamedTuple

import msgspec

from controller.cli.errors import warn
from controller.cli.files.traces.tables import SPELLINGS, Table
from controller.cli.files.traces.values import Row, read_count, read_time
from controller.model.duration import format_time
from controller.model.fields import InvalidError, show

_MOST_REPLICAS = 10_000
_NO_SAMPLE = ("", "null", "undefined")
_LABEL = re.compile(r'\b(\w+)="([^"]*)"')


class Sample(NamedTuple):
    place: str
    time: float
    model: str
    replicas: int


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _Data(msgspec.Struct):
    result: list[_Series]


class _Reply(msgspec.Struct):
    data: _Data | None = None
    error: str = "it has no data"


def from_prometheus(text: str, label: str | None) -> Iterator[Sample]:
    try:
        reply = msgspec.json.decode(text, type=_Reply | list[_Series])
        if isinstance(reply, _Reply):
            if not reply.data:
                raise InvalidError(show(reply.error))
            reply = reply.data.result
    except (msgspec.DecodeError, RecursionError, InvalidError) as error:
        raise InvalidError(
            "it is neither a log with a requester's start, nor Prometheus's answer to a range "
            f"query (/api/v1/query_range): {error}"
        ) from None
    for number, series in enumerate(reply, start=1):
        try:
            model = _model_of(series.metric, label)
            for time, value in series.values:
                at = read_time(str(time))[0]
                count = read_count(value, f"at {time:.0f}", 0, _MOST_REPLICAS)
                yield Sample(f"series {number}", at, model, count)
        except InvalidError as error:
            raise InvalidError(f"series {number}: {error}") from None


def from_table(table: Table) -> Iterator[Sample]:
    """Reads a column for each model, or a column of models and one of counts."""
    if "model" in table.columns:
        models = {table.columns["replicas"]: ""}
    else:
        models = {
            index: _model_of(dict(labels), table.label)
            if (labels := _LABEL.findall(name))
            else name
            for index, name in enumerate(table.header)
            if name and index != table.columns["time"]
        }

    def samples(place: str, cells: list[str]) -> list[Sample]:
        time = table.time(cells)
        try:
            counts = {
                index: read_count(cell, show(table.header[index]), 0, _MOST_REPLICAS)
                for index, cell in enumerate(cells)
                if index in models and cell not in _NO_SAMPLE
            }
        except InvalidError as error:
            hint = "if these are not counts of replicas, give --trace-columns model=NAME"
            raise InvalidError(f"{error}; {hint},duration=NAME") from None
        return [Sample(place, time, models[x] or table.model(cells), counts[x]) for x in counts]

    return (sample for row in table.read(samples) for sample in row)


def _model_of(labels: dict[str, str], named: str | None) -> str:
    others = {x: value for x, value in labels.items() if x not in ("namespace", "__name__")}
    usual = [x for word in SPELLINGS["model"].split() for x in others if x.replace("_", "") == word]
    choices = [named] if named else usual[:1] or list(others)
    if len(choices) != 1 or choices[0] not in labels:
        raise InvalidError(
            f"which of the labels {show(', '.join(labels))} names the model? "
            "Give --trace-columns model=LABEL"
        )
    return f"{labels.get('namespace', '')}/{labels[choices[0]]}".removeprefix("/")


def starts(samples: Iterable[Sample]) -> Iterator[Row]:
    """Starts a replica when a count rises. When it falls, the newest ends, as in a ReplicaSet."""
    by_model: dict[str, dict[float, Sample]] = defaultdict(dict)
    for sample in samples:
        if by_model[sample.model].setdefault(sample.time, sample).replicas != sample.replicas:
            raise InvalidError(
                f"{sample.place}: {show(sample.model)} has two counts at "
                f"{format_time(sample.time)}; export one series for each model, with times in UTC"
            )
    times = sorted({time for series in by_model.values() for time in series})
    if len(times) == 1:
        raise InvalidError("its replica counts are all of one moment; export a range of time")
    steps = [later - time for time, later in pairwise(times)] or [0.0]
    if median(steps) > 1.5 * (step := min(steps)):
        raise InvalidError("its replica counts are not at a regular step, as a range query's are")
    for series in by_model.values():
        running: list[Sample] = []
        for sample in _with_zeros([series[time] for time in sorted(series)], step):
            while len(running) > sample.replicas:
                start = running.pop()
                yield Row(start.place, start.time, start.model, sample.time - start.time)
            running += [sample] * (sample.replicas - len(running))


def _with_zeros(series: list[Sample], step: float) -> Iterator[Sample]:
    """Ends the replicas where samples stop. Prometheus has none for what does not exist."""
    gaps = []
    for sample, following in zip_longest(series, series[1:]):
        yield sample
        if not following or following.time - sample.time > 1.5 * step:
            yield sample._replace(time=sample.time + step, replicas=0)
            if following and following.replicas and sample.replicas:
                gaps.append(sample)
    if gaps:
        warn(
            f"{show(gaps[0].model)} has gaps in its samples, which count as no replicas: "
            f"{len(gaps)}, the first after {format_time(gaps[0].time)}"
        )
