"""Paged lists and watch events. Objects are passed on undecoded, one by one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec

from cache.backoff import doubling
from cache.client import JSON, Client, Query
from cache.clock import Clock, jittered
from cache.errors import TOO_LARGE, UNREADABLE, ApiError
from cache.nesting import decode_at_any_depth

T = TypeVar("T")

_PAGE_MAX_BYTES = 8 * 2**20
_PAGE_TARGET_BYTES = 5 * 2**20
_PAGE_RETRIES = 5
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 2.0
_METADATA_ONLY = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,{JSON}"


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


async def pages(
    client: Client, path: str, query: Query, size: int, clock: Clock | None = None
) -> AsyncIterator[Page]:
    """A consistent list, in pages of at most `size` objects that are also bounded in bytes.

    If this raises, as when a token expires, all earlier pages are void.
    """
    limit, failures = size, 0
    position: Query = {}
    while True:
        try:
            page, length = await _get_page(client, path, {**query, **position}, limit)
        except ApiError as error:
            if error.reason == TOO_LARGE:
                # The API can limit only the number of objects, so ask again for fewer.
                limit = max(limit // 8, 1)
                continue
            failures += 1
            # Before the first page there is nothing to lose, and the caller paces its own retries.
            if not (position and error.transient) or failures > _PAGE_RETRIES:
                raise
            delay = jittered(doubling(failures, _FIRST_RETRY, _LONGEST_RETRY))
            await (clock or Clock()).sleep(error.retry_after or delay)
            continue
        yield page
        if not page.metadata.token:
            return
        position, failures = {"continue": page.metadata.token}, 0
        limit = max(min(size, limit * 2, limit * _PAGE_TARGET_BYTES // length), 1)
        await asyncio.sleep(0)


async def _get_page(client: Client, path: str, query: Query, limit: int) -> tuple[Page, int]:
    """Returns a page and its length in bytes. A single object may have any length."""
    max_bytes = _PAGE_MAX_BYTES if limit > 1 else None
    reply = await client.request(
        "GET", path, query={**query, "limit": str(limit)}, max_bytes=max_bytes
    )
    return read_reply(_PAGE.decode, reply), len(reply)


async def current_version(client: Client, path: str, selector: Query | None = None) -> int:
    """Returns the version that a list would have now, by a consistent read of one object."""
    # To apply a label selector, the server might have to read every object.
    query = {key: value for key, value in (selector or {}).items() if key != "labelSelector"}
    reply = await client.request(
        "GET", path, query={**query, "limit": "1"}, headers={"Accept": _METADATA_ONLY}
    )
    return read_reply(_PAGE.decode, reply).metadata.version


def read_reply(decode: Callable[[msgspec.Raw], T], encoded: bytes | msgspec.Raw) -> T:
    """A reply that cannot be read is as good as none: a write may or may not have been stored."""
    try:
        return decode_at_any_depth(decode, encoded)
    except (ValueError, msgspec.DecodeError) as error:
        raise ApiError(0, f"the API server's reply is unreadable: {error}", UNREADABLE) from None
