"""A policy's node selector: a list of clauses, each of which can say why a node fails it."""

from msgspec import Struct

from controller.model import names
from controller.model.accelerators import Accelerators
from controller.model.fields import (
    InvalidError,
    as_list,
    as_map,
    as_text,
    invalid,
    refuse_unknown,
    required,
)
from controller.model.nodes import Node
from controller.model.quantity import Quantity, format_nanos, parse_quantity

OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_TAKES_VALUES = ("In", "NotIn")


class LabelClause(Struct, frozen=True):
    key: str
    operator: str
    values: frozenset[str] = frozenset()

    def accepts(self, node: Node) -> bool:
        value = node.labels.get(self.key)
        found = value in self.values if self.values else value is not None
        return found == (self.operator in ("In", "Exists"))

    def complaint(self, node: Node) -> str:
        listed = ", ".join(value or '""' for value in sorted(self.values)[:8])
        listed += ", ..." if len(self.values) > 8 else ""
        needs = {
            "In": listed if len(self.values) == 1 else f"one of {listed}",
            "NotIn": f"none of {listed}",
            "Exists": "to exist",
            "DoesNotExist": "to be absent",
        }[self.operator]
        actual = node.labels.get(self.key, "absent") or '""'
        return f"label {self.key} is {actual}, needs {needs}"


class RangeClause(Struct, frozen=True):
    resource: str
    least: Quantity | None
    most: Quantity | None

    def accepts(self, node: Node) -> bool:
        amount = node.allocatable.get(self.resource)
        return (
            amount is not None
            and (self.least is None or self.least.nanos <= amount)
            and (self.most is None or amount <= self.most.nanos)
        )

    def complaint(self, node: Node) -> str:
        amount = node.allocatable.get(self.resource)
        if amount is None:
            return f"{self.resource} is not among the node's allocatable resources"
        if self.most and amount > self.most.nanos:
            needs = f"at most {self.most.spelling}"
        else:
            needs = f"at least {self.least.spelling if self.least else 0}"
        return f"{self.resource} is {format_nanos(amount)}, needs {needs}"


Clause = LabelClause | RangeClause


def parse_selector(value: object, path: str, accelerators: Accelerators) -> tuple[Clause, ...]:
    selector = as_map(required(value, path), path)
    refuse_unknown(selector, path, "labelSelector", "allocatableResources")
    labels_path, ranges_path = f"{path}.labelSelector", f"{path}.allocatableResources"
    ranges = as_map(selector.get("allocatableResources"), ranges_path)
    return (
        *_label_clauses(required(selector.get("labelSelector"), labels_path), labels_path),
        *(
            _range(accelerators.check_name(name, ranges_path), bounds, f"{ranges_path}[{name}]")
            for name, bounds in ranges.items()
        ),
    )


def _label_clauses(value: object, path: str) -> list[LabelClause]:
    selector = as_map(value, path)
    refuse_unknown(selector, path, "matchLabels", "matchExpressions")
    labels_path, expressions_path = f"{path}.matchLabels", f"{path}.matchExpressions"
    clauses = [
        LabelClause(
            _key(key, labels_path), "In", frozenset([_value(wanted, f"{labels_path}[{key}]")])
        )
        for key, wanted in as_map(selector.get("matchLabels"), labels_path).items()
    ]
    for index, item in enumerate(as_list(selector.get("matchExpressions"), expressions_path)):
        clauses.append(_expression(item, f"{expressions_path}[{index}]"))
    return clauses


def _expression(value: object, path: str) -> LabelClause:
    expression = as_map(value, path)
    refuse_unknown(expression, path, "key", "operator", "values")
    key = _key(expression.get("key"), f"{path}.key")
    operator = as_text(expression.get("operator"), f"{path}.operator")
    if operator not in OPERATORS:
        letters = "".join(filter(str.isalpha, operator[:20])).lower()
        near = [known for known in OPERATORS if known.lower() == letters]
        hint = f'did you mean "{near[0]}"?' if near else f"use one of {', '.join(OPERATORS)}"
        raise invalid(f"{path}.operator", operator, f"is not an operator; {hint}")
    values = as_list(expression.get("values"), f"{path}.values")
    if bool(values) != (operator in _TAKES_VALUES):
        needs = f"takes no values, but has {len(values)}" if values else "needs at least one value"
        raise InvalidError(f'{path}.values: operator "{operator}" {needs}')
    checked = (_value(item, f"{path}.values[{index}]") for index, item in enumerate(values))
    return LabelClause(key, operator, frozenset(checked))


def _key(value: object, path: str) -> str:
    key = as_text(value, path)
    if not names.is_qualified_name(key):
        raise invalid(path, key, "is not a valid label key")
    return key


def _value(value: object, path: str) -> str:
    text = as_text(value, path)
    if not names.is_label_value(text):
        raise invalid(path, text, "is not a valid label value")
    return text


def _range(resource: str, value: object, path: str) -> RangeClause:
    bounds = as_map(value, path)
    refuse_unknown(bounds, path, "min", "max")
    least, most = (
        None if bounds.get(end) is None else parse_quantity(bounds[end], f"{path}.{end}")
        for end in ("min", "max")
    )
    if least and most and least.nanos > most.nanos:
        raise invalid(f"{path}.min", bounds["min"], f"is above max {most.spelling}")
    return RangeClause(resource, least, most)
