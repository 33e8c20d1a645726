"""Kubernetes quantities: exact values, and the spelling that Go gives them in JSON."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from controller.model.fields import InvalidError, invalid

UNIT = 10**9
MIB, GIB = 2**20 * UNIT, 2**30 * UNIT
"""Values are integers in billionths, the finest step that Kubernetes keeps."""

# These two bound the size of every integer below, so no input costs more than any other.
MAX_LENGTH = 64
MAX_EXPONENT = 100

_MAX_BINARY = (2**63 - 1) * UNIT
_BINARY = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_DECIMAL_SUFFIX = {exponent: suffix for suffix, exponent in _DECIMAL.items()}
_SYNTAX = re.compile(
    r"([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?(?:([KMGTPE]i|[numkMGTPE]?)|[eE]([+-]?\d+))", re.ASCII
)
_NOT_A_QUANTITY = 'is not a quantity such as 8, "500m" or "16Gi"'


class Quantity(NamedTuple):
    nanos: int
    spelling: str


def parse_quantity(value: object, path: str = "quantity") -> Quantity:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise invalid(path, value, _NOT_A_QUANTITY)
    try:
        return _parse(_as_written(value))
    except InvalidError as problem:
        raise invalid(path, value, str(problem)) from None


def format_nanos(nanos: int) -> str:
    """An amount for people to read, exactly."""
    units, fraction = divmod(abs(nanos), UNIT)
    sign = "-" if nanos < 0 else ""
    if fraction:
        return f"{sign}{units}.{fraction:09d}".rstrip("0")
    return sign + _binary_spelling(units)


def format_memory(nanos: int) -> str:
    return f"{nanos / UNIT / 2**30:g}Gi"


def _as_written(value: str | int | float) -> str:
    if isinstance(value, float):
        text = format(Decimal(repr(value)).normalize(), "f")
    elif isinstance(value, int):
        text = str(min(max(value, -(10**MAX_LENGTH)), 10**MAX_LENGTH))
    else:
        text = value
    if len(text) > MAX_LENGTH:
        raise InvalidError(f"is longer than {MAX_LENGTH} characters")
    return text.strip()


@lru_cache(maxsize=512)
def _parse(text: str) -> Quantity:
    match = _SYNTAX.fullmatch(text)
    if match is None:
        raise InvalidError(_NOT_A_QUANTITY)
    sign, whole, fraction, suffix, written_exponent = match.groups("")
    exponent = int(written_exponent) if written_exponent else _DECIMAL.get(suffix, 0)
    if abs(exponent) > MAX_EXPONENT:
        raise InvalidError(f"has an exponent beyond ±{MAX_EXPONENT}")

    bits = _BINARY.get(suffix, 0)
    digits = (whole.lstrip("0") or "0") + fraction
    scale = exponent - len(fraction)
    nanos = _ceiling_nanos(int(digits) << bits, scale)
    if bits:
        nanos = min(nanos, _MAX_BINARY)
        verbatim = not fraction and int(digits) % 8 != 0 and len(digits) <= 14 - 3 * bits // 10
    else:
        verbatim = (
            digits[0] != "0"
            and len(digits) <= 18
            and not digits.endswith("000")
            and scale % 3 == 0
            and scale >= -9
        )

    minus = "-" if sign == "-" else ""
    if verbatim:
        spelling = text
    elif nanos == 0:
        spelling = "0"
    elif bits and nanos % UNIT == 0 and nanos >= 1024 * UNIT:
        spelling = minus + _binary_spelling(nanos // UNIT)
    else:
        spelling = minus + _decimal_spelling(nanos, as_exponent=bool(written_exponent))
    return Quantity(-nanos if minus else nanos, spelling)


def _ceiling_nanos(mantissa: int, scale: int) -> int:
    shift = scale + 9
    return int(mantissa * 10**shift if shift >= 0 else -(-mantissa // 10**-shift))


def _binary_spelling(units: int) -> str:
    for suffix, bits in reversed(_BINARY.items()):
        if units and units % (1 << bits) == 0:
            return f"{units >> bits}{suffix}"
    return str(units)


def _decimal_spelling(nanos: int, *, as_exponent: bool) -> str:
    mantissa, exponent = nanos, -9
    while mantissa % 1000 == 0:
        mantissa, exponent = mantissa // 1000, exponent + 3
    if as_exponent and exponent:
        return f"{mantissa}e{exponent}"
    # Past "E" Go has no suffix and writes the bare mantissa. The hash needs the same bytes.
    return f"{mantissa}{_DECIMAL_SUFFIX.get(exponent, '')}"
