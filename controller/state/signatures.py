"""Works out from a launcher's signature which of its known instances it still has."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations

import msgspec

_NEWEST = 10
"""All subsets of this many are tried. With the rest, a search takes under 1,500 hashes."""


@lru_cache(maxsize=256)
def match_signature(ids: tuple[str, ...], signature: str) -> dict[str, str] | None:
    """Returns the status of each instance in the signature, or None. `ids` are oldest first."""
    for states in _guesses(ids):
        if hashlib.sha256(msgspec.json.encode(sorted(states.items()))).hexdigest() == signature:
            return states
    return None


def _guesses(ids: tuple[str, ...]) -> Iterator[dict[str, str]]:
    """Yields the sets of instances to try, those that differ least from the last one first."""

    def without(removed: int, among: tuple[str, ...]) -> Iterator[dict[str, str]]:
        for gone in combinations(among, removed):
            yield {each: "running" for each in among if each not in gone}

    for removed in (0, 1, 2):
        yield from without(removed, ids)
    for removed in (0, 1):
        for states in without(removed, ids):
            yield from (states | {each: "stopped"} for each in states)
    for removed in range(min(len(ids), _NEWEST)):
        yield from without(removed, ids[-_NEWEST:])
