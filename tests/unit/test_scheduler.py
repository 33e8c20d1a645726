"""The order of writes, their slots, and the one rule for retries."""

import random
import weakref

import pytest

from controller.engine.scheduling.scheduler import Scheduler, Work
from controller.engine.scheduling.slots import Slot, Slots
from controller.engine.writes import Priority, QueueName, Subject
from controller.model.names import Key
from controller.state.timers import Timers

A, B, C, D = (Key("ns", node, "c") for node in "abcd")
BULK, REPAIR = Work(Priority.BULK), Work(Priority.REPAIR)


@pytest.fixture
def scheduler():
    scheduler = Scheduler(16, several_namespaces=True)
    scheduler.advance(1000)
    return scheduler


def sent(scheduler):
    scopes = []
    while found := scheduler.next_write():
        scopes.append(found[0])
        scheduler.done(found[0])
    return scopes


def dirty_after(scheduler, seconds):
    scheduler.advance(scheduler.now + seconds)
    scheduler.release_due()
    return list(iter(scheduler.next_dirty, None))


def test_writes_leave_by_priority_then_in_order_and_only_once(scheduler):
    for key in (A, B, C, A, B):
        scheduler.planned(key, BULK)
    scheduler.planned(D, REPAIR)
    scheduler.planned(C, Work(Priority.WAITING_REQUESTER))
    scheduler.planned(D, Work(Priority.RETRY))
    assert sent(scheduler) == [C, D, A, B]


def test_a_write_that_is_no_longer_needed_leaves_the_queue(scheduler):
    scheduler.planned(A, BULK)
    scheduler.planned(A, Work())
    assert (sent(scheduler), scheduler.stats[QueueName.LAUNCHERS].depth) == ([], 0)


def test_a_scope_has_one_write_under_way_and_keeps_the_priority_of_the_next(scheduler):
    scheduler.planned(A, BULK)
    scheduler.next_write()
    scheduler.planned(A, REPAIR)
    assert scheduler.next_write() is None
    assert scheduler.done(A) is Priority.REPAIR


def test_only_the_timer_of_a_scopes_last_plan_fires(scheduler):
    for delay in (30, 10, 20):
        scheduler.planned(A, Work(wake_at=1000 + delay))
    scheduler.planned(B, Work(wake_at=1005))
    scheduler.planned(B, Work())
    assert scheduler.next_wake() == 1020
    assert [len(dirty_after(scheduler, seconds)) for seconds in (19, 1, 100)] == [0, 1, 0]


def test_a_clock_that_is_set_back_delays_no_retry(scheduler):
    scheduler.failed(A)
    assert dirty_after(scheduler, -600) == [(A, Priority.RETRY)]


def test_backoff_grows_for_one_scope_and_no_plan_cuts_it_short(scheduler):
    scheduler.planned(A, BULK)
    for longest in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10):
        scheduler.failed(scheduler.next_write()[0])
        scheduler.planned(A, REPAIR)
        scheduler.planned(B, BULK)
        assert (dirty_after(scheduler, longest * 0.7), sent(scheduler)) == ([], [B])
        assert dirty_after(scheduler, longest * 0.31) == [(A, Priority.REPAIR)]
        scheduler.planned(A, REPAIR)
    assert scheduler.next_write() == (A, Priority.RETRY)
    scheduler.done(A)
    assert scheduler.failures(A) == 0


def test_only_the_backoff_of_minor_work_ends_for_other_work(scheduler):
    for key in (A, B):
        scheduler.planned(key, BULK)
        scheduler.failed(scheduler.next_write()[0], minor=key is A)
        scheduler.planned(key, Work(Priority.REPAIR, minor=True))
    assert sent(scheduler) == []
    for key in (A, B):
        scheduler.planned(key, REPAIR)
    assert sent(scheduler) == [A]


def test_namespaces_take_turns_within_a_priority(scheduler):
    for name in ("a1", "a2", "a3", "b1", "b2"):
        scheduler.planned(Key(name[0], name, "c"), BULK)
    assert [key.node for key in sent(scheduler)] == ["a1", "b1", "a2", "b2", "a3"]


def test_creates_that_hang_hold_up_no_status(scheduler):
    for number in range(20):
        scheduler.planned(Key("ns", str(number), "c"), REPAIR)
    scheduler.planned(
        status := Subject(QueueName.CONFIG_STATUSES, "ns", "c"), Work(Priority.CONTROL)
    )
    assert [scope for scope, _ in iter(scheduler.next_write, None)][12:] == [status]


def test_namespaces_that_hang_leave_slots_for_another():
    slots = Slots.shared_by(16, several_namespaces=True)

    def take_all(namespace, now):
        taken = 0
        while slots.allows(namespace, Priority.WAITING_REQUESTER, now):
            slots.taken[Key(namespace, str(taken), "c")] = Slot(Priority.WAITING_REQUESTER, now)
            taken += 1
        return taken

    assert [take_all(namespace, 0) for namespace in "abc"] == [12, 4, 0]
    later = min(slots.changes_after(0))
    assert [take_all(namespace, later) for namespace in "ac"] == [0, 12]


def test_a_webhooks_retry_after_pauses_only_its_namespace():
    slots = Slots.shared_by(16, several_namespaces=True)
    slots.pause("a", 0, 30)
    assert [slots.allows(namespace, Priority.BULK, 29) for namespace in "ab"] == [False, True]
    assert slots.allows("a", Priority.BULK, 30)


def test_departed_items_are_not_kept_until_their_moments_come():
    class Item:
        pass

    kept, timers = weakref.WeakSet(), Timers()
    for _ in range(5000):
        kept.add(item := Item())
        timers.set(item, 86400, None)
        timers.cancel(item)
    assert len(kept) < 100


@pytest.mark.parametrize("seed", range(5))
def test_timers_fire_what_a_plain_dict_says_is_due(seed):
    chance, expected, timers, now = random.Random(seed), {}, Timers(), 0
    for _ in range(100):
        for _ in range(50):
            item, moment = chance.randrange(100), now + chance.randrange(1, 30)
            if chance.random() < 0.3:
                timers.cancel(item)
                expected.pop(item, None)
            else:
                timers.set(item, moment, moment)
                expected[item] = moment
        assert timers.first() == min(expected.values())
        now += chance.randrange(4)
        due = [item for item, moment in expected.items() if moment <= now]
        assert dict(timers.due(now)) == {item: expected.pop(item) for item in due}
        assert set(timers) == expected.keys()
