"""What `explain isc/NAME` concludes of a start from the Events."""

import pytest

from controller.cli.reports.models import start_path
from controller.model.duration import format_time
from tests.unit.builders import NOW


def miss(requester="chat-0", at=NOW + 90):
    return {"requester": requester, "time": format_time(at), "path": "warm"}


@pytest.mark.parametrize(
    ("misses", "age", "path"),
    [
        ([miss()], 100, "warm"),
        ([miss("chat-1")], 100, "hot"),
        pytest.param([miss(at=NOW - 5)], 100, "hot", id="of an earlier Pod of that name"),
        pytest.param([], 3600, None, id="the Event may have expired"),
        pytest.param(None, 100, None, id="Events cannot be read"),
    ],
)
def test_a_start_is_called_hot_only_while_a_miss_would_show(misses, age, path):
    assert start_path("chat-0", NOW, misses, NOW + age) == path
