"""Tries pools of several sizes, to find the smallest that makes enough starts hot."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from controller.model import names
from controller.model.accelerators import CLASS_PREFIX
from controller.model.fields import Json
from controller.model.names import Ref
from controller.simulation.scenario import Scenario

_POINTS = 8
_ANY_GPU_NODE = {"labelSelector": {}, "allocatableResources": {CLASS_PREFIX + "gpu": {"min": 1}}}


class Pool(NamedTuple):
    total: int
    """The launchers of each config."""
    preloads: bool
    """Whether the configs are given `preload: auto`. Else they stay as they are."""


class Sizing:
    def __init__(
        self, scenario: Scenario, gpus: dict[str, int], run: Callable[[Scenario], Json]
    ) -> None:
        """`run` returns a summary. The largest pool has a launcher for each GPU."""
        self.results: dict[Pool, Json] = {}
        self._scenario, self._run = scenario, run
        self._largest, self._per_node = sum(gpus.values()), max(gpus.values())
        notes = (each["metadata"].get("annotations", {}) for each in scenario.configs)
        self._variants = [False] if all(names.PRELOAD in each for each in notes) else [False, True]

    def smallest(self, target: float) -> Pool | None:
        """It takes for granted that a larger pool is no worse."""
        best = None
        for preloads in self._variants:
            most = best.total - 1 if best else self._largest
            pools = [Pool(total, preloads) for total in range(1, most + 1)]
            if pools and self.hot(pools[-1]) >= target:
                best = pools[bisect_left(pools, True, key=lambda each: self.hot(each) >= target)]
        return best

    def sweep(self) -> None:
        for preloads in self._variants:
            for step in range(1, _POINTS + 1):
                self.hot(Pool(max(self._largest * step // _POINTS, 1), preloads))

    def hot(self, pool: Pool) -> float:
        if pool not in self.results:
            configs = [
                _annotated(each, {names.PRELOAD: "auto"} if pool.preloads else {})
                for each in self._scenario.configs
            ]
            scenario = replace(self._scenario, configs=configs, policies=self.policies(pool))
            self.results[pool] = self._run(scenario)
        return float(self.results[pool]["hot"])

    def policies(self, pool: Pool) -> list[Json]:
        """Returns one for each config that has a model, with the selector that it had."""
        used = {
            (x["metadata"]["namespace"], x["spec"]["launcherConfigName"])
            for x in self._scenario.models
        }
        return [self._policy(Ref(*config), pool) for config in sorted(used)]

    def _policy(self, config: Ref, pool: Pool) -> Json:
        earlier = (
            each
            for each in self._scenario.policies
            if each["metadata"]["namespace"] == config.namespace
            for entry in each["spec"]["countForLauncher"]
            if entry["launcherConfigName"] == config.name
        )
        own = next(earlier, None)
        is_alone = own and len(own["spec"]["countForLauncher"]) == 1
        count = {"launcherConfigName": config.name, "launcherCount": self._per_node}
        return {
            "apiVersion": names.API_VERSION,
            "kind": "LauncherPopulationPolicy",
            "metadata": {
                "name": own["metadata"]["name"] if own and is_alone else config.name,
                "namespace": config.namespace,
                "annotations": {names.TOTAL: str(pool.total)},
            },
            "spec": {
                "enhancedNodeSelector": own["spec"]["enhancedNodeSelector"]
                if own
                else _ANY_GPU_NODE,
                "countForLauncher": [count],
            },
        }


def _annotated(item: Json, notes: dict[str, str]) -> Json:
    metadata = item["metadata"]
    return item | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | notes}}
