"""Finds FMA's objects in the files given with -f."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from controller.cli.errors import BadInput, warn
from controller.cli.files.documents import documents_in, label_of, read_text
from controller.launcher.stored import stored_template
from controller.model.configs import check_port_pool
from controller.model.fields import InvalidError, Json, as_list, as_map, as_text, invalid
from controller.model.names import API_VERSION, is_object_name

CONFIG, POLICY, SERVER_CONFIG = KINDS = (
    "LauncherConfig",
    "LauncherPopulationPolicy",
    "InferenceServerConfig",
)
F = TypeVar("F", bound=Callable[..., Any])
# The decoders take these as the API server has checked them.
_WHOLE_NUMBERS = (("spec", "maxInstances"), ("spec", "modelServerConfig", "port"))
_SUFFIXES = (".yaml", ".yml", ".json")

recursive_option = click.option(
    "-R", "--recursive", is_flag=True, help="Read the subfolders of a folder too."
)


def files_option(*, required: bool) -> Callable[[F], F]:
    return click.option(
        "-f",
        "--filename",
        "files",
        metavar="FILE",
        multiple=True,
        required=required,
        help="A YAML or JSON file, a folder of them, or - for standard input. May be repeated.",
    )


@dataclass(frozen=True)
class Manifest:
    origin: str
    kind: str
    name: str
    namespace: str
    uid: str
    annotations: dict[str, str]
    spec: Any
    item: Json = dataclasses.field(default_factory=dict)
    """The whole object, as it was written."""

    def encoded(self) -> bytes:
        metadata = {f: getattr(self, f) for f in ("name", "namespace", "uid", "annotations")}
        return msgspec.json.encode({"metadata": metadata, "spec": self.spec})

    def stored_spec(self) -> Any:
        """Returns the spec with the defaults that the API server fills in."""
        template = self.spec.get("podTemplate") if isinstance(self.spec, dict) else None
        if not isinstance(template, dict):
            return self.spec
        return self.spec | {"podTemplate": stored_template(template)}

    def __str__(self) -> str:
        return f"{self.origin} ({self.kind} {self.name})"


@contextmanager
def blaming(origin: object) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        raise BadInput(f"{origin}: {error}" if origin else str(error)) from None


def read_manifests(
    names: Iterable[str], kinds: tuple[str, ...], *, recursive: bool = False, required: bool = True
) -> list[Manifest]:
    """Returns the files' objects of these kinds, in order."""
    names = list(names)
    found = manifests_among(read_objects(names, recursive=recursive), kinds)
    if required and not found:
        where = ", ".join(map(label_of, names))
        raise BadInput(f"{where}: there is no {' or '.join(kinds)} in it")
    return found


def read_objects(names: Iterable[str], *, recursive: bool = False) -> list[tuple[str, Json]]:
    """Returns the objects of any kind, each with the words that locate it."""
    with blaming(""):
        files = files_in(names, recursive)
        documents = [each for file in files for each in documents_in(file, read_text(file))]
    return [each for origin, document in documents for each in objects_in(origin, document.value)]


def manifests_among(objects: list[tuple[str, Json]], kinds: tuple[str, ...]) -> list[Manifest]:
    found = []
    for origin, item in objects:
        with blaming(origin):
            if _is_ours(origin, item["kind"], item) and item["kind"] in kinds:
                found.append(_manifest(origin, item["kind"], item))
    return found


def files_in(names: Iterable[str], recursive: bool) -> list[str]:
    return [file for name in names for file in _files(name, recursive)]


def _files(name: str, recursive: bool) -> list[str]:
    folder = Path(name)
    if name == "-" or not folder.is_dir():
        return [name]
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None
    # As with kubectl, a link to a folder is not followed.
    subfolders = [str(each) for each in paths if each.is_dir() and not each.is_symlink()]
    files = [str(each) for each in paths if each.suffix.lower() in _SUFFIXES and not each.is_dir()]
    if recursive:
        return sorted(files + [file for each in subfolders for file in _files(each, recursive)])
    if subfolders:
        warn(f"skipping the subfolders {', '.join(subfolders)}; -R reads them too")
    return files


def objects_in(origin: str, document: Any) -> Iterator[tuple[str, Json]]:
    """Returns the document, or the items of a list."""
    if document is None:
        return
    with blaming(origin):
        item: Json = {"kind": "List", "items": document} if isinstance(document, list) else document
        if not isinstance(item, dict):
            raise invalid("the document", item, "is not a Kubernetes object")
        kind = as_text(item.get("kind"), "kind")
        if kind.endswith("List") and "items" in item:
            # The API's own lists name the kind once, for all of their items.
            implied = {
                "kind": kind.removesuffix("List") or None,
                "apiVersion": item.get("apiVersion"),
            }
            for number, each in enumerate(as_list(item["items"], "items"), start=1):
                typed = implied | each if isinstance(each, dict) else each
                yield from objects_in(f"{origin}, item {number}", typed)
        else:
            yield origin, item


def _is_ours(origin: str, kind: str, item: Json) -> bool:
    version = item.get("apiVersion")
    in_group = str(version).startswith(API_VERSION.partition("/")[0])
    if in_group and kind not in KINDS:
        raise invalid("kind", kind, f"is not one of {', '.join(KINDS)}")
    if kind in KINDS and version != API_VERSION:
        if in_group or "/" not in as_text(version, "apiVersion"):
            raise invalid("apiVersion", version, f'is not "{API_VERSION}"')
        warn(f"{origin}: skipping a {kind} whose apiVersion is {version}, not {API_VERSION}")
    return in_group


def _manifest(origin: str, kind: str, item: Json) -> Manifest:
    metadata = as_map(item.get("metadata"), "metadata")
    name = as_text(metadata.get("name"), "metadata.name")
    namespace = as_text(metadata.get("namespace") or "", "metadata.namespace")
    for field, value in (("name", name), ("namespace", namespace or "default")):
        if not is_object_name(value):
            raise invalid(f"metadata.{field}", value, "is not lower-case letters, digits, - and .")
    # The API server stores an annotation with no value as an empty one.
    annotations = {
        key: "" if value is None else as_text(value, f"metadata.annotations[{key}]")
        for key, value in as_map(metadata.get("annotations"), "metadata.annotations").items()
    }
    uid = as_text(metadata.get("uid") or "", "metadata.uid")
    for path in _WHOLE_NUMBERS:
        number: Any = item
        for field in path:
            number = number.get(field) if isinstance(number, dict) else None
        if number is not None and type(number) is not int:
            raise invalid(".".join(path), number, "is not a whole number without quotes")
    if kind == CONFIG and isinstance(item.get("spec"), dict):
        check_port_pool(item["spec"])
    return Manifest(origin, kind, name, namespace, uid, annotations, item.get("spec"), item)
