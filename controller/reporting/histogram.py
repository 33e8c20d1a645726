"""Counts durations by bucket, as a Prometheus histogram does."""

from bisect import bisect_left
from itertools import accumulate


class Histogram:
    __slots__ = ("_bounds", "_counts", "seconds")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.seconds = 0.0
        self._bounds, self._counts = bounds, [0] * (len(bounds) + 1)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self.seconds += max(seconds, 0.0)

    def buckets(self) -> list[tuple[str, float]]:
        """Returns each upper bound, with the number of durations up to it."""
        bounds = [*(str(float(each)) for each in self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True))
