"""Reads the Events that say why a start was not hot."""

import msgspec

from cache.client import Client
from cache.errors import ApiError
from cache.protocol import pages
from cache.resources import EVENTS
from controller.model import names
from controller.model.fields import Json
from controller.reporting.starts import CAUSE, MISSED, MODEL, PATH


async def read_misses(
    client: Client, namespace: str, *, uid: str = "", model: str = ""
) -> list[Json] | str:
    """Returns a requester's or a model's misses, the latest first, or why they are unknown."""
    query = {"fieldSelector": f"reason={MISSED}" + (f",involvedObject.uid={uid}" if uid else "")}
    query["labelSelector"] = f"{MODEL}={names.node_label(model)}" if model else MODEL
    try:
        listed = pages(client, EVENTS.path(namespace), query, 500)
        events = [msgspec.json.decode(item) async for page in listed for item in page.items or ()]
    except ApiError as error:
        return error.advice(EVENTS)
    rows = [
        {
            "requester": each["involvedObject"].get("name", ""),
            "time": each["metadata"]["creationTimestamp"],
            "path": each["metadata"]["labels"].get(PATH),
            "cause": each["metadata"]["labels"].get(CAUSE),
            "message": each.get("message", ""),
        }
        for each in events
    ]
    return sorted(rows, key=lambda each: each["time"], reverse=True)
