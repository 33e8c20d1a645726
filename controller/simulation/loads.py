"""When requesters arrive, and for which model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, count, islice
from random import Random
from typing import NamedTuple

from controller.model.names import Ref

_LARGEST_BURST = 9
_ARRIVALS_PER_RANKING = 50

Draws = Iterator[tuple[float, int]]
"""Each is a time in seconds, and a model's index."""


class Arrival(NamedTuple):
    time: float
    model: Ref
    duration: float
    """How long it serves, once it is Ready."""
    gpus: int = 0
    """0 for as many as the model's options ask for."""


def peak(spans: Iterable[tuple[float, float, int]]) -> int:
    """Returns the largest sum at any one time. Each span has a start, an end and an amount."""
    steps = sorted(step for start, end, size in spans for step in ((start, size), (end, -size)))
    return max(accumulate(size for _, size in steps), default=0)


def _zipf(random: Random, ranking: Sequence[int]) -> int:
    return random.choices(ranking, [1 / rank for rank in range(1, len(ranking) + 1)])[0]


def _steady(random: Random, models: int, per_second: float) -> Draws:
    at = 0.0
    while True:
        at += random.expovariate(per_second)
        yield at, _zipf(random, range(models))


def _bursty(random: Random, models: int, per_second: float) -> Draws:
    """A burst lasts a second. About half of it is one model scaling out."""
    at, ranking = 0.0, range(models)
    while True:
        leader = _zipf(random, ranking)
        for _ in range(random.randint(1, _LARGEST_BURST)):
            yield at + random.random(), leader if random.random() < 0.5 else _zipf(random, ranking)
        at += random.expovariate(per_second / ((1 + _LARGEST_BURST) / 2))


def _shifting(random: Random, models: int, per_second: float) -> Draws:
    at, ranking = 0.0, list(range(models))
    for number in count():
        if number % _ARRIVALS_PER_RANKING == 0:
            random.shuffle(ranking)
        at += random.expovariate(per_second)
        yield at, _zipf(random, ranking)


LOADS: dict[str, Callable[[Random, int, float], Draws]] = {
    "zipf": _steady,
    "bursty": _bursty,
    "shifting": _shifting,
}


def draw(
    load: str, models: int, starts: int, per_second: float, seed: int
) -> list[tuple[float, int]]:
    """Returns a built-in load in order. The k-th most popular model has the weight 1/k."""
    return sorted(islice(LOADS[load](Random(seed), models, per_second), starts))
