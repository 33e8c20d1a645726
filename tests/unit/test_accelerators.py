"""Accelerator classes, claims and KAI's GPU shares. None of it may alter a hash."""

import pytest

from controller.launcher.hashing import canonical_pod, template_hash
from controller.launcher.template import build_template
from controller.model.accelerators import CLASS_PREFIX, Accelerators, parse_rows
from controller.model.fields import InvalidError
from controller.model.names import GANG
from controller.model.quantity import UNIT
from tests.unit.builders import ACCELERATORS, config, node

NVIDIA = "nvidia.com/gpu"


@pytest.mark.parametrize(
    ("resources", "counts"),
    [
        ({}, {}),
        ({NVIDIA: 8, "nvidia.com/gpumem": 81920, "nvidia.com/gpucores": 800}, {"gpu": 8}),
        ({NVIDIA: 0, "nvidia.com/gpu.shared": 16}, {"gpu": 16}),
        ({NVIDIA: 1, "nvidia.com/mig-1g.10gb": 4, "nvidia.com/mig-3g.40gb": 1}, {"gpu": 6}),
        ({"aliyun.com/gpu-mem": 32, "aliyun.com/gpu-count": 2, NVIDIA: 2}, {"gpu": 2}),
        ({"aliyun.com/gpu-mem": 32}, {"gpu": 1}),
        ({"aliyun.com/gpu-mem": 0}, {}),
        ({"amd.com/gpu": 2, "gpu.intel.com/i915": 1}, {"gpu": 3}),
        ({"google.com/tpu": 4, "habana.ai/gaudi": 8}, {"tpu": 4, "hpu": 8}),
        ({"aws.amazon.com/neuroncore": 32, "aws.amazon.com/neuron": 16}, {"neuron_cores": 32}),
        ({"huawei.com/Ascend910": 8, "huawei.com/Ascend910-memory": 999}, {"npu": 8}),
    ],
)
def test_a_class_counts_each_device_once(resources, counts):
    allocatable = node(resources=resources).allocatable
    assert {kind: allocatable[CLASS_PREFIX + kind] // UNIT for kind in ACCELERATORS.classes} == (
        dict.fromkeys(ACCELERATORS.classes, 0) | counts
    )


def test_a_setting_adds_classes_and_overrides_rows():
    rows = [
        {"resource": "acme.test/*", "class": "fpga"},
        {"resource": "amd.com/gpu", "class": "gpu", "claim": "remove"},
    ]
    table = Accelerators(parse_rows(rows))
    assert table.class_amounts({"acme.test/card": 3})[CLASS_PREFIX + "fpga"] == 3
    assert limits_of(claiming({"amd.com/gpu": 1}, table)) == {NVIDIA: "0"}
    with pytest.raises(InvalidError, match="unknown field `clas`"):
        parse_rows([{"resource": "a/b", "clas": "gpu"}])


def claiming(limits, table=ACCELERATORS, **annotations):
    source = config(
        container={"resources": {"limits": limits}}, metadata={"annotations": annotations}
    )
    template = build_template(source, table)
    assert template.hash == template_hash(canonical_pod(source))
    return template


def limits_of(template):
    return template.pod["spec"]["containers"][0]["resources"].get("limits", {})


@pytest.mark.parametrize(
    "resource",
    [
        "aliyun.com/gpu-mem",
        *(f"nvidia.com/{n}" for n in ("gpu.shared", "gpumem", "gpumem-percentage", "gpucores")),
    ],
)
def test_a_share_is_removed_from_the_launcher(resource):
    template = claiming({resource: 4})
    assert (limits_of(template), template.warnings) == ({NVIDIA: "0"}, ())


@pytest.mark.parametrize(
    "resource",
    [
        "amd.com/gpu",
        "nvidia.com/mig-1g.10gb",
        "google.com/tpu",
        "habana.ai/gaudi",
        "huawei.com/Ascend910",
    ],
)
def test_a_claim_that_is_the_only_way_to_a_device_is_kept_with_a_warning(resource):
    template = claiming({resource: 1})
    assert limits_of(template)[resource] == "1"
    assert resource in template.warnings[0]


@pytest.mark.parametrize("share", [{"gpu-fraction": "0.5"}, {"gpu-memory": "4096"}])
def test_a_kai_share_loses_the_gpu_key_and_names_its_container(share):
    template = claiming({NVIDIA: 1, "cpu": 1}, **share)
    assert limits_of(template) == {"cpu": "1"}
    assert (
        template.pod["metadata"]["annotations"]["gpu-fraction-container-name"] == "inference-server"
    )
    assert "charged twice" in template.warnings[0]


@pytest.mark.parametrize(
    "share",
    [
        *({"gpu-fraction": text} for text in ("0", "0.0", "1", "1.0", "-0.5", "500m", "NaN", "")),
        *({"gpu-memory": text} for text in ("0", "4Gi", "1.5")),
        {"gpu-fraction": "0.5", "gpu-memory": "100"},
        {"gpu-fraction-num-devices": "2"},
    ],
)
def test_a_share_that_kai_would_refuse_makes_the_config_malformed(share):
    with pytest.raises(InvalidError, match=r"metadata\.annotations.*gpu-"):
        claiming({}, **share)


def test_a_gang_needs_kais_scheduler_and_leaves_the_hash_alone():
    plain = build_template(config(schedulerName="kai-scheduler"), ACCELERATORS)
    ganged = config(annotations={GANG: "true"}, schedulerName="kai-scheduler")
    assert build_template(ganged, ACCELERATORS).hash == plain.hash
    with pytest.raises(InvalidError, match=r'schedulerName: "" cannot run a gang'):
        build_template(config(annotations={GANG: "true"}), ACCELERATORS)
    with pytest.raises(InvalidError, match=r'"yes" is not "true" or "false"'):
        build_template(config(annotations={GANG: "yes"}), ACCELERATORS)
