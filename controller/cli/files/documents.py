"""Reads YAML and JSON as people save it, and as kubectl understands it."""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from controller.cli.errors import warn
from controller.cli.files.yaml_values import TOO_DEEP, Builder, check_depth, events_in, number
from controller.model.fields import InvalidError, show

MAX_BYTES = 16 * 2**20
_NOT_SPACE = re.compile(r"\S")
# Go reads half of a surrogate pair as U+FFFD. The first group skips the escapes that are sound.
_LONE_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}", re.I)


class Document(NamedTuple):
    value: Any
    start: int
    end: int
    """Where its text ends in the file's."""
    is_json: bool = False
    repeated: str = ""
    """Describes the file's first key that appears twice, up to here."""


def label_of(name: str) -> str:
    return "standard input" if name == "-" else name


def read_text(name: str) -> str:
    try:
        return _text_of(_read(name))
    except InvalidError as error:
        raise InvalidError(f"{label_of(name)}: {error}") from None


def documents_in(name: str, text: str) -> Iterator[tuple[str, Document]]:
    """Yields a file's documents that are not empty, each with the words that locate it."""
    label, count, repeated = label_of(name), 1, ""
    try:
        for document in parse(text):
            if document.value is not None:
                yield f"{label}, document {count}", document
            count, repeated = count + 1, document.repeated
    except InvalidError as error:
        raise InvalidError(f"{label}, document {count}: {error}") from None
    if repeated:
        warn(f"{label}: {repeated}; as with kubectl, the last one counts")


def read_value(text: str) -> Any:
    """Parses a setting that is either YAML itself, or the name of a file with it."""
    is_inline = text.lstrip().startswith(("[", "- ", "{")) or "\n" in text
    found = parse(text) if is_inline else (x for _, x in documents_in(text, read_text(text)))
    documents = [each for each in found if each.value is not None]
    if len(documents) != 1:
        raise InvalidError(f"it has {len(documents)} documents instead of one")
    if documents[0].repeated:
        raise InvalidError(documents[0].repeated)
    return documents[0].value


def _read(name: str) -> bytes:
    try:
        if name == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(name).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InvalidError("is larger than 16 MiB; split it")
    return data


def _text_of(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise InvalidError(f"line {line} is not {encoding} text; save it as UTF-8") from None
    # Files joined with `cat` have a mark at the start of each part.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def parse(text: str) -> Iterator[Document]:
    json_fault = ""
    if re.match(r"\s*[{\[]", text):
        try:
            yield from _json_documents(text)
            return
        except json.JSONDecodeError as error:  # It may still be YAML in flow style.
            if re.match(r'[{\[\s]+"', text):
                json_fault = f"line {error.lineno}, column {error.colno}: {error.msg}"
    try:
        yield from _yaml_documents(text)
    except yaml.MarkedYAMLError as error:
        too_deep = "nesting depth" in (error.problem or "")  # libyaml has a limit of its own.
        raise InvalidError(TOO_DEEP if too_deep else json_fault or _describe(error, text)) from None
    except yaml.YAMLError:
        raise InvalidError("has a control character, so it is not YAML or JSON text") from None


def _yaml_documents(text: str) -> Iterator[Document]:
    # kubectl ends the last line, which then counts in a block scalar.
    events = events_in(text if text.endswith("\n") else text + "\n")
    builder = Builder(events)
    for event in events:
        if isinstance(event, yaml.DocumentStartEvent):
            root = next(events)
            value, start = builder.document(root), root.start_mark
            end = next(events).start_mark.index
            yield Document(value, start.index - start.column, end, False, builder.repeated)


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    # Quoting shows what an editor hides, such as a tab or a no-break space.
    line = text[mark.index - mark.column :].partition("\n")[0].rstrip("\r") if mark else ""
    return place + problem + (f", in {show(line)}" if line else "")


def _json_documents(text: str) -> list[Document]:
    text = _LONE_SURROGATE.sub(lambda match: match[1] or r"\ufffd", text)
    decoder = json.JSONDecoder(parse_float=_finite, parse_int=_integer, parse_constant=_finite)
    documents, end = [], 0
    while first := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, first.start())
        except RecursionError:
            raise InvalidError(TOO_DEEP) from None
        check_depth(value)
        documents.append(Document(value, first.start(), end, is_json=True))
    return documents


def _integer(text: str) -> int | float:
    return int(text) if len(text) <= 20 else _finite(text)


def _finite(text: str) -> int | float:
    if not math.isfinite(value := number(text)):
        raise InvalidError(f"{show(text)} is not a value that Kubernetes accepts")
    return value
