"""What the policies that select one node ask of each config."""

from collections.abc import Iterator, Mapping

from controller.model.names import Ref
from controller.model.population_policies import DesiredCount

Selections = dict[Ref, dict[str, DesiredCount]]
"""By policy, and then by the config's name."""
DesiredCounts = Mapping[Ref, tuple[DesiredCount, ...]]
"""By config, in the order of the policies' names."""


class MergedCounts(DesiredCounts):
    """Merges the policies' counts lazily, as a policy may name thousands of unused configs."""

    __slots__ = ("_merged", "_selections")

    def __init__(self, selections: Selections) -> None:
        self._selections = selections
        self._merged: dict[Ref, tuple[DesiredCount, ...]] = {}

    def __getitem__(self, config: Ref) -> tuple[DesiredCount, ...]:
        if (merged := self._merged.get(config)) is None:
            namespace, name = config
            asking = [p for p, desired in self._selections.items() if name in desired]
            merged = tuple(self._selections[p][name] for p in sorted(asking) if p[0] == namespace)
            if not merged:
                raise KeyError(config)
            self._merged[config] = merged
        return merged

    def __iter__(self) -> Iterator[Ref]:
        return iter(
            {Ref(p[0], name) for p, desired in self._selections.items() for name in desired}
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, MergedCounts):
            return self._selections == other._selections
        return super().__eq__(other)
