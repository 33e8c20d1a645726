"""Compares set-ups, and looks for the smallest one that makes enough starts hot."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from controller.model.fields import Json
from controller.simulation import setups
from controller.simulation.runner import Runner
from controller.simulation.scenario import Scenario
from controller.simulation.summary import faults_of, lacks_gpus
from controller.state.gpus import gpu_count

AS_GIVEN, AUTO = "the files as they are", "preload: auto"
_LEAST_GAIN = 0.01
_PLOTTED_TOTALS = 8
# Each run builds the whole fleet, so a large fleet is tried with fewer totals, and one seed.
_OTHER_SEEDS, _MOST_NODES_FOR_OTHER_SEEDS = 2, 1000
_MOST_TOTALS, _FEWEST_TOTALS, _NODES_IN_ALL_RUNS = 32, 3, 10_000


class Setup(NamedTuple):
    name: str
    scenario: Scenario
    adds_preload: bool = False
    total: int | None = None
    is_mild: bool = True
    """It leaves `maxInstances`, utilizations and declared spares as they are."""

    def with_total(self, total: int) -> "Setup":
        scenario = setups.with_total(self.scenario, total)
        return self._replace(name=f"{self.name}, total: {total}", scenario=scenario, total=total)


class Result(NamedTuple):
    setup: Setup
    summary: Json

    @property
    def hot(self) -> float:
        return float(self.summary["hot"])

    @property
    def is_sound(self) -> bool:
        return not (faults_of(self.summary) or lacks_gpus(self.summary))

    def gains_on(self, other: "Result") -> bool:
        is_hotter = self.hot >= other.hot + _LEAST_GAIN
        return is_hotter or len(faults_of(self.summary)) < len(faults_of(other.summary))


def run_all(runner: Runner, tried: Sequence[Setup], least_hot: float = 0.0) -> list[Result]:
    """Runs the set-ups, and returns the results of those that were not given up early."""
    summaries = runner.run([each.scenario for each in tried], least_hot)
    return [Result(setup, each) for setup, each in zip(tried, summaries, strict=True) if each]


def compare(runner: Runner, given: Scenario) -> list[Result]:
    """Runs three set-ups, and adds each single change to the last that gains something."""
    auto = setups.with_auto(given)
    basic = [Setup("no steering", setups.unsteered(given)), Setup(AS_GIVEN, given)]
    results = run_all(runner, [*basic, Setup(AUTO, auto)])
    base, utilization = results[-1], setups.lower_utilization(given)
    if base.hot > 1 - _LEAST_GAIN and base.is_sound:
        return results
    changes = {
        "DRA": setups.with_dra(auto),
        "maxInstances: 1": setups.with_one_instance(auto),
        f"--gpu-memory-utilization {utilization:g}": setups.with_utilization(auto, utilization),
    }
    if base.summary["outOfMemory"]:
        changes["a higher memory limit"] = setups.with_memory_limit(auto)
    further = run_all(runner, [Setup(f"auto, and {x}", y) for x, y in changes.items()])
    return results + [each for each in further if each.gains_on(base)]


class Sizing:
    def __init__(self, runner: Runner, given: Scenario) -> None:
        self.results: list[Result] = []
        self._runner, self._given = runner, given
        steered = setups.repaired(given)
        auto = setups.with_auto(steered)
        self._mild = [Setup("steering", steered)] if auto != steered else []
        self._mild.append(Setup(AUTO, auto, auto != steered))
        gpus, models = [gpu_count(each) for each in given.fleet()], len(given.models)
        # Each model could sleep on each GPU, but only starts and preloads leave sleepers.
        self._largest = min(sum(gpus) * (models + 1), len(runner.arrivals) + models * max(gpus))

    def search(self, target: float) -> Result:
        """Returns the sound set-up with the fewest launchers that reaches the target.

        Failing that it returns the hottest sound one, or else the hottest of all. It edits
        `maxInstances` and the models only if a pool and `preload: auto` do not suffice.
        """
        probes = self._probe(self._mild)
        if all(lacks_gpus(each.summary) for each in probes):
            return self._best(target)
        for setup in reversed(self._mild):
            self._scan(setup, target)
        for setup in self._stronger():
            if _reaches(best := self._best(target), target):
                return best
            if any(_reaches(each, target) for each in self._probe([setup])):
                self._scan(setup, target)
        return self._best(target)

    def sweep(self) -> None:
        """Runs evenly spaced totals, for the plot."""
        steps = range(1, _PLOTTED_TOTALS + 1)
        totals = sorted({max(self._largest * step // _PLOTTED_TOTALS, 1) for step in steps})
        self._run([setup.with_total(total) for setup in self._mild for total in totals])

    def sizes(self) -> list[Json]:
        """Returns the hot share of each total of a mild set-up that was run to the end."""
        found = {
            (setup.total, setup.adds_preload): summary["hot"]
            for setup, summary in self.results
            if setup.total and setup.is_mild
        }
        return [{"total": x, "addsPreload": y, "hot": hot} for (x, y), hot in sorted(found.items())]

    def _stronger(self) -> list[Setup]:
        """Returns set-ups that each add one more change to `preload: auto`."""
        given, utilization = self._given, setups.lower_utilization(self._given)
        single = setups.with_auto(setups.repaired(setups.with_one_instance(given)))
        lowered = setups.with_utilization(single, utilization)
        steps = {
            "maxInstances: 1": single,
            f"--gpu-memory-utilization {utilization:g}": lowered,
            "declared spares": setups.with_spares(lowered, self._runner.arrivals),
        }
        found = [self._mild[-1]]
        for change, scenario in steps.items():
            if scenario != (last := found[-1]).scenario:
                name = f"{last.name}, {change}"
                found.append(Setup(name, scenario, last.adds_preload, is_mild=False))
        return found[1:]

    def _probe(self, tried: list[Setup]) -> list[Result]:
        """Runs each set-up with its policies as they are, and with the largest total."""
        return self._run([*tried, *(each.with_total(self._largest) for each in tried)])

    def _scan(self, setup: Setup, target: float) -> None:
        """Tries totals from the smallest up, as a larger one can be worse than a smaller."""
        best = self._best(target)
        least_hot = min(target, best.hot) if best.is_sound else target
        largest = best.summary["launchers"] if _reaches(best, target) else self._largest
        totals = self._totals(int(min(largest, self._largest)))
        for at in range(0, len(totals), self._runner.workers):
            batch = [setup.with_total(x) for x in totals[at : at + self._runner.workers]]
            for result in run_all(self._runner, batch, least_hot):
                self.results.append(result)
                if _reaches(result, target) and self._with_other_seeds(result).is_sound:
                    return

    def _totals(self, largest: int) -> list[int]:
        """Returns every small total, and larger ones in growing steps."""
        count = min(max(_NODES_IN_ALL_RUNS // len(self._given.nodes), _FEWEST_TOTALS), _MOST_TOTALS)
        totals = [1]
        while totals[-1] < largest:
            factor = (largest / totals[-1]) ** (1 / max(count - len(totals), 1))
            totals.append(max(round(totals[-1] * factor), totals[-1] + 1))
        return totals

    def _best(self, target: float) -> Result:
        """Returns the best result so far, passing over any in which another seed shows a fault."""

        def rank(result: Result) -> tuple[float, ...]:
            cost = result.summary["launchers"], result.setup.adds_preload
            return not result.is_sound, -min(result.hot, target), *cost

        while (best := min(self.results, key=rank)).is_sound:
            if (checked := self._with_other_seeds(best)).is_sound:
                return checked
        return best

    def _with_other_seeds(self, result: Result) -> Result:
        """Runs the set-up with other seeds, and adds their hot shares or returns a faulty run."""
        setup, first = result.setup, self._given.seed + 1
        seeds = _OTHER_SEEDS if len(self._given.nodes) <= _MOST_NODES_FOR_OTHER_SEEDS else 0
        again = [replace(setup.scenario, seed=first + each) for each in range(seeds)]
        others = [each for each in self._runner.run(again) if each]
        if faulty := next(filter(faults_of, others), None):
            self.results[self.results.index(result)] = Result(setup, faulty)
            return Result(setup, faulty)
        return Result(setup, result.summary | {"hotWithOtherSeeds": [x["hot"] for x in others]})

    def _run(self, tried: list[Setup]) -> list[Result]:
        self.results += (results := run_all(self._runner, tried))
        return results


def _reaches(result: Result, target: float) -> bool:
    return result.is_sound and result.hot >= target
