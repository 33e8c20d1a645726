"""The history's stored form: its version, its size, and what is dropped first."""

import gzip
import hashlib
import json
import subprocess
import sys

import pytest

from controller.engine.changes import Lead
from controller.model.annotations import Amount
from controller.model.fields import InvalidError
from controller.model.names import KEEP_ALIVE, Key
from controller.state import saved
from controller.state.graces import GraceKind
from controller.state.history import FailureBackoff
from controller.state.options import Options
from tests.unit.builders import NOW, config, launcher, node, policy
from tests.unit.pool import ALL_LISTED, Pool

GPU = "nvidia.com/gpu"


def noise(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def in_grace(names):
    """Returns a pool whose engine saw every node lose its GPUs."""
    pool = Pool(config(), policy("p", {"c": 2}, ranges={GPU: {"min": 1}}))
    for name in names:
        pool.now += 1 / 997
        pool.put(node(name, {GPU: 8}), launcher("x", node=name), node(name, {GPU: 0}))
    return pool


def test_a_grace_on_each_of_5000_nodes_fits_and_backoffs_are_dropped_before_it():
    names = [f"{noise(n)[:40]}.{noise(-n)[:20]}.compute.internal" for n in range(5000)]
    leader = in_grace(names)
    assert saved.encode(saved.capture(leader.cluster, NOW))[1] is False

    for number, name in enumerate(names):
        replacements = frozenset(noise(number * 10 + each) for each in range(6))
        backoff = FailureBackoff("x", 2, NOW, NOW + 1, replacements)
        leader.cluster.history.backoffs[Key("ns", name, "c")] = backoff
    leader.put(config(namespace="quiet"))
    quiet = Key("quiet", names[0], "c")
    leader.cluster.history.backoffs[quiet] = backoff
    packed, dropped = saved.encode(saved.capture(leader.cluster, NOW))
    assert dropped
    assert len(packed) < 2**20
    leader.crash()
    leader.engine.apply(ALL_LISTED, NOW)
    leader.engine.apply(Lead({"": saved.decode(packed)}), NOW)
    assert list(leader.cluster.history.backoffs) == [quiet]
    graces = [leader.cluster.history.graces.of(Key("ns", name, "c"), 0) for name in names]
    assert {(grace.cause, grace.count) for (grace,) in graces} == {(GraceKind.NODE, 2)}


def test_the_same_state_gives_the_same_bytes_in_any_order_and_at_any_time(monkeypatch):
    def packed(names):
        pool = Pool(*map(config, names), policy("p", dict.fromkeys(names, 1)))
        pool.put(*(each for name in names for each in (node(name), launcher("x", node=name))))
        pool.remove(policy("p", {}))
        return saved.encode(saved.capture(pool.cluster, NOW))[0]

    first = packed("abc")
    monkeypatch.setattr("time.time", lambda: 1e9)
    assert packed("cba") == first
    assert json.loads(gzip.decompress(first))["version"] == 1


@pytest.mark.parametrize("packed", [b"", b"not gzip", gzip.compress(b'{"version": 2}', mtime=0)])
def test_a_damaged_or_later_history_is_refused_by_name(packed):
    with pytest.raises(InvalidError, match="damaged, or from a later release"):
        saved.decode(packed)


def test_the_leaders_options_reach_the_commands():
    given = Options(idle_memory_budget=Amount(55, True), drain_labels=(("a", None),), node_grace=3)
    read = Options.from_shared(given.shared_with_commands() | {"of-a-later-release": 1})
    assert (read.idle_memory_budget, read.drain_labels, read.node_grace) == (
        (55, True),
        (("a", None),),
        3,
    )


def restored(leader, packed):
    leader.crash()
    leader.start(saved.decode(packed))
    return leader.cluster.history


def test_one_tenants_huge_tolerations_push_out_no_other_tenants_graces():
    leader = in_grace(["n1"])
    for number in range(8):
        keys = [{"key": noise(number * 10**4 + each)[:63]} for each in range(5000)]
        leader.put(config(f"c{number}", namespace="greedy", tolerations=keys))
    leader.start()
    packed, dropped = saved.encode(saved.capture(leader.cluster, leader.now))
    assert dropped
    assert restored(leader, packed).graces.of(Key("ns", "n1", "c"), 0)


@pytest.mark.parametrize("retry_at", [NOW + 86400, NOW * 1000, -1e300])
def test_a_backoff_is_cut_to_what_a_leader_could_have_written(retry_at):
    leader, key = Pool(node(), config(), policy("p", {"c": 1})), Key("ns", "n1", "c")
    digest = leader.cluster.revisions["ns", "c"].hash
    leader.cluster.history.backoffs[key] = FailureBackoff(digest, 30, retry_at, retry_at)
    restored(leader, saved.encode(saved.capture(leader.cluster, NOW))[0])
    leader.after(Options.replace_backoff_max + 1)
    assert leader.counts() == {"n1": 1}


@pytest.mark.parametrize("filler", [b" ", b'"a",', b"[],"])
def test_a_history_that_unpacks_hugely_is_refused_under_a_memory_cap(filler, tmp_path):
    with gzip.open(bomb := tmp_path / "history", "wb", compresslevel=1) as file:
        file.write(b'{"version":1,"were_ready":[')
        for _ in range(15 if filler != b" " else 300):
            file.write(filler * (2**20 // len(filler)))
    program = (
        "import resource, sys; from controller.state import saved; "
        "resource.setrlimit(resource.RLIMIT_DATA, (150 * 2**20,) * 2); "
        "saved.decode(open(sys.argv[1], 'rb').read())"
    )
    result = subprocess.run([sys.executable, "-c", program, bomb], capture_output=True, text=True)
    assert "unpacks to more than any leader writes" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("keep_alive", "seconds"), [("0s", None), ("1m", 60), ("1h", 600)])
def test_a_restored_grace_for_sleepers_is_no_longer_than_the_keep_alive(keep_alive, seconds):
    pool, key = Pool(config(annotations={KEEP_ALIVE: keep_alive})), Key("ns", "n", "c")
    pool.put(node("n"), launcher("x", node="n"))
    pool.cluster.history.graces.demand_fell(key, 1, NOW, 600)
    stored = saved.capture(pool.cluster, NOW)
    pool.crash()
    saved.restore(pool.cluster, stored, "ns", NOW)
    graces = pool.cluster.history.graces.of(key, 0)
    assert [each.until - NOW for each in graces] == ([seconds] if seconds else [])
