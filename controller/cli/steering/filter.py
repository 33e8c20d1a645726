"""From users' manifests to the same manifests, steered."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from controller.cli.errors import warn
from controller.cli.files.documents import documents_in, read_text
from controller.cli.files.manifests import blaming, objects_in
from controller.cli.steering import claims
from controller.cli.steering.templates import add_affinity, add_claim, requester_templates
from controller.cli.yaml_output import as_yaml
from controller.model import names
from controller.model.fields import InvalidError
from controller.model.names import Ref

_SEPARATOR = re.compile(r"^---(?=\s|$)[ \t]*\n?", re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"([ \t]*(#.*)?\n)*")


@dataclass
class _Document:
    origin: str
    value: Any
    text: str
    """As it was written, if it can be passed on like that."""


def steer_files(files: list[str], namespace: str, *, dra: bool, kai_scheduler: str) -> str:
    """A document that needs no change keeps its comments and its layout."""
    with blaming(""):
        documents = [each for name in files for each in _documents(name)]
    before = copy.deepcopy([each.value for each in documents])
    objects = [each for x in documents for each in objects_in(x.origin, x.value)]
    present, added, found = {claims.identity(item): item for _, item in objects}, [], 0
    for origin, item in objects:
        kind, own_namespace, name = claims.identity(item)
        with blaming(f"{origin} ({kind} {name})"):
            for model, template in list(requester_templates(item)):
                found += 1
                add_affinity(template, model)
                if not dra:
                    continue
                if not (home := own_namespace or namespace):
                    raise InvalidError("--dra needs its namespace; for example --namespace=models")
                known = {
                    key[2]: each
                    for key, each in present.items()
                    if key[0] == claims.TEMPLATE and (key[1] or namespace or home) == home
                }
                for each in add_claim(item, template, Ref(home, model), known, kai_scheduler):
                    if present.setdefault(claims.identity(each), each) is each:
                        added.append(as_yaml(each))
    if not found:
        warn(f"no Pod template in these files has the annotation {names.SERVER_CONFIG}")
    texts = (_text(each, original) for each, original in zip(documents, before, strict=True))
    return "---\n".join([*added, *texts])


def _documents(name: str) -> list[_Document]:
    text = read_text(name).replace("\r\n", "\n")
    whole = list(documents_in(name, text))
    parts = [x for x in _SEPARATOR.split(text) if not _LEADING_COMMENTS.fullmatch(x + "\n")]
    # A stream of JSON, or YAML with directives, does not split into its documents like this.
    is_split = len(parts) == len(whole) and not re.search(r"^(%|\.\.\.)|\A\s*[{\[]", text, re.M)
    texts = parts if is_split else [""] * len(whole)
    return [
        _Document(origin, value, own) for (origin, value), own in zip(whole, texts, strict=True)
    ]


def _text(document: _Document, original: Any) -> str:
    if document.text.endswith("\n") and document.value == original:
        return document.text
    comments = _LEADING_COMMENTS.match(document.text)
    values = document.value if isinstance(document.value, list) else [document.value]
    return (comments[0] if comments else "") + as_yaml(*values)
