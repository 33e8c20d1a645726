"""A cron line means what it means to robfig/cron, which the CronJob controller uses."""

from datetime import datetime
from random import Random
from zoneinfo import ZoneInfo

import pytest

from controller.model.cron import parse_cron
from controller.model.schedules import Schedule

BERLIN = "CRON_TZ=Europe/Berlin 30 2 * * *"


def utc(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


@pytest.mark.parametrize(
    ("line", "after", "times"),
    [
        (BERLIN, "2026-10-24T12:00", "2026-10-25T00:30 2026-10-25T01:30 2026-10-26T01:30"),
        (BERLIN, "2026-03-28T00:00", "2026-03-28T01:30 2026-03-30T00:30"),
        ("0 8 */2 * MON", "2026-10-10T00:00", "2026-10-11T08:00 2026-10-12T08:00 2026-10-13T08:00"),
        ("0 8 1 * */3", "2026-09-29T00:00", "2026-09-30T08:00 2026-10-01T08:00 2026-10-03T08:00"),
        ("0 8 ? * mon", "2026-10-10T00:00", "2026-10-12T08:00 2026-10-19T08:00"),
        ("0 8 */1 * 1", "2026-10-10T00:00", "2026-10-12T08:00 2026-10-19T08:00"),
        ("0 8 3,* * 1", "2026-10-10T00:00", "2026-10-12T08:00 2026-10-19T08:00"),
        ("0 8 1-31 * 1", "2026-10-10T00:00", "2026-10-10T08:00 2026-10-11T08:00"),
        ("0 8 * * 1/2", "2026-10-09T00:00", "2026-10-09T08:00 2026-10-12T08:00"),
        ("0 8 * * 6-7", "2026-10-10T00:00", "2026-10-10T08:00 2026-10-11T08:00 2026-10-17T08:00"),
        ("0 0 30 FEB 1", "2026-10-10T00:00", "2027-02-01T00:00 2027-02-08T00:00"),
        ("0 0 29 2 ?", "2095-01-01T00:00", "2096-02-29T00:00 2104-02-29T00:00"),
        ("TZ=Asia/Tokyo @weekly", "2026-10-10T00:00", "2026-10-10T15:00 2026-10-17T15:00"),
    ],
)
def test_a_line_fires_when_a_cronjob_would(line, after, times):
    cron, now, expected = parse_cron(line), utc(after), list(map(utc, times.split()))
    assert [now := cron.following(now) for _ in expected] == expected
    assert [cron.latest(each - 1) for each in expected[1:]] == expected[:-1]


def test_a_window_stays_open_while_the_clocks_go_back():
    schedule, start = Schedule(parse_cron(BERLIN), 4 * 3600), utc("2026-10-25T00:30")
    is_open = [schedule.is_open(start + 60 * minute) for minute in range(-1, 301)]
    assert is_open == [False, *[True] * 300, False]


@pytest.mark.parametrize(
    "line",
    [
        *(f"CRON_TZ={x} 0 7 * * *" for x in ("__init__/x", "Europe", "../UTC", "", "tzdata.zi")),
        *("", "0 7 * *", "0 0 7 * * *", "@every 1h", "0 0 30 2 *", "0 0 L * *", "0 0 * * 1#2"),
        *("60 * * * *", "*/0 * * * *", "5-1 * * * *", ", * * * *", "0 0 0 * *", "0 0 * * 8"),
        "1_0 * * * *",
    ],
)
def test_a_line_that_is_wrong_or_never_fires_is_refused(line):
    with pytest.raises(ValueError):
        parse_cron(line)


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("America/New_York", "2026-03-08T07:00"),
        ("America/New_York", "2026-11-01T06:00"),
        ("America/Santiago", "2026-04-05T03:00"),
        ("America/Santiago", "2026-09-06T04:00"),
        ("America/Havana", "2026-11-01T05:00"),
        ("Australia/Lord_Howe", "2026-04-04T15:00"),
        ("Australia/Lord_Howe", "2026-10-03T15:30"),
    ],
)
def test_around_a_change_of_the_clocks_it_fires_whenever_they_match(zone, change):
    random, moments = Random(change), [utc(change) + 900 * each for each in range(-250, 250)]
    shown = {each: datetime.fromtimestamp(each, ZoneInfo(zone)) for each in moments}
    for hour in (23, 0, 1, 2, 3):
        minute = random.choice((0, 15, 30, 45))
        cron = parse_cron(f"CRON_TZ={zone} {minute} {hour} * * *")
        fired = [at for at, clock in shown.items() if (clock.hour, clock.minute) == (hour, minute)]
        for now in moments[230:270]:
            assert cron.latest(now) == max(at for at in fired if at <= now)
            assert cron.following(now) == min(at for at in fired if at > now)
