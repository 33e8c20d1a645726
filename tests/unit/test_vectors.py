"""Outputs recorded from FMA's Go code."""

import json
from fractions import Fraction
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.launcher import go_yaml
from controller.launcher.hashing import canonical_pod, hashed_bytes
from controller.launcher.model_specs import model_spec
from controller.launcher.template import build_template, launcher_pod
from controller.model.accelerators import Accelerators
from controller.model.configs import decode_config
from controller.model.fields import InvalidError
from controller.model.quantity import UNIT, parse_quantity
from controller.model.server_configs import decode_server_config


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


@pytest.mark.parametrize("row", rows("instance-ids.jsonl"), ids=lambda row: row["id"][:9])
def test_instance_id_equals_fmas(row):
    spec = {"launcherConfigName": "c", "modelServerConfig": row["modelServerConfig"]}
    item = json.dumps({"metadata": {"name": "m"}, "spec": spec}).encode()
    encoded = model_spec(decode_server_config(item))
    assert (encoded.yaml, encoded.instance_id(row["gpus"])) == (row["yaml"], row["id"])


WORDS = st.sampled_from([*" \n\t:#'\"\\-?é", "  ", "x", "a-long-word-of-some-kind "])


@settings(max_examples=1500)
@given(st.lists(WORDS, min_size=1, max_size=40).map("".join))
def test_strings_are_quoted_and_folded_as_by_libyaml_of_which_gos_emitter_is_a_port(text):
    class Styled(yaml.CSafeDumper):
        pass

    def styled(dumper, value):
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, "|" * ("\n" in value))

    Styled.add_representer(str, styled)
    theirs = yaml.dump({"env": {"A": text}}, Dumper=Styled, allow_unicode=True, width=80)
    assert go_yaml.encode({"env": {"A": text}}) == theirs.removesuffix("...\n")
