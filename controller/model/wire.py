"""What the decoders of all kinds share."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from controller.model.fields import InvalidError, Json
from controller.model.names import Ref

Encoded = bytes | msgspec.Raw
T = TypeVar("T")


def decode_as(decoder: msgspec.json.Decoder[T], encoded: Encoded) -> T:
    try:
        return decoder.decode(encoded)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidError(str(error)) from None


class Metadata(Struct, frozen=True, rename="camel"):
    """Of a custom resource."""

    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    generation: int = 0
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None
    creation_timestamp: str | None = None

    @property
    def ref(self) -> Ref:
        return Ref(self.namespace, self.name)


class _Custom(Struct):
    metadata: Metadata
    # Read in a second step, so that an object with an unreadable spec still has a name.
    spec: msgspec.Raw = field(default_factory=lambda: msgspec.Raw(b"null"))
    status: Any = None


_CUSTOM = msgspec.json.Decoder(_Custom)
ANYTHING: msgspec.json.Decoder[Any] = msgspec.json.Decoder()


def split_custom(encoded: Encoded) -> tuple[Metadata, msgspec.Raw, Json]:
    """A custom resource's metadata, undecoded spec, and status."""
    custom = decode_as(_CUSTOM, encoded)
    return custom.metadata, custom.spec, custom.status if isinstance(custom.status, dict) else {}


def version_number(resource_version: str) -> int:
    """Versions of one resource type are ordered integers."""
    try:
        return int(resource_version or 0)
    except ValueError:
        raise InvalidError("metadata.resourceVersion: is not a number") from None
