"""Typed reads of untrusted JSON. Every fault names its field and shows its value."""

import json
from typing import Any

Json = dict[str, Any]

_SHOWN_CHARACTERS = 80


class InvalidError(ValueError):
    """Input that cannot be used. The message is written for the person who supplied it."""


def show(value: object) -> str:
    """A value as it appears in messages: quoted, escaped and of bounded length."""
    if isinstance(value, dict):
        return "a map"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        return json.dumps(value[:_SHOWN_CHARACTERS]) + "..."
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    return json.dumps(value, default=str)


def invalid(path: str, value: object, problem: str) -> InvalidError:
    return InvalidError(f"{path}: {show(value)} {problem}")


def as_map(value: object, path: str) -> Json:
    """A missing map reads as an empty one, as it does in Go."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise invalid(path, value, "is not a map")
    return value


def as_list(value: object, path: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise invalid(path, value, "is not a list")
    return value


def as_text(value: object, path: str) -> str:
    if isinstance(value, str):
        return value
    hint = "; put it in quotes" if isinstance(value, int | float) else ""
    raise invalid(path, required(value, path), "is not a string" + hint)


def as_integer(value: object, path: str) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise invalid(path, required(value, path), "is not a whole number")
    return value


def required(value: object, path: str) -> object:
    if value is None:
        raise InvalidError(f"{path}: is required")
    return value


def refuse_unknown(fields: Json, path: str, *known: str) -> None:
    """For files. The API server drops unknown fields before we see them."""
    for name in fields:
        if name not in known:
            raise invalid(path, name, f"is not a field here; use {', '.join(known)}")


def printable(text: str) -> str:
    """Text from the cluster or a file, with nothing left that a terminal would act on."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
