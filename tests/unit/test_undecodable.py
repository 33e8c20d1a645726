"""An object that its decoder fails on is halted and reported, and costs no launcher."""

from functools import partial

import pytest
from msgspec import Raw

from cache.store import Store
from controller.model import names
from controller.model.configs import decode_config
from controller.model.halted import stand_in
from controller.model.nodes import decode_node
from controller.model.pods import decode_watched_pod
from controller.model.population_policies import decode_policy
from controller.model.server_configs import decode_server_config
from controller.sandbox import objects
from tests.unit.builders import ACCELERATORS, config, encoded, policy
from tests.unit.pool import Pool

POISON = {"poison": "x"}
KINDS = {
    "nodes": (partial(decode_node, accelerators=ACCELERATORS), objects.node("n1")),
    "launcherconfigs": (decode_config, objects.config("c")),
    "launcherpopulationpolicies": (
        partial(decode_policy, accelerators=ACCELERATORS),
        objects.policy("p", {"c": 2}),
    ),
    "inferenceserverconfigs": (decode_server_config, objects.server_config("m", "c")),
}


def store_of(plural, decode, on_change=lambda *_: None, fails_on=b"poison"):
    def faulty(raw):
        if fails_on in bytes(raw):
            raise TypeError("a slip")
        return decode(raw)

    return Store(faulty, on_change, partial(stand_in, plural, faulty))


def feed(store, item, **metadata):
    store.put("x", store.read("x", Raw(encoded(item, **metadata))))
    return store.records.get("x")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("plural", KINDS)
def test_its_launchers_stay_and_it_acts_again_once_it_can_be_read(plural, restarts):
    pool = Pool(*(decode(encoded(item)) for decode, item in KINDS.values())).start()
    warm, (decode, item) = set(pool.launchers), KINDS[plural]
    store = store_of(plural, decode, lambda _, new: pool.put(new))
    if not restarts:
        feed(store, item)
    record = feed(store, item, annotations=POISON)
    if restarts:
        pool.restart(with_history=False)
    pool.after(7200)
    assert (len(warm), set(pool.launchers)) == (2, warm)
    assert "TypeError: a slip" in repr(record)
    assert any("TypeError: a slip" in each.message for each in pool.events)
    assert store.errors == {"x": "TypeError: a slip"}

    assert feed(store, item) == decode(encoded(item))
    pool.set_policy(3)
    pool.after(7200)
    assert (len(pool.launchers), pool.deleted, store.errors) == (3, [], {})


def test_a_node_of_which_only_the_name_can_be_read_keeps_its_launchers():
    item = objects.node("n1", {"nvidia.com/gpu": 2})
    decode, per_gpu = KINDS["nodes"][0], {"count-per": "nvidia.com/gpu"}
    pool = Pool(decode(encoded(item)), config("c"), policy("p", {"c": 1}, annotations=per_gpu))
    pool.start().put(feed(store_of("nodes", decode, fails_on=b"allocatable"), item))
    pool.restart(with_history=False)
    pool.after(7200)
    assert (len(pool.launchers), pool.deleted) == (2, [])


def test_a_next_config_keeps_its_staged_launchers():
    pool = Pool(*(decode(encoded(item)) for decode, item in KINDS.values())).start()
    item, notes = objects.config("next", "example.test/launcher:2"), {names.NEXT_FOR: "c"}
    pool.put(decode_config(encoded(item, annotations=notes)))
    pool.after(600)
    pool.put(feed(store_of("launcherconfigs", decode_config), item, annotations=notes | POISON))
    pool.restart()
    pool.after(7200)
    assert (len(pool.launchers), pool.deleted) == (4, [])


@pytest.mark.parametrize(("fails_on", "is_idle"), [(b"poison", True), (b"Running", False)])
def test_a_launcher_stays_one_and_is_idle_only_if_its_state_can_be_read(fails_on, is_idle):
    labels = {names.COMPONENT: names.LAUNCHER, names.NODE_NAME: "n1", names.CONFIG_NAME: "c"}
    pod = {"metadata": {"name": "l", "labels": labels}, "status": {"phase": "Running"}}
    store = store_of("pods", decode_watched_pod, fails_on=fails_on)
    assert feed(store, pod, annotations=POISON).idle == is_idle
    assert feed(store, pod, annotations=POISON | {names.REQUESTER: "u r"}).requester == "u r"


def test_any_other_kind_keeps_its_last_record_until_it_is_deleted():
    store, item = store_of("podgroups", lambda _: "record"), {"metadata": {}}
    assert [feed(store, item), feed(store, item, annotations=POISON)] == ["record", "record"]
    store.remove("x")
    assert (store.records, store.errors) == ({}, {})
