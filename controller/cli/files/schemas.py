"""Checks manifests against the API server's own schemas, which any user may read."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from cache.client import Client
from cache.errors import ApiError
from controller.cli.errors import BadInput, warn
from controller.cli.files.manifests import Manifest
from controller.model.fields import Json, show
from controller.model.names import API_VERSION
from controller.reporting.spelling import did_you_mean

_TYPES: dict[str, type | tuple[type, ...]] = {
    "object": dict,
    "array": list,
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": (int, float),
}
_MOST_PROBLEMS = 5


async def refuse_as_the_server_would(client: Client, manifests: list[Manifest]) -> None:
    """Raises BadInput for a field that is unknown or of the wrong type, as `kubectl apply` does."""
    if not manifests:
        return
    try:
        reply = await client.request("GET", f"/openapi/v3/apis/{API_VERSION}")
    except ApiError as error:
        warn(f"unknown fields are not looked for, as the API's schemas cannot be read: {error}")
        return
    schemas = msgspec.json.decode(reply)["components"]["schemas"]
    for manifest in manifests:
        own = (each for name, each in schemas.items() if name.endswith(f".{manifest.kind}"))
        if problems := [
            *islice(_problems(manifest.item, next(own, {}), schemas, ""), _MOST_PROBLEMS)
        ]:
            raise BadInput(f"{manifest}: {'; '.join(problems)}")


def _problems(value: Any, schema: Json, schemas: Json, path: str) -> Iterator[str]:
    for part in (schema, *schema.get("allOf", ())):
        if "$ref" in part:
            schema = schemas[part["$ref"].rpartition("/")[2]]
    kind = schema.get("type")
    if value is None or kind not in _TYPES:
        return
    if not isinstance(value, _TYPES[kind]):
        yield f"{path}: {show(value)} is not of the type {kind}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _problems(item, schema.get("items", {}), schemas, f"{path}[{index}]")
    elif isinstance(value, dict):
        known, others = schema.get("properties", {}), schema.get("additionalProperties")
        for name, item in value.items():
            where = f"{path}.{name}".lstrip(".")
            if isinstance(own := known.get(name, others), dict):
                yield from _problems(item, own, schemas, where)
            elif known and not (others or schema.get("x-kubernetes-preserve-unknown-fields")):
                hint = did_you_mean(name, known)
                yield f"the API server refuses the unknown field {show(where)}{hint}"
