"""LauncherPopulationPolicies. A bad one decodes too, as a record that carries its errors."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from msgspec import Struct, structs

from controller.model import names
from controller.model.accelerators import CLASS_PREFIX, Accelerators
from controller.model.annotations import OptionReader, Syntax, unknown_options, whole_number
from controller.model.fields import (
    InvalidError,
    Json,
    as_integer,
    as_list,
    as_map,
    as_text,
    invalid,
    required,
)
from controller.model.nodes import Node
from controller.model.quantity import UNIT
from controller.model.schedules import Schedule, read_schedule
from controller.model.selector import Clause, parse_selector
from controller.model.wire import ANYTHING, Encoded, Metadata, decode_as, split_custom

DEFAULT_NODE_LIMIT = 256
_LARGEST_TOTAL = 10**6
_COUNTS = "spec.countForLauncher"
_NATIVE_RESOURCES = ("cpu", "memory", "pods", "ephemeral-storage")


class DesiredCount(Struct, frozen=True):
    """What one policy asks of one config on one node."""

    policy: str
    count: int
    spare: int = 0
    clamped: bool = False
    lacks_resource: bool = False
    """The count is 0 only because the node has none of the policy's `count-per` resource."""

    def wanted(self, demand: int) -> int:
        return max(self.count, demand + self.spare) if self.spare else self.count


class Rule(Struct, frozen=True):
    """The meaning of a valid policy."""

    clauses: tuple[Clause, ...]
    counts: Mapping[str, int]
    count_per: str = ""
    spare: int = 0
    node_limit: int = DEFAULT_NODE_LIMIT
    total: int | None = None
    """Launchers of each config over all nodes. The counts are then the most on one node."""
    spread_by: str = ""

    def first_failure(self, node: Node) -> Clause | None:
        for clause in self.clauses:
            if not clause.accepts(node):
                return clause
        return None

    def units(self, node: Node) -> int | None:
        """Returns what the counts are multiplied by on this node, or None if it is not selected."""
        if self.first_failure(node) is not None:
            return None
        return max(node.allocatable.get(self.count_per, 0) // UNIT, 0) if self.count_per else 1

    def desired(self, policy: str, units: int) -> dict[str, DesiredCount]:
        """By config name."""
        return {
            config: DesiredCount(
                policy,
                min(count * units, self.node_limit),
                self.spare,
                clamped=count * units > self.node_limit,
                lacks_resource=not units,
            )
            for config, count in self.counts.items()
        }

    def desired_on(self, policy: str, node: Node) -> dict[str, DesiredCount] | None:
        """By config name, or None if the node is not selected."""
        units = self.units(node)
        return None if units is None else self.desired(policy, units)


class Policy(Struct, frozen=True):
    meta: Metadata
    status: Json
    rule: Rule | None
    """None if the policy is invalid."""
    errors: tuple[str, ...]
    configs: frozenset[str] | None
    """The configs that it names, valid or not. None if the names cannot be read."""
    warnings: tuple[str, ...] = ()
    schedule: Schedule | None = None

    def at(self, now: float) -> "Policy":
        """Returns the policy as it acts now. Outside its windows, it asks for nothing."""
        if not (self.schedule and self.rule) or self.schedule.is_open(now):
            return self
        counts, total = dict.fromkeys(self.rule.counts, 0), self.rule.total and 0
        return structs.replace(
            self, rule=structs.replace(self.rule, counts=counts, spare=0, total=total)
        )


def decode_policy(
    encoded: Encoded, accelerators: Accelerators, node_limit: int = DEFAULT_NODE_LIMIT
) -> Policy:
    meta, encoded_spec, status = split_custom(encoded)
    errors: list[str] = []

    @contextmanager
    def noting() -> Iterator[None]:
        """Faults in different parts are reported together."""
        try:
            yield
        except InvalidError as error:
            errors.append(str(error))

    spec: Json = {}
    with noting():
        spec = as_map(required(decode_as(ANYTHING, encoded_spec), "spec"), "spec")
    if errors:
        return Policy(meta, status, None, tuple(errors), None)

    clauses: tuple[Clause, ...] = ()
    entries: list[tuple[str, object]] | None = None
    counts: dict[str, int] = {}
    count_per = ""
    with noting():
        selector = spec.get("enhancedNodeSelector")
        clauses = parse_selector(selector, "spec.enhancedNodeSelector", accelerators)
    with noting():
        entries = _entries(spec.get("countForLauncher"))
    for index, (config, written) in enumerate(entries or ()):
        with noting():
            count = _count(written, f"{_COUNTS}[{index}].launcherCount", node_limit)
            counts[config] = max(count, counts.get(config, 0))
    with noting():
        count_per = _count_per(meta.annotations.get(names.COUNT_PER), accelerators)
    reader = OptionReader(meta.annotations)
    spare = reader.read(names.SPARE, whole_number(node_limit)) or 0
    total = reader.read(names.TOTAL, whole_number(_LARGEST_TOTAL))
    spread_by = reader.read(names.SPREAD_BY, _LABEL_KEY) or ""
    schedule = read_schedule(reader)
    errors += reader.errors.values()
    warnings = unknown_options(meta.annotations, names.POLICY_OPTIONS)
    if spread_by and names.TOTAL not in meta.annotations:
        warnings += (f"{names.SPREAD_BY} has no effect without {names.TOTAL}",)

    rule = None if errors else Rule(clauses, counts, count_per, spare, node_limit, total, spread_by)
    configs = None if entries is None else frozenset(config for config, _ in entries)
    return Policy(meta, status, rule, tuple(errors), configs, warnings, schedule)


def _entries(value: object) -> list[tuple[str, object]]:
    entries = []
    for index, item in enumerate(as_list(required(value, _COUNTS), _COUNTS)):
        entry = as_map(item, f"{_COUNTS}[{index}]")
        path = f"{_COUNTS}[{index}].launcherConfigName"
        config = as_text(entry.get("launcherConfigName"), path)
        if not names.is_object_name(config):
            raise invalid(path, config, "cannot be the name of a LauncherConfig")
        entries.append((config, entry.get("launcherCount")))
    return entries


def _count(value: object, path: str, node_limit: int) -> int:
    count = as_integer(value, path)
    if not 0 <= count <= node_limit:
        raise invalid(path, value, f"is not between 0 and {node_limit}, the limit per node")
    return count


def _count_per(name: str | None, accelerators: Accelerators) -> str:
    if name is None:
        return ""
    path = f"metadata.annotations[{names.COUNT_PER}]"
    if name in accelerators.classes:
        return CLASS_PREFIX + name
    # No node can have such a resource. Taking it as zero would empty the pool.
    if "/" not in name and name not in _NATIVE_RESOURCES and not name.startswith("hugepages-"):
        known = ", ".join(accelerators.classes)
        problem = f'is not a resource such as "nvidia.com/gpu", or an accelerator class ({known})'
        raise invalid(path, name, problem)
    return accelerators.check_name(name, path)


def _label_key(text: str) -> str:
    if not names.is_qualified_name(text):
        raise ValueError
    return text


_LABEL_KEY = Syntax(_label_key, 'a label key such as "topology.kubernetes.io/zone"')


def any_applies(desired: Iterable[DesiredCount]) -> bool:
    """Whether a policy has set a count. A `count-per` that the node lacks may be a typo."""
    return not all(each.lacks_resource for each in desired)


def wanted_by(desired: Iterable[DesiredCount], demand: int) -> int:
    """Returns the larger of demand and what the policies ask for."""
    return max([demand, *(ask.wanted(demand) for ask in desired)])
