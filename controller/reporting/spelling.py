"""Suggests the name that a user may have meant."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a hint to append to an error, or nothing if no known name is close."""
    near = get_close_matches(name[:253], known, n=1)
    return f'; did you mean "{near[0]}"?' if near else ""
