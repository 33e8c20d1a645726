"""After seeded random changes to a fleet that preloads, the engine agrees with a fresh one."""

import random

import pytest

from controller.engine.changes import Lead
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.model.names import Key
from controller.planning.actions import Create, Delete
from controller.state.node_state import node_state
from tests.unit.fleets import BOTH, Fleet, options
from tests.unit.pool import ALL_LISTED
from tests.unit.test_indexes import differences, leftovers, reader_of

SEEDS = 4
NAMESPACES, CONFIGS, NODES = ("ns", "other"), ("c", "d"), ("n0", "n1")
MODELS = {"m1": "c", "m2": "c", "m3": "d"}
KEYS = [Key(space, node, config) for space in NAMESPACES for node in NODES for config in CONFIGS]
WINDOW = {"schedule": "*/20 * * * *", "duration": "10m", "scheduled_preload": 2}


class RandomFleet(Fleet):
    def __init__(self, seed):
        super().__init__(2, 3, BOTH[seed % 2], memory="400Gi", limit="40Gi")
        self.random, self.others = random.Random(seed), []
        for namespace in NAMESPACES:
            for config in CONFIGS:
                self.tenant(namespace, config, limit="40Gi")
            for model in MODELS:
                self.edit_model(namespace, model)
        self.after(100)

    def pick(self, *choices):
        return self.random.choice(choices)

    def step(self):
        acts = (self.edit_model, self.edit_config, self.request, self.request, self.mishap)
        self.pick(*acts)(self.pick(*NAMESPACES))
        self.after(self.pick(0, 2, 30, 120))

    def edit_model(self, namespace, model=None):
        model = model or self.pick(*MODELS)
        notes = self.pick({}, {"preload": 1}, {"preload": 2}, {"preload": "x"}, WINDOW)
        self.set_model(model, options(model, 0.9), MODELS[model], namespace, **notes)

    def edit_config(self, namespace):
        config, image = self.pick(*CONFIGS), self.pick("one", "one", "two")
        if self.pick(True, False, False):
            self.config("next", namespace, image=image, limit="40Gi", next_for=config)
        else:
            notes = self.pick({}, {"preload": "auto"})
            self.config(config, namespace, image=image, limit="40Gi", **notes)

    def request(self, namespace):
        self.arrive(self.pick(*MODELS), self.pick(10, 200), namespace=namespace)

    def mishap(self, _):
        if preloaders := [each for each in self.preloaders() if not each.terminating]:
            self.pick(self.preempt, self.force_delete)(self.pick(*preloaders))
        elif sleepers := self.sleepers():
            self.kill(*self.pick(*sleepers))
        if self.others:
            self.remove_other_pod(self.others.pop())
        elif self.pick(True, False):
            self.others.append(self.add_other_pod(self.pick(*NODES), 100))

    def come_to_rest(self):
        """Waits for a time with no load under way, and with no window about to open or close."""
        self.after(1200)
        self.until(lambda: self.now % 600 > 400 and self.now % 600 < 500 and self.is_quiet(), 9000)

    def is_quiet(self):
        booted = all(each.ready for each in self.launchers.values())
        return booted and not (self.preloaders() or self.room.queue.is_waiting)


def sums(engine):
    index = engine.leader_loop.context.allocator.sleepers.index
    by_model = {id_: (x.wanted, x.profile, index.total(id_)) for id_, x in index.desired.items()}
    return by_model | {"desired": set(index.desired), "gpus": (index.gpus, index.free_gpus)}


def contents(state):
    launchers = [(x.pod.name, x.role, x.instances, x.memory) for x in state.launchers]
    return sorted(launchers, key=lambda each: each[0]), state.gpus, state.gpu_settings


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_indexes_equal_a_recomputation_and_every_changed_key_is_planned_again(seed):
    fleet = RandomFleet(seed)
    for number in range(50):
        fleet.step()
        leader_loop = fleet.engine.leader_loop
        for name, state in fleet.room.index.states.items():
            fresh = node_state(fleet.cluster, fleet.cluster.types.nodes[name])
            assert contents(state) == contents(fresh)
        for key in KEYS:
            plan, last = (
                leader_loop.launchers.decision(key, fleet.now).plan,
                leader_loop.context.counts._by_key,
            )
            assert (plan.counts.wanted, plan.counts.ready) == (last[key].wanted, last[key].ready)
        # Only the leader knows of a preloader that it is about to create.
        if number % 5 == 0 and all(each.uid for each in fleet.cluster.preloads.pods.values()):
            ours, theirs = sums(fleet.engine), sums(reader_of(fleet))
            assert not differences(ours, theirs), differences(ours, theirs)
    assert fleet.world.preloaders.loaded > 3


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_fresh_engine_has_nothing_more_to_do_and_no_start_has_failed(seed):
    fleet = RandomFleet(seed)
    for _ in range(2):
        for _ in range(15):
            fleet.step()
        fleet.come_to_rest()
        before = fleet.done[Create], fleet.done[Delete], len(fleet.jobs)
        fleet.restart()
        assert (fleet.done[Create], fleet.done[Delete], len(fleet.jobs)) == before
    assert before[2] > 3
    assert [each for each in fleet.world.requesters.visits.values() if each.failed] == []


@pytest.mark.parametrize("seed", range(2))
def test_removing_every_object_leaves_every_index_of_preloading_empty(seed):
    fleet = RandomFleet(seed)
    for _ in range(30):
        fleet.step()
    fleet.come_to_rest()
    while fleet.records:
        fleet.remove(fleet.pick(*fleet.records.values()))
        fleet.settle(writing=False)
    fleet.after(7 * 3600)
    leader_loop = fleet.engine.leader_loop
    leader_loop.starts.forget_deleted_configs()
    leader_loop.preloaders.results.forget_deleted_configs()
    constant = leftovers(started(), "engine", set())
    # These have an entry for each kind of object, each namespace, or a few cancelled timers.
    bounded = (
        "_keeps_counts",
        "_outdated_schemas",
        "leader_loop.results",
        "_turns",
        "_retries._heap",
    )
    found = leftovers(fleet.engine, "engine", set()) - constant
    assert " ".join(sorted(path for path in found if not path.endswith(bounded))) == ""


def started():
    engine = Engine(Fleet(0).cluster.options)
    engine.apply(ALL_LISTED, 0)
    engine.apply(Lead(), 0)
    run_until_idle(engine, 0)
    return engine
