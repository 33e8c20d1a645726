"""Any input gives a value or a clear error."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.launcher.kai import Gang, pod_group
from controller.model.configs import decode_config
from controller.model.duration import format_duration, parse_duration
from controller.model.fields import InvalidError
from controller.model.names import FULL_NODE_NAME, Key, is_label_value, node_label
from controller.model.nodes import decode_node
from controller.model.pod_groups import decode_group
from controller.model.pods import decode_pod
from controller.model.population_policies import decode_policy
from controller.model.quantity import UNIT, parse_quantity
from controller.model.selector import parse_selector
from controller.model.server_configs import decode_server_config
from controller.sandbox import objects
from controller.sandbox.kubelet import started_status
from controller.state.options import Options
from controller.state.revisions import revise
from tests.unit.builders import ACCELERATORS, encoded, node, policy
from tests.unit.test_vectors import PODS

ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)
EXPRESSION = {"key": "zone", "operator": "In", "values": ["a"]}
POLICY = objects.policy(
    "p",
    {"c": 1},
    {"a": "b"},
    expressions=[EXPRESSION],
    ranges={"cpu": {"min": 1, "max": "2"}},
    annotations={"spare": "1", "count-per": "gpu"},
)
STORED = {"name": "pod", "uid": "u", "resourceVersion": "7"}
LAUNCHER = PODS[0]["pod"] | {"metadata": PODS[0]["pod"]["metadata"] | STORED}
LAUNCHER["status"] = started_status(LAUNCHER)
GROUP = pod_group(Gang({}, None, {}, "settings"), Key("", "n1", "c"), 1)


@st.composite
def damaged(draw, item):
    """A valid object with one part, at any depth, replaced or removed."""
    if not item or not isinstance(item, dict | list) or draw(st.integers(0, 11)) == 0:
        return draw(ANY_JSON)
    copy = item.copy()
    key = draw(st.sampled_from(list(item) if isinstance(item, dict) else range(len(item))))
    if draw(st.integers(0, 11)) == 0:
        del copy[key]
    else:
        copy[key] = draw(damaged(item[key]))
    return copy


def value_or_error(function, *arguments):
    try:
        return function(*arguments)
    except InvalidError as error:
        assert 10 < len(str(error)) < 600
        return error


@given(st.text("0123456789.+-eEinumkKMGTP ", max_size=12) | st.text() | ANY_JSON)
def test_any_quantity_has_a_value_that_its_spelling_keeps(written):
    result = value_or_error(parse_quantity, written, "the.field")
    if isinstance(result, InvalidError):
        assert str(result).startswith("the.field: ")
    elif abs(result.nanos) < 10**21 * UNIT:
        assert parse_quantity(result.spelling).nanos == result.nanos


@pytest.mark.parametrize(
    ("written", "why"),
    [
        ("1e999999999", "exponent beyond"),
        ("1e-101", "exponent beyond"),
        ("1" * 65, "longer than 64"),
        ("9" * 10**7, "longer than 64"),
        (10**5000, "longer than 64"),
        ("\uff11", "not a quantity"),
        (True, "not a quantity"),
    ],
    ids=range(7),
)
def test_an_absurd_quantity_is_refused_before_any_arithmetic(written, why):
    with pytest.raises(InvalidError, match=why):
        parse_quantity(written)


@given(st.text("0123456789.+-nsumhµ ", max_size=10) | st.text())
def test_any_duration_has_a_value_or_is_named_in_the_error(text):
    result = value_or_error(parse_duration, text)
    assert "duration" in str(result) if isinstance(result, InvalidError) else abs(result) < 1e10


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("500ms", 0.5), ("7m30s", 450), ("0s", 0), ("1.5s", 1.5)]
)
def test_durations_are_gos(text, seconds):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, text)


@given(damaged(POLICY["spec"]["enhancedNodeSelector"]))
def test_any_selector_can_judge_a_node_or_names_its_fault(selector):
    result = value_or_error(parse_selector, selector, "selector", ACCELERATORS)
    if isinstance(result, InvalidError):
        assert str(result).startswith("selector")
    else:
        assert all(clause.accepts(node()) or clause.complaint(node()) for clause in result)


@given(damaged(POLICY["spec"]))
def test_a_policy_with_any_spec_keeps_its_name_and_has_a_rule_or_errors(spec):
    decoded = decode_policy(encoded(POLICY | {"spec": spec}), ACCELERATORS)
    assert decoded.meta.name == "p"
    assert (decoded.rule is None) == bool(decoded.errors)
    assert all(error.startswith("spec") for error in decoded.errors)


@given(st.sampled_from(PODS[:10] + PODS[14:20]).flatmap(lambda row: damaged(row["config"]["spec"])))
def test_a_config_with_any_spec_has_a_template_or_an_error(spec):
    revision = revise(decode_config(encoded(objects.config("c") | {"spec": spec})), None, Options())
    assert (revision.template is None) == revision.error.startswith("spec")


@pytest.mark.parametrize(
    ("decode", "sample"),
    [
        (decode_pod, LAUNCHER),
        (decode_pod, objects.requester("r", "n1", "m")),
        (lambda raw: decode_node(raw, ACCELERATORS), objects.node("n1")),
        (lambda raw: decode_policy(raw, ACCELERATORS), POLICY),
        (decode_config, objects.config("c")),
        (decode_server_config, objects.server_config("m", "c")),
        (decode_group, GROUP),
    ],
)
@given(data=st.data())
def test_any_object_decodes_under_its_own_name_or_raises_a_clear_error(decode, sample, data):
    def name_in(record):
        return getattr(record, "meta", record).name

    assert name_in(decode(json.dumps(sample).encode())) == sample["metadata"]["name"]
    raw = data.draw(damaged(sample).map(lambda item: json.dumps(item).encode()) | st.binary())
    result = value_or_error(decode, raw)
    # A Pod or a PodGroup that is none of our business has no record.
    if result is not None and not isinstance(result, InvalidError):
        assert name_in(result) == json.loads(raw)["metadata"]["name"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expressions": [EXPRESSION | {"operator": "not_in"}]}, 'did you mean "NotIn"?'),
        ({"expressions": [EXPRESSION | {"operator": "Gt"}]}, "use one of In, NotIn, Exists"),
        ({"expressions": [EXPRESSION | {"values": []}]}, "needs at least one value"),
        ({"expressions": [EXPRESSION | {"operator": "Exists"}]}, "takes no values"),
        ({"labels": {"a b": "c"}}, '"a b" is not a valid label key'),
        ({"ranges": {"cpu": {"min": "2", "max": "1999m"}}}, '[cpu].min: "2" is above max 1999m'),
        ({"ranges": {"accelerator.fma.llm-d.ai/gpus": {}}}, "gpu, hpu, neuron_cores, npu, tpu"),
        ({"annotations": {"count-per": "gpus"}}, '"gpus" is not a resource'),
        ({"annotations": {"count-per": ""}}, '"" is not a resource'),
        ({"annotations": {"spare": "-1"}}, '"-1" is not a whole number'),
        ({"annotations": {"spare": "257"}}, "between 0 and 256"),
    ],
)
def test_an_invalid_policy_says_what_to_change_and_still_names_its_configs(fields, message):
    decoded = policy("p", {"c": 1}, **fields)
    assert message in decoded.errors[0]
    assert (decoded.rule, decoded.configs) == (None, {"c"})


def test_a_config_named_twice_gets_the_larger_count():
    twice = [{"launcherConfigName": "c", "launcherCount": count} for count in (3, 1)]
    item = POLICY | {"spec": POLICY["spec"] | {"countForLauncher": twice}}
    assert decode_policy(encoded(item), ACCELERATORS).rule.counts == {"c": 3}


@pytest.mark.parametrize(
    ("operator", "values", "matches"),
    [
        ("In", ["a", ""], ["a", ""]),
        ("NotIn", ["a"], ["b", "", None]),
        ("Exists", [], ["a", "b", ""]),
        ("DoesNotExist", [], [None]),
    ],
)
def test_label_operators_treat_an_absent_label_as_kubernetes_does(operator, values, matches):
    rule = policy("p", {}, expressions=[{"key": "k", "operator": operator, "values": values}]).rule
    assert [
        v for v in ("a", "b", "", None) if not rule.first_failure(node(labels={"k": v}))
    ] == matches


def test_a_range_needs_the_resource_to_be_there():
    rule = policy("p", {}, ranges={"nvidia.com/gpu": {"max": 4}}).rule
    assert rule.first_failure(node(resources={"nvidia.com/gpu": 0})) is None
    assert "is not among" in rule.first_failure(node()).complaint(node())


@given(st.from_regex(re.compile(r"[a-z][a-z.-]{0,120}[a-z]"), fullmatch=True))
def test_any_node_name_survives_the_trip_through_a_label(name):
    labels = LAUNCHER["metadata"]["labels"] | {objects.FMA + "node-name": node_label(name)}
    pod = decode_pod(encoded(LAUNCHER, labels=labels, annotations={FULL_NODE_NAME: name}))
    assert is_label_value(node_label(name))
    assert pod.node == name


def test_a_pod_with_only_a_server_patch_is_no_requester():
    pod = objects.requester("r", "n1", "m")
    assert decode_pod(encoded(pod)).server_config == "m"
    assert decode_pod(encoded(pod, annotations={objects.FMA + "server-patch": "x"})) is None
