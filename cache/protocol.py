"""Paged lists and watch events. Objects are passed on undecoded, one by one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec

from cache.client import Client, Query
from cache.errors import UNREADABLE, ApiError
from cache.nesting import decode_at_any_depth

T = TypeVar("T")


class Identity(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    resource_version: int = 0
    """Versions of one resource type are ordered integers."""


class _Object(msgspec.Struct, gc=False):
    metadata: Identity


class _PageMetadata(msgspec.Struct):
    version: int = msgspec.field(name="resourceVersion")
    token: str = msgspec.field(default="", name="continue")


class Page(msgspec.Struct):
    """`items` is required, so that no other reply can pass for an empty list."""

    metadata: _PageMetadata
    items: list[msgspec.Raw] | None


class Event(msgspec.Struct, gc=False):
    type: str
    object: msgspec.Raw


# Not strict, so that versions are read as numbers.
_OBJECT = msgspec.json.Decoder(_Object, strict=False)
_PAGE = msgspec.json.Decoder(Page, strict=False)
_WHOLE = msgspec.json.Decoder(dict[str, Any])
_EVENT = msgspec.json.Decoder(Event)


def identify(encoded: bytes | msgspec.Raw) -> Identity:
    return read_reply(_OBJECT.decode, encoded).metadata


def read_object(reply: bytes | msgspec.Raw) -> dict[str, Any]:
    """A whole object, known to have metadata."""
    identify(reply)
    return read_reply(_WHOLE.decode, reply)


def read_event(line: bytes) -> Event:
    event = read_reply(_EVENT.decode, line)
    if event.type == "ERROR":
        raise ApiError.from_reply(bytes(event.object))
    return event


async def pages(client: Client, path: str, query: Query, size: int) -> AsyncIterator[Page]:
    """A consistent list. If a token expires this raises, and all earlier pages are void."""
    paging = {"limit": str(size)}
    while True:
        page = read_reply(
            _PAGE.decode, await client.request("GET", path, query={**query, **paging})
        )
        yield page
        if not page.metadata.token:
            return
        paging["continue"] = page.metadata.token
        await asyncio.sleep(0)


def read_reply(decode: Callable[[msgspec.Raw], T], encoded: bytes | msgspec.Raw) -> T:
    """A reply that cannot be read is as good as none: a write may or may not have been stored."""
    try:
        return decode_at_any_depth(decode, encoded)
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(0, f"the API server's reply is unreadable: {error}", UNREADABLE) from None
