"""Builds from YAML the values that kubectl would send, as another value would give another hash.

PyYAML's own loader differs in its scalars, merges and anchors, and keeps a hundred times the
text's size in nodes. So only its parser is used.
"""

import base64
import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from controller.model.fields import InvalidError, Json, show

MAX_DEPTH = 100
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
# What aliases may add to a file, counting a node as 64 bytes besides its text.
_MAX_ALIASED_BYTES = 16 * 2**20
_NODE_BYTES = 64
_WORDS = {
    spelling: value
    for value, words in ((True, "y yes on true"), (False, "n no off false"), (None, " ~ null"))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0b[01]+|0x[0-9a-f]+|0o[0-7]+|(0[0-7]*)|[1-9][0-9]{0,19})", re.I)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TAG = "tag:yaml.org,2002:"
_RESOLVED_TAGS = {_TAG + each for each in ("bool", "int", "float", "null")}


def events_in(text: str) -> Iterator[Any]:
    return iter(yaml.CSafeLoader(text).get_event, None)


def number(text: str) -> int | float:
    """Parses a float. Go writes a whole one without a fraction, so the server gets an integer."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**63 else value


class Builder:
    """Turns a file's events into values, and refuses what would cost too much to build."""

    def __init__(self, events: Iterator[Any]) -> None:
        self.repeated = ""
        """Describes the first key that appeared twice."""
        self._events = events
        self._anchors: dict[str, tuple[Any, int] | None] = {}
        self._bytes = self._aliased_bytes = 0

    def document(self, first: yaml.NodeEvent) -> Any:
        self._anchors.clear()
        return self._node(first, 0)

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_DEPTH:
            raise _fault(event, TOO_DEEP)
        if event.anchor:
            self._anchors[event.anchor] = None
        bytes_before = self._bytes
        self._bytes += _NODE_BYTES
        if isinstance(event, yaml.ScalarEvent):
            self._bytes += len(event.value)
            value = _scalar(event)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        else:
            value = [self._node(each, depth + 1) for each in children(self._events)]
        if event.anchor:
            self._anchors[event.anchor] = value, self._bytes - bytes_before
        return value

    def _alias(self, event: yaml.AliasEvent) -> Any:
        if event.anchor not in self._anchors:
            raise _fault(event, f"the alias {show(event.anchor)} has no anchor in this document")
        if (anchored := self._anchors[event.anchor]) is None:
            raise _fault(event, "an alias contains itself")
        value, size = anchored
        self._bytes += size
        self._aliased_bytes += size
        if self._aliased_bytes > _MAX_ALIASED_BYTES:
            raise _fault(event, "its YAML aliases expand to more than 16 MiB")
        check_depth(value)
        return copy.deepcopy(value)

    def _mapping(self, depth: int) -> Json:
        """Builds a map, in which a key's last value counts, even if it comes from a merge."""
        mapping: Json = {}
        written = set()
        for event in children(self._events):
            key, value = self._node(event, depth), self._node(next(self._events), depth)
            if key is None or isinstance(key, dict | list):
                raise _fault(event, f"{show(key)} cannot be a key; is this an unrendered template?")
            if key == "<<" and not getattr(event, "style", None):
                for merged in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(merged, dict):
                        raise _fault(event, f"<< merges maps, and {show(merged)} is none")
                    mapping |= merged
                continue
            key = key if isinstance(key, str) else show(key)
            if key in written and not self.repeated:
                self.repeated = str(_fault(event, f"the key {show(key)} appears twice"))
            written.add(key)
            mapping[key] = value
        return mapping


def children(events: Iterator[Any]) -> Iterator[Any]:
    """Yields the first event of each node in a collection. The caller consumes the node's rest."""
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InvalidError(TOO_DEEP)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, depth + 1)


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.tag == _TAG + "binary":
        try:
            return base64.b64decode(text).decode(errors="replace")
        except ValueError:
            raise _fault(event, f"{show(text)} is not base64") from None
    if (event.tag or event.style) and event.tag not in _RESOLVED_TAGS:
        return text
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or text.startswith("._"):
        return text
    if _NOT_FINITE.fullmatch(text):
        raise _fault(event, f"{show(text)} is not a value that Kubernetes accepts")
    digits = text.replace("_", "")
    integer = _INTEGER.fullmatch(digits)
    if integer and -(2**63) <= (whole := int(digits, 8 if integer[2] else 0)) < 2**64:
        return whole
    if _FLOAT.fullmatch(digits) and math.isfinite(value := number(digits)):
        return value
    return text


def _fault(event: Any, problem: str) -> InvalidError:
    return InvalidError(f"line {event.start_mark.line + 1}: {problem}")
