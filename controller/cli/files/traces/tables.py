"""Finds the header and the columns of a CSV as people save it, and reads its rows."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TypeVar

from controller.cli.files.traces.values import UNITS, Row, read_count, read_duration, read_time
from controller.model.fields import InvalidError, invalid, show
from controller.reporting.starts import STARTED

SPELLINGS = {
    "time": "time timestamp ts date datetime start starttime started startedat begin createdat "
    "arrival arrivaltime",
    "model": "model modelname modelid inferenceserverconfig isc deployment",
    "duration": "duration elapsed elapsedtime runtime lifetime",
    "end": "end endtime ended endedat stop stoptime finish finishtime finished finishedat",
    "gpus": "gpus gpucount numgpus",
    "replicas": "replicas value",
    "namespace": "namespace",
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
# The years 2015 to 2050, as a spreadsheet counts days.
_SPREADSHEET_DAYS = re.compile(r"(4[2-9]|5[0-4])\d{3}[.,]\d{4,}")
_FINE_TIME = re.compile(r"\d{13}")
T = TypeVar("T")


class Table:
    def __init__(self, text: str, named: Mapping[str, str]) -> None:
        self._text = text
        self._above, self._separator, self.header = _header(text, named)
        self.columns: dict[str, int] = {}
        for role, found in _candidates(self.header, named).items():
            if len(found) > 1:
                first, second = (show(self.header[each]) for each in found[:2])
                raise InvalidError(
                    f"row {self._above + 1}: the column {role} appears twice, as {first} and "
                    f"{second}; choose with --trace-columns {role}=NAME"
                )
            self.columns[role] = found[0]
        self.label = named.get("model")
        """In Grafana's names for series, the label that names the model."""
        for role, name in named.items():
            if role not in self.columns and not any(f'{name}="' in x for x in self.header):
                raise InvalidError(f"row {self._above + 1} has no column {show(name)}")
        self._units = {role: _name_and_unit(self.header[x])[1] for role, x in self.columns.items()}
        self.has_durations = bool({"duration", "end"} & self.columns.keys())
        if self.has_durations and "model" not in self.columns:
            raise InvalidError("no column is the model's; name it with --trace-columns model=NAME")
        self.has_counts = not self.has_durations and (
            "replicas" in self.columns or "model" not in self.columns
        )
        self._first_times: dict[str, str] = {}
        self._is_absolute: bool | None = None

    def read(self, convert: Callable[[str, list[str]], T]) -> Iterator[T]:
        """Converts each row that has data, and names the row in any fault."""
        lines, width = islice(_lines(self._text), self._above + 1, None), len(self.header)
        repeated_header = [cell.lower() for cell in self.header]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            for cells in ([cell.strip() for cell in row] for row in reader):
                if any(cells[width:]):
                    problem = f"it has more cells than the header; quote any {self._separator!r}"
                    raise InvalidError(problem)
                if any(cells) and [cell.lower() for cell in cells] != repeated_header:
                    yield convert(f"row {self._above + 1 + reader.line_num}", cells)
        except (InvalidError, csv.Error) as error:
            raise InvalidError(f"row {self._above + 1 + reader.line_num}: {error}") from None

    def rows(self) -> Iterator[Row]:
        return self.read(self._row)

    def optional(self, cells: list[str], role: str) -> str:
        index = self.columns.get(role, len(cells))
        return cells[index] if index < len(cells) else ""

    def cell(self, cells: list[str], role: str) -> str:
        if not (text := self.optional(cells, role)):
            raise InvalidError(f"its {role} is empty")
        # Semicolons come from locales in which a point groups the digits.
        if self._separator == ";" and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise invalid(role, text, "may have a decimal point or a thousands separator")
        return text

    def model(self, cells: list[str]) -> str:
        model = self.cell(cells, "model")
        namespace = self.optional(cells, "namespace")
        return f"{namespace}/{model}" if namespace and "/" not in model else model

    def time(self, cells: list[str], role: str = "time") -> float:
        text, unit = self.cell(cells, role), self._units[role]
        first = self._first_times.setdefault(role, text)
        if bool(_FINE_TIME.match(text)) != bool(_FINE_TIME.match(first)):
            raise invalid(role, text, f"and {show(first)} are not both in milliseconds")
        # Seconds that count from 0 may pass through the same numbers, but do not begin there.
        if not unit and _SPREADSHEET_DAYS.fullmatch(first):
            problem = "may be a spreadsheet's date; format it as one, or call the column time_s"
            raise invalid(role, text, problem)
        time, is_absolute = read_time(text, role, unit)
        if self._is_absolute not in (None, is_absolute):
            raise InvalidError("some times have a zone and some have none; give each one")
        self._is_absolute = is_absolute
        return time

    def _row(self, place: str, cells: list[str]) -> Row:
        time, duration = self.time(cells), 0.0
        if "duration" in self.columns:
            text = self.cell(cells, "duration")
            duration = read_duration(text, "duration", self._units["duration"])
        elif "end" in self.columns and (duration := self.time(cells, "end") - time) < 0:
            raise invalid("end", self.cell(cells, "end"), "is before its start")
        gpus = self.optional(cells, "gpus")
        count = read_count(gpus, "gpus", 1, 99) if gpus else 0
        return Row(place, time, self.model(cells), duration, count)


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


def _header(text: str, named: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """Returns the number of lines above it, its separator, and its names.

    A title may have a column's name in it too, so the row with the most of them is taken.
    """
    best, most = None, (0, 1)
    for above, line in enumerate(islice(_lines(text), _HEADER_WITHIN)):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            found = _candidates(header := [cell.strip() for cell in cells], named)
            rank = len(found), sum(map(bool, header))
            if "time" in found and rank[1] > 1 and rank > most:
                best, most = (above, separator, header), rank
    if not best:
        raise InvalidError(
            f"none of its first {_HEADER_WITHIN} rows is a header with the columns time, model and "
            f'duration, and it is no log of the controller with the line "{STARTED}"; '
            "--trace-columns time=NAME,model=NAME,duration=NAME names other columns"
        )
    return best


def _candidates(header: list[str], named: Mapping[str, str]) -> dict[str, list[int]]:
    """Returns the columns that may play each role. A role's own name beats its other spellings."""
    cells, found = [cell.lower() for cell in header], {}
    taken = {name.lower() for name in named.values()}
    names = ["" if cell.lower() in taken else _name_and_unit(cell)[0] for cell in header]
    for role, spellings in SPELLINGS.items():
        if role in named:
            found[role] = [x for x, cell in enumerate(cells) if cell == named[role].lower()]
        else:
            own = [x for x, cell in enumerate(cells) if cell == role and names[x]]
            found[role] = own or [x for x, name in enumerate(names) if name in spellings.split()]
    if "end" in named and "duration" not in named:
        del found["duration"]
    elif found["duration"]:
        found["end"] = found["end"][:1]  # Neither is read, so there is nothing to choose.
        found["replicas"] = found["replicas"][:1]
    return {role: columns for role, columns in found.items() if columns}


def _name_and_unit(cell: str) -> tuple[str, float | None]:
    """Reads `Elapsed time (ms)`, `elapsedTimeMs` and `elapsed_time_in_ms` alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell.replace("GPUs", "_gpus")).lower()
    words = [word for word in re.findall(r"[^\W_]+", spaced) if word not in ("in", "utc", "unix")]
    unit = UNITS[words.pop()] if len(words) > 1 and words[-1] in UNITS else None
    return "".join(words), unit
