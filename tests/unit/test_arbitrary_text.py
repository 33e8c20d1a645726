"""Whatever text an annotation holds, its object decodes."""

import json
from random import Random

import pytest

from controller.model import names, pod_wire
from controller.model.configs import decode_config
from controller.model.devices import decode_device_class
from controller.model.nodes import decode_node
from controller.model.pod_groups import decode_group
from controller.model.pods import decode_watched_pod
from controller.model.population_policies import decode_policy
from controller.model.server_configs import decode_server_config
from controller.sandbox import objects
from controller.state.options import Options
from controller.state.revisions import revise
from tests.unit.builders import ACCELERATORS, NOW, encoded

ROUNDS = 300
VALID = (
    *("CRON_TZ=Europe/Berlin 30 7 * * MON-FRI", "TZ=UTC */5 1-3,7 ? jan 0", "@daily", "1h30m"),
    *("25%", "64Gi", "1e9", "3", "true", "auto", "a=b,c in (d,e),!f", "nvidia.com/gpu", "v1 a/b"),
    '{"version":1,"instances":[["I1i","chat","d",["GPU-1"],1,2.0,false]],"order":["GPU-1"]}',
    '{"options":"--port 1","gpu_uuids":["GPU-1"],"annotations":{"isc-name":"chat"}}',
    '{"Errors":["no"]}',
)
PIECES = (
    *'*?/-,=%.!()[]{}"\\ \n\t\0:+_eE0179²٣İß\U0001f600',
    *("__init__/x", "../", "CRON_TZ=", "Europe", "nan", "inf", "1e999", "null", "\\ud800"),
    *("9" * 30, "9" * 5000, "[" * 3000, "a" * 300),
)
OURS = [x for x in vars(names).values() if isinstance(x, str) and x.startswith(names.OURS)]
ON_PODS = pod_wire.Annotations.__struct_encode_fields__
LAUNCHER = {names.COMPONENT: names.LAUNCHER, names.NODE_NAME: "n1", names.CONFIG_NAME: "c"}
WINDOW = {names.SCHEDULE: "@daily", names.DURATION: "1h"}


def arbitrary_text(random):
    """Returns noise, or a valid value of some annotation with a few parts replaced."""
    text = random.choice(VALID) if random.random() < 0.8 else ""
    for _ in range(random.randrange(4)):
        at = random.randint(0, len(text))
        text = text[:at] + random.choice(PIECES) + text[at + random.choice((0, 1, 6, 13)) :]
    return text


def read_policy(item):
    decode_policy(item, ACCELERATORS).at(NOW)


def read_model(item):
    decode_server_config(item).preload.declared(NOW)


def read_config(item):
    revise(decode_config(item), None, Options())


def pod(labels, annotations):
    metadata = {"name": "p", "labels": labels, "annotations": annotations}
    return {"metadata": metadata, "spec": {"nodeName": "n1", "containers": [{}]}}


def annotated(item, annotations):
    return item | {"metadata": item["metadata"] | {"annotations": annotations}}


KINDS = {
    "policy": (read_policy, annotated(objects.policy("p", {"c": 1}), WINDOW), names.POLICY_OPTIONS),
    "model": (read_model, annotated(objects.server_config("m", "c"), WINDOW), names.MODEL_OPTIONS),
    "config": (read_config, objects.config("c"), names.CONFIG_OPTIONS),
    "node": (lambda x: decode_node(x, ACCELERATORS), objects.node("n1"), names.NODE_OPTIONS),
    "launcher": (decode_watched_pod, pod(LAUNCHER, {names.REQUESTER: "uid r"}), ON_PODS),
    "requester": (decode_watched_pod, pod({}, {names.SERVER_CONFIG: "m"}), ON_PODS),
    "preloader": (decode_watched_pod, pod({names.PRELOADER: "true"}, {}), [names.PRELOAD_JOB]),
    "group": (decode_group, pod(LAUNCHER, {}), [names.GANG_SETTINGS, names.FULL_NODE_NAME]),
    "class": (decode_device_class, objects.device_class(), OURS),
}


@pytest.mark.parametrize("kind", KINDS)
def test_no_text_in_an_annotation_makes_a_decoder_raise(kind):
    read, item, options = KINDS[kind]
    faults = []
    for name in options:
        random = Random(f"{kind}/{name}")
        for text in {arbitrary_text(random) for _ in range(ROUNDS)}:
            notes = item["metadata"].get("annotations", {}) | {name: text}
            try:
                read(encoded(item, annotations=notes))
            except Exception as error:
                faults.append(f"{name}: {json.dumps(text[:80])}: {error!r:.80}")
    assert faults[:5] == []
