"""The field table of Go's Pod types. `scripts/generate_layout.py` writes it."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Field(NamedTuple):
    name: str
    type: str
    """As Go spells it: `*T`, `[]T`, `map[string]T`, a scalar, or the name of a struct."""
    tags: str


LIST = "[]"
MAP = "map[string]"
POINTER = "*"


@cache
def structs() -> dict[str, tuple[Field, ...]]:
    table = json.loads(files("controller.launcher").joinpath("pod-layout.json").read_bytes())
    return {name: tuple(Field(*field) for field in fields) for name, fields in table.items()}
