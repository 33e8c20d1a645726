"""Plays one load against several scenarios, on several cores if that is worth their start."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from ctypes import c_long

from controller.model.fields import Json
from controller.simulation.loads import Arrival
from controller.simulation.run import Simulation
from controller.simulation.scenario import Scenario
from controller.simulation.summary import summarize

Progress = Callable[[int, float], object]
"""Is told how many runs have ended, and which part of the running ones is done."""

_MOST_WORKERS = 8
_SMALL_RUN = 100  # in starts and nodes
_POLL_SECONDS = 0.2
_played = c_long()
"""The starts that all workers have played, in memory that they share with their parent."""


class Runner:
    def __init__(self, arrivals: Sequence[Arrival], nodes: int, progress: Progress) -> None:
        self.arrivals, self._progress, self._runs = arrivals, progress, 0
        self._known: list[tuple[Scenario, Json]] = []
        is_small = len(arrivals) + nodes <= _SMALL_RUN
        self.workers = 1 if is_small else min(os.cpu_count() or 1, _MOST_WORKERS)
        self._pool: ProcessPoolExecutor | None = None
        if self.workers > 1:
            context = multiprocessing.get_context("spawn")
            self._played = context.RawValue(c_long)
            self._pool = ProcessPoolExecutor(self.workers, context, _start_worker, (self._played,))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def run(self, scenarios: Sequence[Scenario], least_hot: float = 0.0) -> list[Json | None]:
        """Returns each one's summary, or None if it was given up for falling below `least_hot`."""
        new = [x for at, x in enumerate(scenarios) if x not in scenarios[:at] and not self._find(x)]
        summaries = (self._in_workers if self._pool else self._here)(new, least_hot)
        self._known += [(x, y) for x, y in zip(new, summaries, strict=True) if y]
        self._runs += len(new)
        return [self._find(each) for each in scenarios]

    def _find(self, scenario: Scenario) -> Json | None:
        return next((summary for known, summary in self._known if known == scenario), None)

    def _here(self, scenarios: list[Scenario], least_hot: float) -> list[Json | None]:
        played = 0

        def report(starts: int) -> None:
            nonlocal played
            played += starts
            self._progress(self._runs, played / len(self.arrivals) / len(scenarios))

        return [_play(each, self.arrivals, least_hot, report) for each in scenarios]

    def _in_workers(self, scenarios: list[Scenario], least_hot: float) -> list[Json | None]:
        assert self._pool
        self._played.value = 0
        jobs = [self._pool.submit(_play, x, self.arrivals, least_hot, _count) for x in scenarios]
        while running := wait(jobs, _POLL_SECONDS).not_done:
            done = self._played.value / len(self.arrivals) / len(jobs)
            self._progress(self._runs + len(jobs) - len(running), done)
        return [each.result() for each in jobs]


def _play(
    scenario: Scenario, arrivals: Sequence[Arrival], least_hot: float, report: Callable[[int], None]
) -> Json | None:
    simulation = Simulation(scenario, arrivals[0].time)
    simulation.on_progress = report
    played = simulation.play(arrivals, least_hot)
    return summarize(played) if len(played.visits) == len(arrivals) else None


def _count(starts: int) -> None:
    _played.value += starts  # Two workers may lose a count, which only slows the progress bar.


def _start_worker(played: c_long) -> None:
    """Makes the worker end silently on Ctrl-C, and when its parent is killed."""
    global _played
    _played, parent = played, multiprocessing.parent_process()
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def end_with_parent() -> None:
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
