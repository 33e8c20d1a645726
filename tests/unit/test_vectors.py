"""Outputs recorded from FMA's Go code."""

import json
from fractions import Fraction
from pathlib import Path

import pytest

from controller.launcher.hashing import canonical_pod, hashed_bytes
from controller.launcher.template import build_template, launcher_pod
from controller.model.accelerators import Accelerators
from controller.model.configs import decode_config
from controller.model.fields import InvalidError
from controller.model.quantity import UNIT, parse_quantity


def rows(name):
    lines = (Path(__file__).parents[1] / "vectors" / name).read_bytes().splitlines()
    return [json.loads(line) for line in lines]


PODS = rows("launcher-pods.jsonl")


@pytest.mark.parametrize("row", PODS, ids=lambda row: row["config"]["metadata"]["name"])
def test_launcher_pod_equals_fmas(row):
    config = decode_config(json.dumps(row["config"]).encode())
    if "error" in row:
        with pytest.raises(InvalidError, match=r"spec\.podTemplate"):
            build_template(config, Accelerators())
        return
    assert hashed_bytes(canonical_pod(config)) == row["hashed"].encode()
    pod = launcher_pod(build_template(config, Accelerators()), row["node"], row["node"])
    assert pod == {"apiVersion": "v1", "kind": "Pod", **row["pod"]}


@pytest.mark.parametrize("row", rows("quantities.jsonl"), ids=lambda row: row["input"])
def test_quantity_equals_gos(row):
    if "error" in row:
        with pytest.raises(InvalidError, match="is not a quantity"):
            parse_quantity(row["input"])
        return
    quantity = parse_quantity(row["input"])
    assert Fraction(quantity.nanos, UNIT) == Fraction(row["value"])
    assert quantity.spelling == row["json"]
