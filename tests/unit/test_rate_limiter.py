"""The rate limit, on a clock that stands still."""

import asyncio

import pytest

from controller.runtime.leader.rate_limiter import RateLimiter
from tests.support.clocks import ManualClock
from tests.support.waiting import background


@pytest.fixture
def clock():
    return ManualClock()


async def test_the_rate_limit_allows_a_burst_and_then_its_rate(clock):
    throttle, taken = RateLimiter(clock, qps=200, burst=400), []

    async def take_forever():
        while True:
            taken.append(await throttle.take())

    async with background(take_forever()):
        await clock.advance(0)
        assert len(taken) == 400
        await clock.advance(1)
        assert len(taken) == 600


async def test_retry_after_pauses_even_an_unlimited_rate(clock):
    throttle = RateLimiter(clock, qps=0, burst=1)
    await asyncio.gather(*(throttle.take() for _ in range(1000)))
    throttle.pause(3)
    async with background(throttle.take()) as taker:
        await clock.advance(2.9)
        assert not taker.done()
        await clock.advance(0.2)
        assert taker.done()


async def test_the_tokens_that_it_reports_can_be_taken_at_once(clock):
    limiter = RateLimiter(clock, qps=10, burst=4)
    for expected in (4, 2):
        assert limiter.tokens == expected
        for _ in range(expected):
            await limiter.take()
        assert limiter.tokens == 0
        await clock.advance(0.25)
