"""From users' manifests to the same manifests, steered."""

import copy
import json
from collections import ChainMap, defaultdict
from collections.abc import Iterator

from controller.cli.errors import warn
from controller.cli.files.documents import Document, documents_in, read_text
from controller.cli.files.manifests import blaming, objects_in
from controller.cli.steering import claims
from controller.cli.steering.edits import edited
from controller.cli.steering.templates import (
    add_affinity,
    add_claim,
    models_named,
    requester_templates,
)
from controller.cli.yaml_output import as_yaml
from controller.model import names
from controller.model.fields import InvalidError, Json, show
from controller.model.names import Ref


def steer_files(files: list[str], namespace: str, *, dra: bool, kai_scheduler: str) -> str:
    """Returns the files as one stream, in which only what steers is changed."""
    with blaming(""):
        # kubectl finds no separator among lines that end in a carriage return alone.
        texts = [x if "\n" in x else x.replace("\r", "\n") for x in map(read_text, files)]
        parsed = [list(documents_in(name, text)) for name, text in zip(files, texts, strict=True)]
    objects = [
        each for file in parsed for origin, x in file for each in objects_in(origin, x.value)
    ]
    before = {
        origin: copy.deepcopy(document.value)
        for file in parsed
        for origin, document in file
        if models_named(document.value)
    }
    if not before:
        warn(f"no Pod template in these files has the annotation {names.SERVER_CONFIG}")
    parts = [as_yaml(each) for each in _steer(objects, namespace, dra, kai_scheduler)]
    is_alone = len(files) == 1 and not parts
    for text, file in zip(texts, parsed, strict=True):
        written = [_written(origin, x, text, before.get(origin, x.value)) for origin, x in file]
        documents = [document for _, document in file]
        has_array = any(isinstance(each.value, list) for each in documents)
        if has_array or (not is_alone and any(each.is_json for each in documents)):
            parts += map(_as_part, documents, written)
        else:
            parts.append("".join(_spliced(text, documents, written)))
    return "".join(_separated(parts))


def _separated(parts: list[str]) -> Iterator[str]:
    for index, part in enumerate(parts):
        if index and not parts[index - 1].endswith("\n"):
            yield "\n"
        # Without a separator, kubectl takes a stream that begins with a brace for JSON.
        if (index or (len(parts) > 1 and part.lstrip()[:1] == "{")) and part[:3] != "---":
            yield "---\n"
        yield part


def _steer(objects: list[tuple[str, Json]], namespace: str, dra: bool, kai: str) -> list[Json]:
    """Steers the objects in place, and returns the new ones that they need."""
    present, added = {claims.identity(item): item for _, item in objects}, []
    claim_templates: dict[str, dict[str, Json]] = defaultdict(dict)
    for (kind, own_namespace, name), item in present.items():
        if kind == claims.TEMPLATE:
            claim_templates[own_namespace or namespace][name] = item
    for origin, item in objects:
        kind, own_namespace, name = claims.identity(item)
        with blaming(where := f"{origin} ({kind} {name})"):
            templates = requester_templates(item)
            for model in sorted(models_named(item) - {model for model, _ in templates}):
                warn(
                    f"{where} is not steered: it names the model {show(model)}, but not on a Pod "
                    "template with containers"
                )
            for model, template in templates:
                add_affinity(template, model)
                if not dra:
                    continue
                if not (home := own_namespace or namespace):
                    raise InvalidError("--dra needs its namespace; for example --namespace=models")
                known = ChainMap(claim_templates[home], claim_templates[""])
                for each in add_claim(item, template, Ref(home, model), known, kai):
                    if present.setdefault(claims.identity(each), each) is each:
                        added.append(each)
                        if each["kind"] == claims.TEMPLATE:
                            known[each["metadata"]["name"]] = each
    return added


def _written(origin: str, document: Document, file_text: str, before: object) -> str:
    """Returns the document's text, with what steering has changed in its value."""
    text, value = file_text[document.start : document.end], document.value
    if value == before:
        return text
    if result := edited(text, before, value):
        return result.removesuffix("\n") if document.is_json else result
    warn(f"{origin} cannot be edited in place, so it loses its comments, anchors and layout")
    if document.is_json:
        return json.dumps(value, indent=2)
    return ("---\n" if text.startswith("---") else "") + as_yaml(value)


def _spliced(text: str, documents: list[Document], written: list[str]) -> Iterator[str]:
    position = 0
    for document, own in zip(documents, written, strict=True):
        yield text[position : document.start] + own
        position = document.end
    yield text[position:]


def _as_part(document: Document, text: str) -> str:
    """Fits a document into a YAML stream, which takes no array and not all of JSON's escapes."""
    if isinstance(document.value, list):
        return as_yaml(*document.value)
    return as_yaml(document.value) if document.is_json and "\\" in text else text
