"""Parses the API server's refusals of a create, and tells when two of them are the same."""

import re
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from controller.model.fields import InvalidError
from controller.model.quantity import parse_quantity

REFUSED = "launchers cannot be created: "
REJECTED = "the API server rejects the launcher Pod: "
ALTERED = REFUSED + "admission alters the labels or annotations that identify a launcher"
TIMED_OUT = REFUSED + "the request timed out, perhaps in an admission webhook"

_POD_PREFIX = re.compile(r'^(pods "[^"]*" is forbidden|Pods? "[^"]*" is invalid): ', re.IGNORECASE)
_QUOTA_USAGE = re.compile(r", used: .*?(?=, limited: )")
_QUOTA = re.compile(r"exceeded quota: .*?, requested: (\S+), limited: (\S+)")
_QUOTA_PREFIX = re.compile(r"^(requests\.|limits\.|count/)")
_TOKEN_VOLUME = re.compile(r"kube-api-access-[a-z0-9]{5}")
_ADMISSION = re.compile(r"""webhook "[^"]*"|ValidatingAdmissionPolicy '[^']*'""")


class QuotaLack(NamedTuple):
    resources: tuple[str, ...]
    holds: int
    """How many such Pods the whole quota has room for."""


class Refusal(Struct, frozen=True):
    """The API server's last answer to a create or a dry run, if it was no."""

    template_hash: str
    message: str
    attempts: int
    retry_at: float
    at: float = 0.0
    quota: QuotaLack | None = None


def normalize_message(message: str, name: str) -> str:
    """Removes the Pod's name and the quota's usage, which differ between attempts."""
    message = _POD_PREFIX.sub("", message[:4000]).replace(name, "<name>")
    return _TOKEN_VOLUME.sub("kube-api-access", _QUOTA_USAGE.sub("", message))[:1000]


def quota_lack(message: str) -> QuotaLack | None:
    """Reads the API server's normalized message. Returns None unless a quota is exceeded."""
    if "exceeded quota" not in message:
        return None
    with suppress(InvalidError, KeyError, ValueError):
        if match := _QUOTA.search(message):
            requested, limited = map(_amounts, match.groups())
            holds = min(limited[name] // asked for name, asked in requested.items() if asked > 0)
            return QuotaLack(tuple(sorted({_QUOTA_PREFIX.sub("", x) for x in requested})), holds)
    return QuotaLack((), 0)


def _amounts(listed: str) -> dict[str, int]:
    pairs = (each.partition("=") for each in listed.split(","))
    return {name: parse_quantity(amount).nanos for name, _, amount in pairs}


def source_of(message: str) -> str:
    """Returns the webhook or admission policy that refused, or else the whole message.

    A webhook's text may contain a request ID, so all refusals from one source count as one.
    """
    if message.startswith(TIMED_OUT):
        return TIMED_OUT
    match = _ADMISSION.search(message)
    return message[: match.end()] if match else message


def is_same_refusal(earlier: str, later: str) -> bool:
    """Whether the texts have one source and differ only in a few words that look like IDs."""
    if source_of(earlier) != source_of(later):
        return False
    if earlier.startswith(TIMED_OUT):
        return True
    before, after = earlier.split(), later.split()
    if len(before) != len(after):
        return False
    differing = [(a, b) for a, b in zip(before, after, strict=True) if a != b]
    return all(len(a) == len(b) >= 8 or re.search(r"\d", a + b) for a, b in differing)
