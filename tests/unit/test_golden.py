"""What release 95f7526 stored opens whole. Its controller wrote `cluster.jsonl`; never edit it."""

import gzip
import json

import msgspec

from controller.model import names
from controller.model.devices import decode_device_class
from controller.model.instances import encode_inventory
from controller.model.pods import decode_pod
from controller.reporting.device_classes import writer_name
from controller.runtime.leader.history_store import packed_in
from controller.runtime.leader.lease import HANDOVER, handover_in
from controller.state import saved
from controller.state.options import Options
from tests.support.reference import ROOT

LINES = (ROOT / "tests/golden/95f7526/cluster.jsonl").read_bytes().splitlines()
NAMESPACE = "test-1"


def stored(kind):
    return [item for item in map(json.loads, LINES) if item["kind"] == kind]


def contains(whole, part):
    """Whether every value of `part` is in `whole`, which may have newer fields."""
    if isinstance(part, dict):
        return all(name in whole and contains(whole[name], each) for name, each in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_the_history_loses_no_field():
    (config_map,) = stored("ConfigMap")
    written = json.loads(gzip.decompress(packed := packed_in(config_map)))
    history = saved.decode(packed)
    assert contains(json.loads(msgspec.json.encode(history)), written)
    options = Options.from_shared(history.settings)
    assert contains(options.shared_with_commands(), written["settings"])


def test_the_inventory_is_read_and_written_as_it_was():
    (pod,) = (x for x in stored("Pod") if names.INVENTORY in x["metadata"]["annotations"])
    (instance,) = inventory = decode_pod(json.dumps(pod).encode()).inventory
    assert (instance.model, instance.uses, len(instance.gpus)) == ("chat", 1, 1)
    assert encode_inventory(inventory) == pod["metadata"]["annotations"][names.INVENTORY]


def test_the_lease_hands_over_its_versions():
    (lease,) = stored("Lease")
    assert handover_in(lease) == json.loads(lease["metadata"]["annotations"][HANDOVER])
    assert handover_in(lease)[f"pods in {NAMESPACE}"] == 299


def test_the_mark_on_a_device_class_is_still_ours():
    (item,) = stored("DeviceClass")
    device_class = decode_device_class(json.dumps(item).encode())
    assert device_class.asleep == (NAMESPACE, "chat")
    assert device_class.writer == writer_name(NAMESPACE, names.PROGRAM)
