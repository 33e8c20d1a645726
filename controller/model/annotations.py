"""Reads our options from an object's annotations. A bad value raises an error that names it."""

from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from typing import Generic, NamedTuple, TypeVar

from controller.model import names
from controller.model.duration import parse_duration
from controller.model.fields import InvalidError, invalid, show
from controller.model.quantity import parse_quantity

T = TypeVar("T")

_MOST_WARNINGS = 5


class Amount(NamedTuple):
    """A number, or a percentage of some whole."""

    value: int
    percent: bool = False

    def of(self, whole: int) -> int:
        """A percentage is rounded up, as a Deployment's maxSurge is."""
        return -(-whole * self.value // 100) if self.percent else self.value


class Syntax(NamedTuple, Generic[T]):
    parse: Callable[[str], T]
    """Raises ValueError."""
    expected: str


def _switch(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _duration(text: str) -> float:
    if (seconds := parse_duration(text)) < 0:
        raise ValueError
    return seconds


def _whole(text: str, least: int, most: int) -> int:
    if not (len(text) < 10 and text.isascii() and text.isdigit() and least <= int(text) <= most):
        raise ValueError
    return int(text)


def _surge(text: str) -> Amount:
    percent = text.endswith("%")
    return Amount(_whole(text.removesuffix("%"), 1, 100 if percent else 10**6), percent)


def _memory(text: str) -> Amount:
    if text.endswith("%"):
        return Amount(_whole(text.removesuffix("%"), 0, 100), percent=True)
    nanos = parse_quantity(text).nanos
    # "55" or "500m" is a slip for "55%" or "500Mi", and would leave room for no launcher.
    if nanos and nanos < parse_quantity("1M").nanos:
        raise ValueError
    return Amount(nanos)


def _size(text: str) -> int:
    if (amount := _memory(text)).percent or not amount.value:
        raise ValueError
    return amount.value


def _object_name(text: str) -> str:
    if not names.is_object_name(text):
        raise ValueError
    return text


def whole_number(most: int, least: int = 0) -> Syntax[int]:
    expected = f"a whole number between {least} and {most}"
    return Syntax(lambda text: _whole(text, least, most), expected)


SWITCH = Syntax(_switch, '"true" or "false"')
DURATION = Syntax(_duration, 'a duration such as "10m"')
SURGE = Syntax(_surge, 'a number of nodes above 0, or a percentage such as "25%"')
MEMORY = Syntax(_memory, 'an amount of memory such as "64Gi", or a percentage such as "25%"')
SIZE = Syntax(_size, 'an amount of memory such as "16Gi"')
OBJECT_NAME = Syntax(_object_name, "the name of an object")


def read_option(annotations: Mapping[str, str], name: str, syntax: Syntax[T]) -> T | None:
    """Returns None if the annotation is absent."""
    if (text := annotations.get(name)) is None:
        return None
    try:
        return syntax.parse(text)
    except ValueError:
        raise invalid(f"metadata.annotations[{name}]", text, f"is not {syntax.expected}") from None


class OptionReader:
    """Reads several options of one object, and collects their errors by annotation."""

    def __init__(self, annotations: Mapping[str, str]) -> None:
        self.errors: dict[str, str] = {}
        self._annotations = annotations

    def read(self, name: str, syntax: Syntax[T]) -> T | None:
        try:
            return read_option(self._annotations, name, syntax)
        except InvalidError as error:
            self.errors[name] = str(error)
            return None

    def require_together(self, *options: str) -> None:
        if given := [name for name in options if name in self._annotations]:
            for name in (each for each in options if each not in given):
                self.errors[name] = f"metadata.annotations[{name}]: is required with {given[0]}"


def unknown_options(annotations: Mapping[str, str], known: Collection[str]) -> tuple[str, ...]:
    """Returns a warning for each annotation of ours that means nothing on this kind of object."""
    unknown = [name for name in annotations if name.startswith(names.OURS) and name not in known]
    spellings = [name.removeprefix(names.OURS) for name in known]
    return tuple(
        f"the annotation {show(name)} is unknown here and has no effect; the nearest is "
        f'"{names.OURS}{get_close_matches(name.removeprefix(names.OURS), spellings, 1, 0)[0]}"'
        for name in sorted(unknown)[:_MOST_WARNINGS]
    )
