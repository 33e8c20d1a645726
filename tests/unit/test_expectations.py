"""Our own writes are laid over the cache until it shows them."""

from msgspec import structs

from controller.engine.changes import Changed
from controller.engine.writes import Failure, FailureKind, Outcome
from controller.planning.actions import Create, Delete
from tests.unit import builders
from tests.unit.pool import UNANSWERED, Pool


class LaggingPool(Pool):
    """While it lags, its watch holds back every event."""

    held = None

    def lag(self):
        self.held = []
        self.engine.apply = lambda change, now: self.held.append(change)

    def catch_up(self):
        del self.engine.apply
        for change in self.held:
            self.engine.apply(change, self.now)


def pool_of(launchers):
    return LaggingPool(builders.node(), builders.config(), builders.policy("p", {"c": launchers}))


def test_a_create_that_the_watch_has_not_shown_is_not_repeated():
    pool = pool_of(0).start()
    pool.set_policy(3)
    pool.lag()
    pool.after(600)
    pool.catch_up()
    pool.settle()
    assert (pool.done[Create], pool.cluster.pod_writes.of(next(iter(pool.cluster.keys())))) == (
        3,
        {},
    )


def test_a_delete_that_the_watch_has_not_shown_takes_no_second_victim():
    pool = pool_of(3).start()
    pool.set_policy(2)
    pool.lag()
    pool.after(600)
    assert (pool.done[Delete], len(pool.launchers)) == (1, 2)


def test_a_create_whose_reply_was_lost_is_repeated_under_the_same_name():
    pool = pool_of(0).start()
    pool.admit = lambda _: UNANSWERED
    pool.set_policy(1)
    pool.settle()
    (first,) = pool.unanswered
    pool.engine.record(
        Outcome(first, Failure(FailureKind.TRANSIENT, "reset", uncertain=True)), pool.now
    )
    pool.admit = lambda _: None
    pool.after(1)
    assert list(pool.launchers) == [first.name]


def test_a_new_pod_with_a_deleted_ones_name_is_not_taken_for_it():
    pool = pool_of(2).start()
    pool.set_policy(1)
    pool.lag()
    pool.settle()
    ((gone, _),) = pool.deleted
    pool.held.clear()
    pool.catch_up()
    namesake = structs.replace(gone, uid="another", version=10**6, requester="uid name")
    pool.engine.apply(Changed(gone, namesake), pool.now)
    pool.settle(writing=False)
    assert namesake in pool.cluster.launchers(gone.key)


def test_the_delete_of_a_ready_surplus_launcher_carries_the_node_for_a_fresh_read():
    pool, sent = pool_of(2).start(), []
    outcome_of = pool.outcome_of
    pool.outcome_of = lambda write: sent.append(write) or outcome_of(write)
    pool.set_policy(1)
    pool.settle()
    (delete,) = (each for each in sent if isinstance(each.request, Delete))
    assert (delete.request.checks_node, delete.node.name) == (True, "n1")
