"""What each queue has done, for the `workqueue_*` metrics."""

from dataclasses import dataclass, field

from controller.reporting.histogram import Histogram

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)


@dataclass(slots=True)
class QueueStats:
    depth: int = 0
    adds: int = 0
    retries: int = 0
    waits: Histogram = field(default_factory=lambda: Histogram(_SECONDS))
    work: Histogram = field(default_factory=lambda: Histogram(_SECONDS))

    def added(self) -> None:
        self.depth += 1
        self.adds += 1

    def taken(self, waited: float) -> None:
        self.depth -= 1
        self.waits.observe(waited)
