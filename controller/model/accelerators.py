"""Which resource names are accelerators, how they count, and what a launcher does with a claim."""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files
from typing import Annotated, Literal

import msgspec

from controller.model.fields import InvalidError, invalid
from controller.model.names import is_qualified_name
from controller.model.quantity import UNIT

CLASS_PREFIX = "accelerator.fma.llm-d.ai/"


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    resource: Annotated[str, msgspec.Meta(min_length=1)]
    """A resource name, in which `*` matches anything."""
    kind: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-\w]*[a-z0-9])?$")] = msgspec.field(
        name="class"
    )
    devices: str = ""
    """Rows with the same value name the same hardware: the largest counts, not their sum."""
    counts: Literal["devices", "presence", "nothing"] = "devices"
    claim: Literal["zero", "remove", "keep", "ignore"] = "keep"


class Accelerators:
    """The first row that matches a name decides, and the user's rows come first."""

    def __init__(self, extra: Iterable[Row] = ()) -> None:
        self.extra_rows = tuple(extra)
        self.rows = (*self.extra_rows, *_built_in_rows())
        self.classes = sorted({row.kind for row in self.rows})
        self.row_for = lru_cache(maxsize=1024)(self._row_for)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles it without its cache, for the worker processes of `simulate`."""
        return Accelerators, (self.extra_rows,)

    def _row_for(self, resource: str) -> Row | None:
        return next((row for row in self.rows if fnmatchcase(resource, row.resource)), None)

    def class_amounts(self, allocatable: Mapping[str, int]) -> dict[str, int]:
        """A node's device count in every class, under the names that policies use."""
        by_row: Counter[Row] = Counter()
        for resource, amount in allocatable.items():
            row = self.row_for(resource)
            if row and amount > 0 and row.counts != "nothing":
                by_row[row] += amount if row.counts == "devices" else UNIT
        by_hardware: dict[tuple[str, str], int] = {}
        for row, amount in by_row.items():
            hardware = (row.kind, row.devices or row.resource)
            by_hardware[hardware] = max(amount, by_hardware.get(hardware, 0))
        amounts = dict.fromkeys((CLASS_PREFIX + kind for kind in self.classes), 0)
        for (kind, _), amount in by_hardware.items():
            amounts[CLASS_PREFIX + kind] += amount
        return amounts

    def check_name(self, name: str, path: str) -> str:
        """A resource name or accelerator class, as a policy may write it."""
        if name.startswith(CLASS_PREFIX) and name.removeprefix(CLASS_PREFIX) not in self.classes:
            known = ", ".join(self.classes)
            raise invalid(path, name, f"is not an accelerator class; the known ones are {known}")
        if not is_qualified_name(name):
            raise invalid(path, name, 'is not a resource name such as "nvidia.com/gpu"')
        return name


def parse_rows(document: object) -> tuple[Row, ...]:
    try:
        return msgspec.convert(document, tuple[Row, ...])
    except msgspec.ValidationError as error:
        raise InvalidError(str(error)) from None


@cache
def _built_in_rows() -> tuple[Row, ...]:
    table = files("controller.model").joinpath("accelerators.json").read_bytes()
    return parse_rows(msgspec.json.decode(table))
