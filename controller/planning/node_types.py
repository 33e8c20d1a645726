"""Groups nodes that no policy can tell apart, so that selectors run once per group."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from controller.model.nodes import Node
from controller.model.policies import Ask, Rule
from controller.model.quantity import format_nanos
from controller.model.selector import LabelClause
from controller.planning.counting import count

Ref = tuple[str, str]
"""A namespace and a name."""
Asks = Mapping[Ref, tuple[Ask, ...]]
"""By config, in the order of the policies' names."""
Trait = tuple[str, str | int | None]
"""A label and its value, a resource and its amount, or a label that merely exists."""
Signature = frozenset[Trait]

_ANY_VALUE = None


@dataclass(eq=False, slots=True)
class NodeType:
    signature: Signature
    nodes: set[str] = field(default_factory=set)
    selected_by: dict[Ref, dict[str, Ask]] = field(default_factory=dict)
    asks: Asks = field(default_factory=dict)


@dataclass(slots=True)
class _Label:
    """A label key that some policy mentions."""

    mentions: Counter[str | None] = field(default_factory=Counter)
    nodes_by_value: dict[str, set[str]] = field(default_factory=dict)

    def add(self, value: str | None, node: str) -> None:
        if value is not None:
            self.nodes_by_value.setdefault(value, set()).add(node)

    def remove(self, value: str | None, node: str) -> None:
        if value is not None:
            self.nodes_by_value[value].discard(node)
            if not self.nodes_by_value[value]:
                del self.nodes_by_value[value]

    def nodes_with(self, value: str | None) -> set[str]:
        if value is _ANY_VALUE:
            return set().union(*self.nodes_by_value.values())
        return self.nodes_by_value.get(value, set())


class NodeTypes:
    """A signature holds only the label values that policies name.

    So a policy that lists ten hostnames splits off ten nodes, not one type for each of 5,000.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.types: dict[Signature, NodeType] = {}
        self.evaluations = 0
        self._type_of: dict[str, NodeType] = {}
        self._rules: dict[Ref, Rule] = {}
        self._labels: dict[str, _Label] = {}
        self._resources: Counter[str] = Counter()

    def asks_of(self, node: str) -> Asks:
        node_type = self._type_of.get(node)
        return node_type.asks if node_type else {}

    def asks_if(self, node: Node) -> Asks:
        """What today's policies would ask of a node that is not in the fleet."""
        known = self.types.get(self._signature(node))
        return known.asks if known else _merged(self._selecting(node))

    def nodes_asked_for(self, config: Ref) -> Iterator[str]:
        for node_type in self.types.values():
            if config in node_type.asks:
                yield from node_type.nodes

    def describe(self, node: str) -> str:
        """The node's type, as the labels and resources that set it apart."""
        if node not in self._type_of:
            return "(node gone)"
        words: dict[str, str] = {}
        for name, value in self._type_of[node].signature:
            if value is not _ANY_VALUE:
                words[name] = f"{name}={format_nanos(value) if isinstance(value, int) else value}"
            words.setdefault(name, name)
        return ", ".join(sorted(words.values())) or "(any)"

    def count_selected(self, policy: Ref) -> int:
        return sum(len(each.nodes) for each in self.types.values() if policy in each.selected_by)

    def set_node(self, name: str, node: Node | None) -> None:
        old = self.nodes.pop(name, None)
        for key, label in self._labels.items():
            label.remove(old.labels.get(key) if old else None, name)
            label.add(node.labels.get(key) if node else None, name)
        if node is None:
            self._leave_type(name)
        else:
            self.nodes[name] = node
            self._retype([name])

    def set_rule(self, policy: Ref, rule: Rule | None) -> list[tuple[Ref, set[str]]]:
        """Returns each config whose asks changed, with the nodes on which they did."""
        old = self._rules.get(policy)
        if rule == old:
            return []
        # Types are split first and merged last, so each is uniform under both rules in between.
        if rule:
            self._retype(self._mention(rule, +1))
            self._rules[policy] = rule
        else:
            del self._rules[policy]
        changed = []
        for node_type in self.types.values():
            for config in self._reevaluate(node_type, policy, rule):
                changed.append((config, set(node_type.nodes)))
        if old:
            self._retype(self._mention(old, -1))
        return changed

    def _reevaluate(self, node_type: NodeType, policy: Ref, rule: Rule | None) -> set[Ref]:
        example = self.nodes[next(iter(node_type.nodes))]
        asks = self._evaluate(policy, rule, example) if rule else None
        if asks == node_type.selected_by.get(policy):
            return set()
        if asks is None:
            del node_type.selected_by[policy]
        else:
            node_type.selected_by[policy] = asks
        before, node_type.asks = node_type.asks, _merged(node_type.selected_by)
        return changed_configs(before, node_type.asks)

    def _mention(self, rule: Rule, step: int) -> set[str]:
        """Counts a rule's words in or out, and returns the nodes whose signature may change."""
        affected: set[str] = set()
        resources = [rule.count_per] if rule.count_per else []
        for clause in rule.clauses:
            if not isinstance(clause, LabelClause):
                resources.append(clause.resource)
                continue
            label = self._labels.get(clause.key) or self._index_label(clause.key)
            for value in clause.values or (_ANY_VALUE,):
                if count(label.mentions, value, step):
                    affected |= label.nodes_with(value)
            if not label.mentions:
                del self._labels[clause.key]
        for resource in resources:
            if count(self._resources, resource, step):
                affected |= {n.name for n in self.nodes.values() if resource in n.allocatable}
        return affected

    def _index_label(self, key: str) -> _Label:
        """The first mention of a key reads every node. An index of all labels would cost more."""
        label = self._labels[key] = _Label()
        for node in self.nodes.values():
            label.add(node.labels.get(key), node.name)
        return label

    def _signature(self, node: Node) -> Signature:
        amounts = node.allocatable
        traits: list[Trait] = [(r, amounts[r]) for r in self._resources if r in amounts]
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
                selected_by = self._selecting(node)
                node_type = NodeType(signature, set(), selected_by, _merged(selected_by))
                self.types[signature] = node_type
            if self._type_of.get(name) is not node_type:
                self._leave_type(name)
                self._type_of[name] = node_type
                node_type.nodes.add(name)

    def _leave_type(self, name: str) -> None:
        if node_type := self._type_of.pop(name, None):
            node_type.nodes.discard(name)
            if not node_type.nodes:
                del self.types[node_type.signature]

    def _selecting(self, node: Node) -> dict[Ref, dict[str, Ask]]:
        answers = ((ref, self._evaluate(ref, rule, node)) for ref, rule in self._rules.items())
        return {policy: asks for policy, asks in answers if asks is not None}

    def _evaluate(self, policy: Ref, rule: Rule, node: Node) -> dict[str, Ask] | None:
        self.evaluations += 1
        return rule.asks(policy[1], node)


def changed_configs(before: Asks, after: Asks) -> set[Ref]:
    return {config for config in {*before, *after} if before.get(config) != after.get(config)}


def _merged(selected_by: Mapping[Ref, Mapping[str, Ask]]) -> Asks:
    merged: dict[Ref, tuple[Ask, ...]] = {}
    for (namespace, _), asks in sorted(selected_by.items()):
        for config, ask in asks.items():
            merged[namespace, config] = (*merged.get((namespace, config), ()), ask)
    return merged
