"""When a watch is read in batches."""

import pytest

from cache.lines import Traffic


def steady(per_second):
    traffic = Traffic()
    for number in range(10 * per_second):
        traffic.add(1, 6000, number / per_second)
    return traffic


@pytest.mark.parametrize(("per_second", "gathered"), [(100, False), (200, True)])
def test_only_a_flood_is_gathered(per_second, gathered):
    traffic = steady(per_second)
    assert traffic.bytes == pytest.approx(per_second * 6000, rel=0.1)
    assert traffic.is_worth_gathering(0.05) is gathered
    assert not traffic.is_worth_gathering(0)


def test_a_flood_is_soon_forgotten():
    traffic = steady(1000)
    traffic.add(1, 6000, 11)
    assert not traffic.is_worth_gathering(0.05)


def test_a_backlog_is_read_to_its_end_without_a_pause():
    traffic = steady(1000)
    traffic.add(40, 250_000, 10)
    assert not traffic.is_worth_gathering(0.05)
    traffic.add(1, 6000, 10)
    assert traffic.is_worth_gathering(0.05)
