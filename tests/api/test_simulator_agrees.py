"""One run of `make bench-starts`, beside what `simulate` makes of the same arrivals."""

from tests.starts.cases import STEADY, Case
from tests.starts.wave import run_wave


async def test_the_simulator_gives_the_benchmarks_hot_share():
    """One short run has more noise than the benchmark's mean of three, so the margin is wider."""
    (run,), failures = await run_wave([Case(STEADY, "dra", "zipf", "on", 1)], 60, print)
    assert failures == []
    assert abs(run["paths"]["hot"] / run["starts"] - run["simulated"]) < 0.15
