"""How a setting is read, from a flag or else from its POPULATOR_* variable."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import click

from controller.cli.errors import BadInput
from controller.model import annotations
from controller.model.accelerators import Accelerators, parse_rows
from controller.model.duration import format_duration, parse_duration
from controller.model.fields import InvalidError, show
from controller.model.names import is_label_value, is_object_name, is_qualified_name
from controller.model.nodes import DrainLabels


@dataclass(frozen=True)
class Kind:
    metavar: str
    parse: Callable[[str], Any]
    """Raises ValueError."""
    expected: str
    example: str
    spell: Callable[[Any], str] = str
    repeats: bool = False
    """A flag that is given several times means the comma-separated list of its values."""


def _checked(parse: Callable[[str], Any], accepts: Callable[[Any], object]) -> Callable[[str], Any]:
    def check(text: str) -> Any:
        value = parse(text)
        if not accepts(value):
            raise ValueError
        return value

    return check


def whole(least: int, most: int, example: int) -> Kind:
    parse = _checked(int, lambda number: least <= number <= most)
    return Kind("N", parse, f"a whole number from {least} to {most}", str(example))


def duration(least: float) -> Kind:
    parse = _checked(parse_duration, lambda seconds: seconds >= least)
    expected = f"a duration of {format_duration(least)} or more, with a unit"
    return Kind("DURATION", parse, expected, "1m30s", format_duration)


def choice(*choices: str) -> Kind:
    parse = _checked(str, lambda text: text in choices)
    return Kind("|".join(choices), parse, f"one of {', '.join(choices)}", choices[-1])


def _is_namespace(text: str) -> bool:
    return is_object_name(text) and len(text) <= 63 and "." not in text


def _namespaces(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def _accelerators(text: str) -> Accelerators:
    # Late, as nothing else makes a controller in a cluster load a YAML parser.
    from controller.cli.files.documents import read_value

    return Accelerators(parse_rows(read_value(text)))


def _labels(text: str) -> DrainLabels:
    labels = []
    for item in text.split(","):
        key, equals, value = item.strip().partition("=")
        if not (is_qualified_name(key) and is_label_value(value)):
            raise ValueError
        labels.append((key, value if equals else None))
    return tuple(labels)


LABELS = Kind("KEY[=VALUE],...", _labels, "a list of node labels", "example.com/upgrading=true")
MEMORY = Kind("QUANTITY|N%", annotations.MEMORY.parse, annotations.MEMORY.expected, "25%")
TEXT = Kind("TEXT", str, "text", "text")
NAME = Kind("NAME", _checked(str, is_object_name), "a Kubernetes object name", "my-name")
NAMESPACE = Kind("NAME", _checked(str, _is_namespace), "a namespace", "models")
NAMESPACES = Kind(
    "NAME[,NAME]",
    _checked(_namespaces, lambda names: names and all(map(_is_namespace, names))),
    "a list of namespaces",
    "team-a,team-b",
    repeats=True,
)
NAMES = Kind(
    "NAME[,NAME]",
    _checked(_namespaces, lambda names: all(map(is_object_name, names))),
    "a list of object names",
    "one,other",
)
SWITCH = Kind(
    "[true|false]",
    lambda text: click.BOOL(_checked(str, str.strip)(text)),
    "true or false",
    "true",
    lambda value: str(value).lower(),
)
RATE = Kind(
    "N", _checked(float, lambda n: 0 <= n < math.inf), "a number, 0 or more", "200", "{:g}".format
)
ACCELERATORS = Kind(
    "ROWS|FILE",
    _accelerators,
    "a YAML list of accelerator rows, or a file with one",
    "[{resource: example.com/gpu, class: gpu}]",
)


class _Unsplit(click.types.StringParamType):
    """Click splits the variable of a repeatable flag at spaces. No variable holds a NUL."""

    envvar_list_splitter = "\0"


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Kind
    help: str
    default: Any = None
    short: str = ""

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def variable(self) -> str:
        return f"POPULATOR_{self.field.upper()}"

    @property
    def spelled_default(self) -> str:
        return "" if self.default in (None, "", ()) else self.kind.spell(self.default)

    def option(self, *, from_environment: bool = True) -> click.Option:
        switch: dict[str, Any] = {"is_flag": False, "flag_value": "true"}
        default = f"  [default: {self.spelled_default}]" if self.spelled_default else ""
        return click.Option(
            [*filter(None, [self.short]), f"--{self.name}", self.field],
            envvar=self.variable if from_environment else None,
            metavar=self.kind.metavar,
            help=self.help + default,
            callback=self._convert,
            type=_Unsplit(),
            multiple=self.kind.repeats,
            **(switch if self.kind is SWITCH else {}),
        )

    def _convert(
        self, context: click.Context, option: click.Parameter, given: str | tuple[str, ...] | None
    ) -> Any:
        if given is None or given == ():
            return self.default
        texts = (given,) if isinstance(given, str) else given
        # Go's flags allow -n=models and -v=4.
        text = ",".join(each.removeprefix("=") if self.short else each for each in texts)
        try:
            return self.kind.parse(text)
        except (ValueError, click.BadParameter) as error:
            source = context.get_parameter_source(self.field)
            from_variable = source is click.core.ParameterSource.ENVIRONMENT
            name = self.variable if from_variable else f"--{self.name}"
            explains = isinstance(error, InvalidError) and self.kind is ACCELERATORS
            raise BadInput(
                f"{name}: {show(text)} is not {self.kind.expected}"
                f"{f' ({error})' if explains else ''}; for example {name}={self.kind.example}"
            ) from None


class CommandWithArguments(click.Command):
    """A command whose switches take the next word only if it is a boolean, so `-A NODE` works."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {
            spelling: f"{each.opts[-1]}=true"
            for each in self.params
            if each.metavar == SWITCH.metavar
            for spelling in each.opts
        }
        words = [
            word if _is_switch_value(following) else switches.get(word, word)
            for word, following in pairwise([*args, ""])
        ]
        return super().parse_args(ctx, words)


def _is_switch_value(word: str) -> bool:
    try:
        SWITCH.parse(word)
    except (ValueError, click.BadParameter):
        return False
    return True


def without_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that the user gave the running command, by flag or by variable."""
    context = click.get_current_context(silent=True)
    default = click.core.ParameterSource.DEFAULT
    return {
        name: value
        for name, value in values.items()
        if context is None or context.get_parameter_source(name) is not default
    }


def with_flags(*groups: Iterable[Flag]) -> Callable[[click.Command], click.Command]:
    def decorate(command: click.Command) -> click.Command:
        command.params += [flag.option() for group in groups for flag in group]
        return command

    return decorate
