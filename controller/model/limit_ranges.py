"""LimitRanges, and the requests and limits with which a Pod of one container passes them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from controller.model.charges import OVERCOMMITTABLE
from controller.model.fields import InvalidError
from controller.model.quantity import UNIT, parse_quantity
from controller.model.wire import Encoded, Metadata, decode_as


class Bound(Struct, frozen=True):
    """What a range says of one resource, in billionths. It may only give it a default."""

    resource: str
    least: int | None
    most: int | None
    ratio: int | None
    """The most that the limit may be, as a multiple of the request."""


class LimitRange(Struct, frozen=True):
    namespace: str
    name: str
    bounds: tuple[Bound, ...]


def fit(
    wanted: Mapping[str, tuple[int, int]], ranges: Iterable[LimitRange]
) -> dict[str, tuple[int, int]]:
    """Returns the request and limit of each resource that are nearest to those wanted.

    Any other resource that a range names gets its least, or admission would add the default.
    """
    bounds = [bound for each in ranges for bound in each.bounds]
    fitted = {}
    for resource in sorted({*wanted, *(bound.resource for bound in bounds)}):
        own = [bound for bound in bounds if bound.resource == resource]
        request, limit = wanted.get(resource, (0, 0))
        least = max((bound.least or 0 for bound in own), default=0)
        limit = min([max(limit, least), *(x.most for x in own if x.most is not None)])
        if resource not in OVERCOMMITTABLE:
            request = limit
        elif ratio := min((bound.ratio for bound in own if bound.ratio), default=0):
            # Admission divides in floating point, so the exact ratio can be refused.
            step = UNIT // 1000 if resource == "cpu" else 2**20 * UNIT
            request = max(request, (limit * UNIT // ratio // step + 1) * step)
        fitted[resource] = min(max(request, least), limit), limit
    return fitted


class _Item(Struct, rename="camel"):
    type: str = ""
    min: dict[str, str | int] = {}
    max: dict[str, str | int] = {}
    max_limit_request_ratio: dict[str, str | int] = {}
    default: dict[str, str | int] = {}
    default_request: dict[str, str | int] = {}


class _Spec(Struct):
    limits: tuple[_Item, ...] | None = None


class _LimitRange(Struct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)


_DECODER = msgspec.json.Decoder(_LimitRange)


def decode_limit_range(encoded: Encoded) -> LimitRange | None:
    """Returns None for one that says nothing of Pods or containers."""
    limit_range, bounds = decode_as(_DECODER, encoded), []
    for item in (x for x in limit_range.spec.limits or () if x.type in ("Pod", "Container")):
        tables = item.min, item.max, item.max_limit_request_ratio
        for name in sorted(set().union(*tables, item.default, item.default_request)):
            with suppress(InvalidError):
                amounts = (parse_quantity(x[name]).nanos if name in x else None for x in tables)
                bounds.append(Bound(name, *amounts))
    return LimitRange(*limit_range.metadata.ref, tuple(bounds)) if bounds else None
