"""Copes with objects that are nested too deeply to decode.

Anyone who can write a Pod can store thousands of levels in its managedFields, and even skipping
over them overflows the decoder. Nothing that we read lies that deep.
"""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

T = TypeVar("T")

_DEEPEST = 100
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


def decode_at_any_depth(decode: Callable[[msgspec.Raw], T], encoded: bytes | msgspec.Raw) -> T:
    try:
        return decode(msgspec.Raw(encoded))
    except RecursionError:
        return decode(msgspec.Raw(_without_depths(bytes(encoded))))


def _without_depths(encoded: bytes) -> bytes:
    kept, keep_from, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(encoded):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == _DEEPEST:
                kept.append(encoded[keep_from : token.start()] + b"null")
                keep_from = len(encoded)
        elif token[0] in (b"]", b"}"):
            if depth == _DEEPEST:
                keep_from = token.end()
            depth -= 1
    return b"".join((*kept, encoded[keep_from:]))
