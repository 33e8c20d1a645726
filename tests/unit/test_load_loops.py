"""No load, and no growth of a pool for one, repeats without end or gives a false reason."""

import pytest

from controller.model.annotations import Amount
from controller.model.quantity import GIB
from tests.unit.fleets import Fleet

AUTO = {"preload": "auto"}


@pytest.mark.parametrize("budget", [120, 121])
def test_a_waiting_load_does_not_create_and_delete_for_ever(budget):
    fleet = Fleet(1, 4, "random", notes=AUTO, idle_memory_budget=Amount(budget * GIB))
    fleet.set_truth("a", gibibytes=30)
    fleet.set_model("a", sleep_memory="30Gi")
    fleet.after(600)
    assert len(fleet.deleted) < 10


def test_a_budget_that_holds_the_spares_gets_them():
    fleet = Fleet(1, 4, idle_memory_budget=Amount(64 * GIB))
    fleet.set_config(
        container={"resources": {"requests": {"memory": "31Gi"}, "limits": {"memory": "31Gi"}}},
        max_instances=1,
    )
    fleet.set_truth("a", gibibytes=30)
    fleet.set_model("a", preload=2, sleep_memory="30Gi")
    fleet.after(3000)
    assert (fleet.available("a"), fleet.why("a")) == (2, "")


@pytest.mark.parametrize("notes,given", [(AUTO, {}), ({}, {"preload": 1})])
def test_other_teams_jobs_cause_no_endless_copies(notes, given):
    fleet = Fleet(1, 4, "random", notes=notes)
    fleet.add_other_pod("n0", gpus=2)
    fleet.set_model("a", **given)
    fleet.after(600)
    for _ in range(8):
        pod = fleet.add_other_pod("n0", gpus=1)
        fleet.after(400)
        fleet.remove_other_pod(pod)
        fleet.after(400)
    gpus = sorted(x.gpus[0][-4:] for _, x in fleet.sleepers())
    assert len(gpus) == len(set(gpus)), (len(fleet.jobs), gpus, fleet.why("a"))


def test_no_wait_for_a_turn_without_loads():
    fleet = Fleet(1, 4, "random")
    fleet.after(100)
    fleet.set_model("a", preload=1)
    seen = set()
    for _ in range(60):
        fleet.after(1)
        if not fleet.preloaders():
            seen.add(fleet.why("a"))
    assert not any("its turn" in x for x in seen), seen


def test_the_node_cap_is_named():
    fleet = Fleet(1, 8, "random", max_launchers_per_node=6)
    fleet.set_model("a", preload=1)
    seen = set()
    for _ in range(30):
        fleet.after(100)
        seen.add(fleet.why("a")[:130])
    assert any("max-launchers" in x for x in seen), seen
