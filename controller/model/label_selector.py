"""Kubernetes label selectors: those that the API server has validated, and those given as text."""

import re
from collections.abc import Mapping

from msgspec import Struct

from controller.model import names

_TERM = re.compile(
    r"\s*(?:!\s*(?P<absent>[^\s,()=!]+)|(?P<key>[^\s,()=!]+)"
    r"(?:\s*(?P<equals>==?|!=)\s*(?P<value>[^\s,()=!]*)|\s+(?P<among>in|notin)\s*\((?P<values>[^()]+)\))?"
    r")\s*(?:,(?!\s*\Z)|\Z)"
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", None: "Exists"}


class Expression(Struct, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        if self.operator in ("Gt", "Lt"):
            try:
                excess = int(labels[self.key]) - int(self.values[0])
            except (LookupError, ValueError):
                return False
            return excess > 0 if self.operator == "Gt" else excess < 0
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(Struct, frozen=True, rename="camel"):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        has_labels = self.match_labels.items() <= labels.items()
        return has_labels and all(each.matches(labels) for each in self.match_expressions)


def parse_label_selector(text: str) -> tuple[Expression, ...]:
    """Reads what `kubectl --selector` takes. Raises ValueError."""
    expressions: list[Expression] = []
    position = 0
    while position < len(text) or not expressions:
        if len(text) > 4096 or not (term := _TERM.match(text, position)):
            raise ValueError
        listed = term["values"] or term["value"]
        values = () if listed is None else tuple(each.strip() for each in listed.split(","))
        key, operator = term["key"], _OPERATORS[term["equals"] or term["among"]]
        if not (
            names.is_qualified_name(key or term["absent"])
            and all(map(names.is_label_value, values))
        ):
            raise ValueError
        expressions.append(
            Expression(key or term["absent"], operator if key else "DoesNotExist", values)
        )
        position = term.end()
    return tuple(expressions)
