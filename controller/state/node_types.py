"""Groups nodes that no policy can tell apart, so that selectors run once per group."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from controller.model.names import HOSTNAME, Ref
from controller.model.nodes import Node
from controller.model.population_policies import DesiredCount, Rule
from controller.model.quantity import UNIT, format_nanos
from controller.model.selector import LabelClause, RangeClause
from controller.state.counting import count, index, put
from controller.state.desired import DesiredCounts, MergedCounts, Selections

Trait = tuple[str, str | int | RangeClause | None]
"""A fact about a node that some policy tests.

It is a label with its value (None: the label exists), a resource with a range that it is in, or a
resource with the number of units that `count-per` multiplies by.
"""
Signature = frozenset[Trait]

_ANY_VALUE = None


@dataclass(eq=False, slots=True)
class NodeType:
    signature: Signature
    nodes: set[str] = field(default_factory=set)
    selected_by: Selections = field(default_factory=dict)
    desired: DesiredCounts = field(default_factory=dict)


@dataclass(slots=True)
class _Label:
    """A label key that some policy mentions."""

    mentions: Counter[str | None] = field(default_factory=Counter)
    nodes_by_value: dict[str, set[str]] = field(default_factory=dict)

    def note(self, value: str | None, node: str, present: bool) -> None:
        if value is not None:
            index(self.nodes_by_value, value, node, present)

    def nodes_with(self, value: str | None) -> set[str]:
        if value is _ANY_VALUE:
            return set().union(*self.nodes_by_value.values())
        return self.nodes_by_value.get(value, set())


class NodeTypes:
    """Groups nodes by signature: the label values that policies name, and the ranges they test.

    A policy that lists ten hostnames thus splits off ten nodes, not one type for each of 5,000.
    """

    def __init__(self, existing: Mapping[str, Collection[str]]) -> None:
        """`existing` lists the configs of each namespace. Changes to others are not reported."""
        self.nodes: dict[str, Node] = {}
        self.types: dict[Signature, NodeType] = {}
        self.rules: dict[Ref, Rule] = {}
        self.refused: set[Ref] = set()
        """The policies that `--max-keys` has refused. They select nodes, but ask for nothing."""
        self.evaluations = 0
        self._existing = existing
        self._type_of: dict[str, NodeType] = {}
        self._labels: dict[str, _Label] = {}
        self._ranges: Counter[RangeClause] = Counter()
        self._counted: Counter[str] = Counter()
        self._types_by_policy: dict[Ref, set[NodeType]] = {}
        self._types_by_trait: dict[Trait, set[NodeType]] = {}
        # A rule with an `In` clause is tried only on types that have one of its values.
        self._rules_by_trait: dict[Trait | None, set[Ref]] = {}
        self._desired: dict[Ref, dict[int, dict[str, DesiredCount]]] = {}  # by policy and units
        self._vanished: dict[Signature, DesiredCounts] = {}

    def desired_of(self, node: str) -> DesiredCounts:
        node_type = self._type_of.get(node)
        return node_type.desired if node_type else {}

    def desired_if(self, node: Node) -> DesiredCounts:
        """Returns what today's policies would ask of a node that is not in the cluster."""
        signature = self._signature(node)
        if known := self.types.get(signature):
            return known.desired
        if signature not in self._vanished:
            self._vanished[signature] = self._merged(self._selecting(node, signature))
        return self._vanished[signature]

    def selections_of(self, node: str) -> Selections:
        node_type = self._type_of.get(node)
        return node_type.selected_by if node_type else {}

    def configs_asked_of(self, node: str) -> set[tuple[str, str]]:
        selections = self.selections_of(node).items()
        return {
            (policy.namespace, config)
            for policy, desired in selections
            if policy not in self.refused
            for config in self.existing_among(policy[0], desired)
        }

    def existing_among(self, namespace: str, configs: Mapping[str, object]) -> Collection[str]:
        return configs.keys() & self._existing.get(namespace, ())

    def types_of(self, policy: Ref) -> Collection[NodeType]:
        """Returns the types that the policy selects."""
        return self._types_by_policy.get(policy, ())

    def nodes_asked_for(self, config: Ref) -> Iterator[str]:
        types = {
            node_type
            for policy, rule in self.rules.items()
            if config[1] in rule.counts and policy[0] == config[0] and policy not in self.refused
            for node_type in self.types_of(policy)
        }
        for node_type in types:
            yield from node_type.nodes

    def count_selected(self, policy: Ref) -> int:
        return sum(len(each.nodes) for each in self.types_of(policy))

    def describe(self, node: str) -> str:
        """Returns the node's type, as the labels and resources that set it apart."""
        if node not in self._type_of:
            return "(node gone)"
        traits: dict[str, list[str | int | RangeClause]] = {}
        for name, value in self._type_of[node].signature:
            traits.setdefault(name, []).extend(() if value is _ANY_VALUE else (value,))
        return ", ".join(sorted(_in_words(*each) for each in traits.items())) or "(any)"

    def set_node(self, name: str, node: Node | None) -> None:
        old = self.nodes.pop(name, None)
        for key, label in self._labels.items():
            label.note(old.labels.get(key) if old else None, name, False)
            label.note(node.labels.get(key) if node else None, name, True)
        if node is None:
            self._leave_type(name)
        else:
            self.nodes[name] = node
            self._retype([name])

    def change_rule(self, policy: Ref, rule: Rule | None) -> list[tuple[list[str], set[str]]]:
        """Sets a policy's rule. Returns each node type's changed configs, with the type's nodes."""
        old = self.rules.get(policy)
        if rule == old:
            return []
        self._vanished.clear()
        # Types are split first and merged last, so each is uniform under both rules in between.
        if rule:
            self._retype(self._mention(rule, +1))
        for each, present in ((old, False), (rule, True)):
            for trait in _anchors(each) if each else ():
                index(self._rules_by_trait, trait, policy, present)
        put(self.rules, policy, rule)
        self._desired.pop(policy, None)

        changed = []
        candidates = self._candidates(rule) if rule else set()
        for node_type in {*self.types_of(policy), *candidates}:
            example = self.nodes[next(iter(node_type.nodes))]
            before = node_type.selected_by.get(policy)
            after = self._evaluate(policy, example) if node_type in candidates else None
            if before == after:
                continue
            self._select(node_type, policy, after)
            before, after = before or {}, after or {}
            named = self.existing_among(policy[0], before | after)
            if configs := [name for name in named if before.get(name) != after.get(name)]:
                changed.append((configs, set(node_type.nodes)))
        if old:
            self._retype(self._mention(old, -1))
        return changed

    def set_refused(self, policy: Ref, refused: bool) -> None:
        (self.refused.add if refused else self.refused.discard)(policy)
        self._vanished.clear()
        for node_type in self.types_of(policy):
            node_type.desired = self._merged(node_type.selected_by)

    def _select(
        self, node_type: NodeType, policy: Ref, desired: dict[str, DesiredCount] | None
    ) -> None:
        # A copy, as a node's grace may still refer to the selections of before.
        node_type.selected_by = dict(node_type.selected_by)
        put(node_type.selected_by, policy, desired)
        index(self._types_by_policy, policy, node_type, desired is not None)
        node_type.desired = self._merged(node_type.selected_by)

    def _candidates(self, rule: Rule) -> set[NodeType]:
        traits = [trait for trait in _anchors(rule) if trait]
        if not traits:
            return set(self.types.values())
        return {each for trait in traits for each in self._types_by_trait.get(trait, ())}

    def _mention(self, rule: Rule, step: int) -> set[str]:
        """Adds or removes a rule's clauses, and returns the nodes whose signature may change."""
        affected: set[str] = set()
        for clause in rule.clauses:
            if isinstance(clause, RangeClause):
                if count(self._ranges, clause, step):
                    affected.update(n.name for n in self.nodes.values() if clause.accepts(n))
                continue
            label = self._labels.get(clause.key) or self._index_label(clause.key)
            for value in clause.values or (_ANY_VALUE,):
                if count(label.mentions, value, step):
                    affected |= label.nodes_with(value)
            if not label.mentions:
                del self._labels[clause.key]
        if rule.count_per and count(self._counted, rule.count_per, step):
            affected.update(n.name for n in self.nodes.values() if rule.count_per in n.allocatable)
        return affected

    def _index_label(self, key: str) -> _Label:
        """Indexes all nodes by one label, on its first mention. Indexing every label costs more."""
        label = self._labels[key] = _Label()
        for node in self.nodes.values():
            label.note(node.labels.get(key), node.name, True)
        return label

    def _signature(self, node: Node) -> Signature:
        amounts = node.allocatable
        traits: list[Trait] = [(r, amounts[r] // UNIT) for r in self._counted if r in amounts]
        traits += [(clause.resource, clause) for clause in self._ranges if clause.accepts(node)]
        for key, label in self._labels.items():
            if (value := node.labels.get(key)) is not None:
                traits += [(key, v) for v in (value, _ANY_VALUE) if v in label.mentions]
        return frozenset(traits)

    def _retype(self, names: Iterable[str]) -> None:
        for name in names:
            node = self.nodes[name]
            signature = self._signature(node)
            node_type = self.types.get(signature)
            if node_type is None:
                selections = self._selecting(node, signature)
                node_type = NodeType(signature, set(), selections, self._merged(selections))
                self._index_type(node_type, True)
            if self._type_of.get(name) is not node_type:
                self._leave_type(name)
                self._type_of[name] = node_type
                node_type.nodes.add(name)

    def _leave_type(self, name: str) -> None:
        if node_type := self._type_of.pop(name, None):
            node_type.nodes.discard(name)
            if not node_type.nodes:
                self._index_type(node_type, False)

    def _index_type(self, node_type: NodeType, present: bool) -> None:
        put(self.types, node_type.signature, node_type if present else None)
        for trait in node_type.signature:
            index(self._types_by_trait, trait, node_type, present)
        for policy in node_type.selected_by:
            index(self._types_by_policy, policy, node_type, present)

    def _selecting(self, node: Node, signature: Signature) -> Selections:
        policies = {p for trait in (None, *signature) for p in self._rules_by_trait.get(trait, ())}
        answers = ((policy, self._evaluate(policy, node)) for policy in policies)
        return {policy: desired for policy, desired in answers if desired is not None}

    def _evaluate(self, policy: Ref, node: Node) -> dict[str, DesiredCount] | None:
        self.evaluations += 1
        rule = self.rules[policy]
        if (units := rule.units(node)) is None:
            return None
        by_units = self._desired.setdefault(policy, {})
        if units not in by_units:
            by_units[units] = rule.desired(policy[1], units)
        return by_units[units]

    def _merged(self, selections: Selections) -> DesiredCounts:
        if self.refused:
            selections = {p: desired for p, desired in selections.items() if p not in self.refused}
        return MergedCounts(selections)


def _anchors(rule: Rule) -> list[Trait | None]:
    """Returns traits of which every selected node has one, or [None] if the rule has none."""
    clauses = (c for c in rule.clauses if isinstance(c, LabelClause) and c.operator == "In")
    narrowest = min(clauses, key=lambda c: (c.key != HOSTNAME, len(c.values)), default=None)
    return [(narrowest.key, value) for value in narrowest.values] if narrowest else [None]


def _in_words(name: str, traits: list[str | int | RangeClause]) -> str:
    ranges = []
    for trait in traits:
        if not isinstance(trait, RangeClause):
            return f"{name}={format_nanos(trait * UNIT) if isinstance(trait, int) else trait}"
        ranges.append(trait)
    least = max((each.least for each in ranges if each.least), default=None)
    most = min((each.most for each in ranges if each.most), default=None)
    if least and most:
        return f"{name}={least.spelling}..{most.spelling}"
    return name + (f">={least.spelling}" if least else f"<={most.spelling}" if most else "")
