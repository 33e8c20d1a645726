"""What Go's JSON decoder and encoder do to a Pod. The hashes are taken over these bytes."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from controller.launcher.layout import LIST, MAP, POINTER, Field, structs
from controller.model.fields import as_integer, as_list, as_map, as_text, invalid
from controller.model.quantity import parse_quantity

_ZEROS = {"string": "", "bool": False, "int32": 0, "int64": 0, "Quantity": "0", "IntOrString": 0}
_NEVER_EMPTY = ("Quantity", "IntOrString", "Time")
_HTML_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def decode(value: object, go_type: str, path: str) -> Any:
    """A checked copy, without null or unknown fields. Empty maps stay: in Go they are not nil."""
    go_type = go_type.removeprefix(POINTER)
    if go_type.startswith(LIST):
        element = go_type.removeprefix(LIST)
        items = enumerate(as_list(value, path))
        return [decode(item, element, f"{path}[{index}]") for index, item in items]
    if go_type.startswith(MAP):
        element = go_type.removeprefix(MAP)
        return {
            _valid_text(key): decode(item, element, f"{path}[{key}]")
            for key, item in as_map(value, path).items()
        }
    if go_type in structs():
        given = as_map(value, path)
        return {
            field.name: decode(given[field.name], field.type, f"{path}.{field.name}")
            for field in structs()[go_type]
            if given.get(field.name) is not None
        }
    return _ZEROS.get(go_type) if value is None else _decode_scalar(value, go_type, path)


def encode(value: Any, go_type: str) -> Any:
    """A decoded value as Go would write it: in field order, zeros filled in, empties left out."""
    if value is None and go_type.startswith((POINTER, LIST, MAP)):
        return None
    go_type = go_type.removeprefix(POINTER)
    if go_type.startswith(LIST):
        return [encode(item, go_type.removeprefix(LIST)) for item in value]
    if go_type.startswith(MAP):
        return {key: encode(value[key], go_type.removeprefix(MAP)) for key in sorted(value)}
    if go_type in structs():
        given = value or {}
        return {
            field.name: encode(given.get(field.name), field.type)
            for field in structs()[go_type]
            if not _omitted(given.get(field.name), field)
        }
    if value is None:
        return _ZEROS.get(go_type)
    return parse_quantity(value).spelling if go_type == "Quantity" else value


def to_bytes(encoded: object) -> bytes:
    text = json.dumps(encoded, ensure_ascii=False, separators=(",", ":"))
    return text.translate(_HTML_ESCAPES).encode()


def _omitted(value: object, field: Field) -> bool:
    if "omitzero" in field.tags and value is None:
        return True
    if "omitempty" not in field.tags or field.type in structs() or field.type in _NEVER_EMPTY:
        return False
    return value is None if field.type.startswith(POINTER) else not value


def _decode_scalar(value: object, go_type: str, path: str) -> object:
    if go_type == "string" or (go_type == "IntOrString" and isinstance(value, str)):
        return _valid_text(as_text(value, path))
    if go_type in ("int32", "int64", "IntOrString"):
        bits = 64 if go_type == "int64" else 32
        number = as_integer(value, path)
        if not -(1 << bits - 1) <= number < 1 << bits - 1:
            raise invalid(path, value, f"does not fit in {bits} bits")
        return number
    if go_type == "Time":
        return _utc_seconds(as_text(value, path), path)
    if go_type == "bool" and not isinstance(value, bool):
        raise invalid(path, value, "is not true or false")
    if go_type == "Quantity":
        # Checked here but respelled only in `encode`: respelling twice can differ from once.
        parse_quantity(value, path)
    return value


def _valid_text(text: str) -> str:
    return _LONE_SURROGATE.sub("\ufffd", text)


def _utc_seconds(text: str, path: str) -> str | None:
    try:
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is not None:
            moment = moment.astimezone(UTC).replace(microsecond=0, tzinfo=None)
            is_zero = moment.isoformat() == "0001-01-01T00:00:00"
            return None if is_zero else moment.isoformat() + "Z"
    except (ValueError, OverflowError):
        pass
    raise invalid(path, text, 'is not a time such as "2026-01-31T12:00:00Z"')
