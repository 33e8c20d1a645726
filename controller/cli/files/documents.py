"""Reads YAML and JSON as people save it, and refuses what would cost too much to read."""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from controller.model.fields import InvalidError, show

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 100
# What aliases may add to a file, counting a node as 64 bytes besides its text.
_MAX_ALIASED_BYTES = 16 * 2**20
_NODE_BYTES = 64
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_SPACE = re.compile(r"\s*")


class _Loader(yaml.CSafeLoader):
    """Reads plain scalars as kubectl does, since a different value would give a different hash."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._checked: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Looks for repeated keys before a merge adds the ones that may be overridden."""
        if node not in self._checked:
            self._checked.add(node)
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        problem = f"the key {show(key.value)} appears twice"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
        super().flatten_mapping(node)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.endswith((":bool", ":null", ":merge"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in (
    ("int", r"[-+]?(0b[01][01_]*|0x[0-9a-fA-F][0-9a-fA-F_]*|0o?[0-7][0-7_]*|0|[1-9][0-9_]*)$"),
    ("float", r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?$"),
):
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(_pattern), "-+.0123456789"
    )


def read_documents(name: str) -> Iterator[tuple[str, Any]]:
    """Each document that is not empty, with the words that locate it. `-` is standard input."""
    return documents_in(name, read_text(name))


def label_of(name: str) -> str:
    return "standard input" if name == "-" else name


def read_text(name: str) -> str:
    try:
        return _text_of(_read(name))
    except InvalidError as error:
        raise InvalidError(f"{label_of(name)}: {error}") from None


def documents_in(name: str, text: str) -> Iterator[tuple[str, Any]]:
    label, number = label_of(name), 1
    try:
        for document in _parse(text):
            if document is not None:
                yield f"{label}, document {number}", _plain(document, 0)
            number += 1
    except InvalidError as error:
        where = label if isinstance(error, _FileError) else f"{label}, document {number}"
        raise InvalidError(f"{where}: {error}") from None


def read_value(text: str) -> Any:
    """A setting that is either YAML itself, or the name of a file with it."""
    if text.lstrip().startswith(("[", "- ", "{")) or "\n" in text:
        documents = [_plain(each, 0) for each in _parse(text) if each is not None]
    else:
        documents = [document for _, document in read_documents(text)]
    if len(documents) != 1:
        raise InvalidError(f"it has {len(documents)} documents instead of one")
    return documents[0]


class _FileError(InvalidError):
    """A fault of the file as a whole."""


def _read(name: str) -> bytes:
    try:
        if name == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(name).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _FileError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise _FileError("is larger than 16 MiB; split it")
    return data


def _text_of(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise _FileError(f"line {line} is not {encoding} text; save it as UTF-8") from None
    # Files joined with `cat` have a mark at the start of each part.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _parse(text: str) -> Iterator[Any]:
    json_fault = ""
    if text.lstrip().startswith(("{", "[")):
        try:
            yield from _json_documents(text)
            return
        except json.JSONDecodeError as error:  # It may still be YAML in flow style.
            if re.match(r'\s*[{\[\s]+"', text):
                json_fault = f"line {error.lineno}, column {error.colno}: {error.msg}"
    try:
        _check_cost(text)
        yield from yaml.load_all(text, _Loader)
    except yaml.MarkedYAMLError as error:
        too_deep = "nesting depth" in (error.problem or "")  # libyaml has a limit of its own.
        raise InvalidError(
            _TOO_DEEP if too_deep else json_fault or _describe(error, text)
        ) from None
    except yaml.YAMLError:
        raise _FileError("has a control character, so it is not YAML or JSON text") from None
    except InvalidError:
        raise
    except (ValueError, KeyError, AttributeError):
        raise InvalidError("has a value that is too long, or does not fit its YAML tag") from None


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    # Quoting shows what an editor hides, such as a tab or a no-break space.
    line = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
    return place + problem + (f", in {show(line)}" if line else "")


def _json_documents(text: str) -> list[Any]:
    decoder, documents = json.JSONDecoder(object_pairs_hook=_without_repeats), []
    position = 0
    while (position := _skip_space(text, position)) < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise _FileError(_TOO_DEEP) from None
        except (json.JSONDecodeError, InvalidError):
            raise
        except ValueError:
            raise _FileError("has a number that is too long") from None
        documents.append(document)
    return documents


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _FileError(f"the key {show(key)} appears twice")
        mapping[key] = value
    return mapping


def _check_cost(text: str) -> None:
    """Walks the parser's events, so that nothing is built before we know its size."""
    sizes: dict[str, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    total = aliased = documents = 0
    try:
        for event in yaml.parse(text, _Loader):
            fault = ""
            if isinstance(event, yaml.DocumentStartEvent):
                documents += 1
            elif isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _ in open_nodes):
                    fault = "an alias contains itself"
                size = sizes.get(event.anchor or "", 0)
                total, aliased = total + size, aliased + size
                if aliased > _MAX_ALIASED_BYTES:
                    fault = "its YAML aliases expand to more than 16 MiB"
            elif isinstance(event, yaml.ScalarEvent):
                total += _NODE_BYTES + len(event.value)
                if event.anchor:
                    sizes[event.anchor] = _NODE_BYTES + len(event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, total))
                total += _NODE_BYTES
                fault = _TOO_DEEP if len(open_nodes) > MAX_DEPTH else ""
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, started_at = open_nodes.pop()
                if anchor:
                    sizes[anchor] = total - started_at
            if fault:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise _FileError(f"document {documents}, line {line}: {fault}")
    except yaml.MarkedYAMLError:
        return  # Loading stops at the same place, and knows which document it is in.


def _plain(value: Any, depth: int) -> Any:
    """Only what JSON can hold, with keys as strings."""
    if depth > MAX_DEPTH:
        raise InvalidError(_TOO_DEEP)
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else show(key): _plain(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        return (
            value
            if value.isascii()
            else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )
    if isinstance(value, int) and value.bit_length() > 1024:
        raise InvalidError("has a number that is too long")
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    raise InvalidError(f"{show(str(value))} is not a value that Kubernetes accepts")
