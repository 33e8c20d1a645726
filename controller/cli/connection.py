"""From the connection flags to credentials and namespaces."""

from typing import Any

from cache.credentials import Credentials, Source
from controller.cli.errors import BadInput
from controller.cli.shared_flags import given_fields
from controller.runtime.settings import ALL_NAMESPACES


def source_from(values: dict[str, Any]) -> Source:
    if values["namespace"] and values["all_namespaces"]:
        raise BadInput("--namespace and --all-namespaces exclude each other; give one of them")
    return Source(**given_fields(Source, values))


def home_namespace(source: Source, credentials: Credentials) -> str:
    return source.pod_namespace() or credentials.context_namespace


def namespaces_from(values: dict[str, Any], home: str) -> tuple[str, ...]:
    return ALL_NAMESPACES if values["all_namespaces"] else values["namespace"] or (home,)
