"""Writes a changed value back into its document's text, and leaves the rest as it was written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from controller.cli.files.documents import parse
from controller.cli.files.yaml_values import events_in
from controller.cli.yaml_output import as_yaml
from controller.model.fields import InvalidError

_ABSENT = object()


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def edited(text: str, old: Any, new: Any) -> str | None:
    """Returns the text with the new value, or None if it cannot be edited in place."""
    text = text if text.endswith("\n") else text + "\n"
    with suppress(yaml.YAMLError, InvalidError):
        pieces, position = [], 0
        for edit in _Editor(text).document(old, new):
            pieces += [text[position : edit.start], edit.text]
            position = edit.end
        result = "".join([*pieces, text[position:]])
        if [each.value for each in parse(result)] == [new]:
            return result
    return None


class _Editor:
    """Walks the parser's events beside the old value and the new one."""

    def __init__(self, text: str) -> None:
        self._text, self._events = text, events_in(text)
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._end = 0
        """Where the last node that was passed ends, before any comment."""

    def document(self, old: Any, new: Any) -> list[_Edit]:
        root = next(each for each in self._events if isinstance(each, yaml.NodeEvent))
        return self._node(root, old, new) or []

    def _node(self, event: Any, old: Any, new: Any) -> list[_Edit] | None:
        """Passes a node. Returns the edits inside it, or None if it must be written again."""
        self._end = event.end_mark.index
        if old != new and old and new:
            if isinstance(event, yaml.MappingStartEvent) and type(old) is type(new) is dict:
                return self._mapping(event, old, new)
            if isinstance(event, yaml.SequenceStartEvent) and type(old) is type(new) is list:
                return self._sequence(event, old, new)
        if isinstance(event, yaml.CollectionStartEvent):
            for child in self._children(event):
                self._node(child, None, None)
        return [] if old == new else None

    def _children(self, parent: Any) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
        if parent.flow_style and event.end_mark:
            self._end = event.end_mark.index

    def _mapping(self, parent: Any, old: Any, new: Any) -> list[_Edit] | None:
        by_key: dict[Any, list[_Edit]] = {}
        flow, column, end = parent.flow_style, 0, 0
        for event in self._children(parent):
            key, start = getattr(event, "value", None), event.start_mark
            edits = self._node(next(self._events), old.get(key, _ABSENT), new.get(key, _ABSENT))
            column, end = start.column, self._end
            if edits is None and key in new:
                edits = [self._replace(start, {key: new[key]}, flow)]
            elif edits is None:
                edits = [_Edit(start.index - column, self._line_end(), "")]
            by_key[key] = edits  # Of a repeated key, only the last counts.
        if flow and old.keys() - new.keys():
            return None
        # A key that came from a merge is overridden.
        added = {k: new[k] for k in new if k not in by_key and old.get(k, _ABSENT) != new[k]}
        edits = [edit for each in by_key.values() for edit in each]
        return sorted(edits, key=lambda edit: edit.start) + self._append(added, end, column, flow)

    def _sequence(self, parent: Any, old: Any, new: Any) -> list[_Edit] | None:
        edits, flow, end = [], parent.flow_style, 0
        for index, event in enumerate(self._children(parent)):
            item = new[index : index + 1]
            inner = self._node(event, *(old[index : index + 1] or [None]), *(item or [None]))
            edits += [self._replace(event.start_mark, item, flow=True)] if inner is None else inner
            end = self._end
        if len(new) < len(old):
            return None
        # The event of a list that is not indented under its key ends after the first dash.
        column = parent.end_mark.column - (self._text[parent.end_mark.index] != "-")
        return edits + self._append(new[len(old) :], end, column, flow)

    def _replace(self, start: Any, entries: Any, flow: bool) -> _Edit:
        if flow:
            return _Edit(start.index, self._end, _in_flow(entries))
        lines = self._in_block(entries, start.column)
        return _Edit(start.index, self._line_end(), lines.lstrip(" "))

    def _append(self, entries: Any, end: int, column: int, flow: bool) -> list[_Edit]:
        if not entries:
            return []
        if flow:
            return [_Edit(end, end, f", {_in_flow(entries)}")]
        return [_Edit(self._line_end(), self._line_end(), self._in_block(entries, column))]

    def _in_block(self, entries: Any, column: int) -> str:
        return "".join(" " * column + x + self._newline for x in as_yaml(entries).splitlines())

    def _line_end(self) -> int:
        return self._text.find("\n", self._end - 1) + 1


def _in_flow(entries: Any) -> str:
    """Writes the entries without their brackets, as JSON, which suits YAML's flow style too."""
    return json.dumps(entries, ensure_ascii=False)[1:-1]
