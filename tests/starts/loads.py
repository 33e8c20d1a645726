"""When requesters arrive, and for which model. Every load averages the same rate."""

from typing import NamedTuple

from controller.simulation.loads import draw

PER_SECOND = 2
LIFE_SECONDS = 3


class Load(NamedTuple):
    name: str
    description: str
    models: int

    @property
    def names(self):
        return [f"model-{rank}" for rank in range(1, self.models + 1)]

    def arrivals(self, seed, requesters):
        """(seconds, model), in order. Each fleet gets the same ones, steered or not."""
        drawn = draw(self.name, self.models, requesters, PER_SECOND, seed)
        return [(at, self.names[model]) for at, model in drawn]


LOADS = {
    each.name: each
    for each in (
        Load("zipf", "random arrivals; 12 models with weights 1/k", 12),
        Load("bursty", "bursts of 1 to 9; 40 models with weights 1/k", 40),
        Load("shifting", "random arrivals; 24 models with weights 1/k, reranked every 50", 24),
    )
}
