"""Tells from the Lease whether a controller is running."""

from datetime import datetime

import msgspec
from msgspec import Struct, field

from cache.client import Client
from cache.errors import ApiError
from cache.resources import LEASES
from controller.model.duration import epoch, format_duration
from controller.model.names import Ref, title

# We know the server's time from its Date header, which has whole seconds.
_CLOCK_SLACK = 2.0


class LeaseSpec(Struct, rename="camel"):
    holder_identity: str | None = None
    renew_time: datetime | None = None
    lease_duration_seconds: int | None = None


class _Lease(Struct):
    spec: LeaseSpec = field(default_factory=LeaseSpec)


async def read_lease(client: Client, ref: Ref) -> LeaseSpec | ApiError:
    try:
        reply = await client.request("GET", LEASES.path(*ref))
    except ApiError as error:
        return error
    return msgspec.json.decode(reply, type=_Lease).spec


def complaint_about(ref: Ref, lease: LeaseSpec | ApiError, now: float) -> str | None:
    """Returns what is wrong with a Lease: None if it is live, and "" if it does not exist."""
    if isinstance(lease, ApiError):
        unknown = f"cannot tell whether a controller runs: {lease.advice(LEASES)}"
        return "" if lease.status == 404 else unknown
    age = now - epoch(lease.renew_time, 0.0)
    if not (lease.holder_identity and lease.renew_time):
        state = "has no holder"
    elif age > (lease.lease_duration_seconds or 0) + _CLOCK_SLACK:
        state = f"was last renewed {format_duration(int(age))} ago"
    else:
        return None
    return (
        f"the Lease {title(ref)} {state}, so no controller runs, "
        "unless one has --leader-elect=false"
    )
