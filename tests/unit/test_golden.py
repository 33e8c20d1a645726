"""What each commit in tests/golden stored opens whole. Its controller wrote it; never edit it."""

import gzip
import json

import msgspec
import pytest

from controller.model import names
from controller.model.devices import decode_device_class
from controller.model.instances import encode_inventory
from controller.model.pods import decode_watched_pod
from controller.model.preloaders import Preloader
from controller.reporting.device_classes import writer_name
from controller.runtime.leader.history_store import packed_in
from controller.runtime.leader.lease import HANDOVER, handover_in
from controller.sandbox.instances import instance_id
from controller.sandbox.objects import gpu_uuid
from controller.state import saved
from controller.state.options import Options
from tests.support.reference import ROOT

GOLDEN = ROOT / "tests/golden"
COMMITS = sorted(each.name for each in GOLDEN.iterdir())
NAMESPACE = "test-1"


def stored(kind, commit="95f7526"):
    lines = (GOLDEN / commit / "cluster.jsonl").read_bytes().splitlines()
    return [item for item in map(json.loads, lines) if item["kind"] == kind]


def decoded(pod):
    return decode_watched_pod(json.dumps(pod).encode())


def contains(whole, part):
    """Whether every value of `part` is in `whole`, which may have newer fields."""
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], each) for name, each in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("commit", COMMITS)
def test_the_history_loses_no_field(commit):
    (config_map,) = stored("ConfigMap", commit)
    written = json.loads(gzip.decompress(packed := packed_in(config_map)))
    # No order of GPUs is learnt any more, and a stray's launcher is deleted instead of cleaned.
    written.pop("gpu_orders", None)
    for config in (x for configs in written["configs"].values() for x in configs.values()):
        for uid, stray in config.get("strays", {}).items():
            config["strays"][uid] = {name: stray[name] for name in ("key", "preloader")}
    history = saved.decode(packed)
    assert contains(json.loads(msgspec.json.encode(history)), written)
    options = Options.from_shared(history.settings)
    assert contains(options.shared_with_commands(), written["settings"])


@pytest.mark.parametrize("commit", COMMITS)
def test_the_inventory_is_read_and_written_as_it_was(commit):
    pods = [x for x in stored("Pod", commit) if names.INVENTORY in x["metadata"]["annotations"]]
    assert pods
    for pod in pods:
        (instance,) = inventory = decoded(pod).inventory
        assert (instance.model, len(instance.gpus)) == ("chat", 1)
        written = json.loads(pod["metadata"]["annotations"][names.INVENTORY])
        written.pop("order", None)
        assert json.loads(encode_inventory(inventory)) == written


@pytest.mark.parametrize(("commit", "is_hidden"), [("3bd66e9", False), ("0.4.0", True)])
def test_a_load_is_followed_from_its_job_to_its_sleeper(commit, is_hidden):
    pods = {pod["metadata"]["uid"]: decoded(pod) for pod in stored("Pod", commit)}
    (running,) = (each for each in pods.values() if isinstance(each, Preloader))
    (launcher,) = (pods[each.uid] for each in running.job.launchers)
    assert (running.is_active, launcher.preloader) == (True, running.name if is_hidden else "")
    finished = decode_watched_pod((GOLDEN / commit / "finished-preloader.json").read_bytes())
    model = next(
        x for x in stored("InferenceServerConfig", commit) if x["metadata"]["name"] == "code"
    )
    sleepers = {uid: each.id for uid, each in finished.sleepers().items()}
    assert sleepers == {launcher.uid: instance_id(model, [gpu_uuid("n1", 0)], "")}


def test_the_lease_hands_over_its_versions():
    (lease,) = stored("Lease")
    assert handover_in(lease) == json.loads(lease["metadata"]["annotations"][HANDOVER])
    assert handover_in(lease)[f"pods in {NAMESPACE}"] == 299


def test_the_mark_on_a_device_class_is_still_ours():
    (item,) = stored("DeviceClass")
    device_class = decode_device_class(json.dumps(item).encode())
    assert device_class.asleep == (NAMESPACE, "chat")
    assert device_class.writer == writer_name(NAMESPACE, names.PROGRAM)
