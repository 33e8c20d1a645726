"""`steer` as a filter of manifests."""

import copy
import json

import pytest
import yaml
from click.testing import CliRunner

from controller.cli.files.documents import parse
from controller.cli.main import main
from controller.model import names
from controller.model.affinity import PREFERRED
from controller.sandbox import objects
from tests.support.steering import OWN_TERM, steer, workload

OTHER = "# Source: chart/templates/map.yaml\nkind: ConfigMap\nmetadata: {name: x}  # as is\n"


def steered(*items, flags=()):
    text = steer("-f", "-", *flags, stdin=yaml.safe_dump_all(items))
    assert steer("-f", "-", *flags, stdin=text) == text
    return list(yaml.safe_load_all(text))


def spec_of(item):
    return item["spec"]["template"]["spec"]


def with_gpus(gpus, container="requester"):
    item = workload("chat", "chat")
    (server,) = spec_of(item)["containers"]
    server |= {"name": container, "resources": {"limits": {objects.GPU: gpus, "cpu": 1}}}
    spec_of(item)["containers"].insert(0, {"name": "proxy", "image": "x"})
    return item


def test_each_template_of_any_workload_is_steered_and_keeps_its_own_terms():
    template = workload("x", "chat")["spec"]["template"]
    template["spec"]["affinity"] = {"podAffinity": {PREFERRED: [OWN_TERM]}, "nodeAffinity": {}}
    parts = {
        "leaderTemplate": template,
        "workerTemplate": workload("x", "code")["spec"]["template"],
    }
    group = {"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": parts}}
    found, pod = steered(group, objects.gpu_requester("p", "chat"))
    leader, worker = (x["spec"]["affinity"] for x in found["spec"]["leaderWorkerTemplate"].values())
    assert leader["podAffinity"][PREFERRED].pop(0) == OWN_TERM
    assert leader == pod["spec"]["affinity"] | {"nodeAffinity": {}}
    assert (pod["spec"]["affinity"], worker) == tuple(
        map(objects.steering_affinity, ("chat", "code"))
    )


def test_other_documents_pass_through_as_they_were_written():
    opted_out = workload("a", "chat")
    opted_out["spec"]["template"]["metadata"]["annotations"][names.STEER] = "false"
    kept = f"{OTHER}---\n{yaml.safe_dump(opted_out)}"
    text = steer(
        "-f", "-", stdin=f"---\n{kept}---\n# Mine\n{yaml.safe_dump(workload('b', 'chat'))}"
    )
    assert text.startswith(f"---\n{kept}---\n# Mine\n")


def run(text, *flags):
    result = CliRunner().invoke(main, ["steer", "-f", "-", *flags], text.encode())
    assert result.exit_code == 0, result.output
    return result.stdout_bytes.decode(), result.stderr


def values(text):
    return [each.value for each in parse(text) if each.value is not None]


def is_within(lines, text):
    rest = iter(text.splitlines(keepends=True))
    return all(line in rest for line in lines)


NEIGHBOUR = "--- # é\nkind: Map\ndata: {a: 1, a: y, b: 1e100}\nlast: |\n  no newline"
POD = f"""\
kind: Pod  # é 😀
metadata:
    name: 'p'
    labels: &labels {{a: b}}
    annotations:
        empty:
        {names.SERVER_CONFIG}: chat
other: [*labels, y, n, 1e100, 0644]
spec:
    hostIPC: n
    hostIPC: y
AFFINITY
    containers:
    -   name: a  # the server
        resources:
            limits:
                nvidia.com/gpu: 1
                # Enough
                cpu: 1.50
        args:
        - |+
          kept

# The end
"""
OWN = f"    affinity:\n      podAffinity:\n        {PREFERRED}:"
AFFINITIES = [
    "",
    "    affinity:\n      nodeAffinity: {}  # none",
    f"{OWN}\n        - weight: 5  # mine\n        # more to come",
    f"{OWN}\n          -   weight: 5",
    "    <<: {affinity: {nodeAffinity: {}}}",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("affinity", AFFINITIES)
@pytest.mark.parametrize("flags", [(), ("--dra", "-n", "ns")])
def test_only_what_steers_is_changed(affinity, newline, flags):
    given = f"\n\n{POD.replace('AFFINITY', affinity)}{NEIGHBOUR}".replace("\n", newline)
    text, _ = run(given, *flags)
    lines = given.splitlines(keepends=True)
    assert is_within([x for x in lines if not (flags and "nvidia.com/gpu" in x)], text)
    assert text.endswith(NEIGHBOUR.replace("\n", newline))
    assert values(text) == steered(*values(given), flags=flags)
    assert run(text, *flags)[0] == text


@pytest.mark.parametrize(
    "affinity",
    ["    affinity: {}", "    affinity:", "    affinity: *labels", f"{OWN} [{{weight: 5}}, ]"],
)
def test_an_empty_or_aliased_value_is_the_only_line_replaced(affinity):
    given = POD.replace("AFFINITY", affinity)
    text, warnings = run(given)
    kept = given.replace(affinity + "\n", "").splitlines(keepends=True)
    assert is_within(kept, text) and "in place" not in warnings
    assert values(text) == steered(*values(given))


def test_a_part_that_an_alias_shares_is_steered_alone_and_the_lost_layout_is_named():
    given = POD.replace("AFFINITY", "    affinity: &shared {a: b}") + "copy: *shared\n"
    text, warnings = run(given + NEIGHBOUR)
    assert "document 1 cannot be edited in place" in warnings and text.endswith(NEIGHBOUR)
    assert values(text)[0]["copy"] == {"a": "b"}
    assert values(text)[0] == steered(*values(given))[0]


@pytest.mark.parametrize("indent", [None, "\t"])
@pytest.mark.parametrize("note", ["plain", "😀"])
def test_json_stays_json_unless_it_joins_other_documents(indent, note):
    item = with_gpus(1) | {"note": note}
    given = json.dumps(item, indent=indent)
    assert json.loads(run(given)[0]) == steered(item)[0]
    flags = ("--dra", "-n", "ns")
    assert values(run(given, *flags)[0]) == steered(item, flags=flags)


def test_files_are_joined_without_running_into_each_other(tmp_path):
    for name, text in (("a.json", '{"kind": "A"}'), ("b.yaml", NEIGHBOUR), ("c.yaml", OTHER)):
        (tmp_path / name).write_text(text)
    assert steer("-f", str(tmp_path)) == f'---\n{{"kind": "A"}}\n{NEIGHBOUR}\n---\n{OTHER}'


def test_lines_that_end_in_a_carriage_return_get_an_end_that_kubectl_knows():
    given = POD.replace("AFFINITY", "") + NEIGHBOUR
    assert run(given.replace("\n", "\r"))[0] == run(given)[0]


def kserve(kind, spec, **metadata):
    version = "serving.kserve.io/v1beta1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "s"} | metadata, "spec": spec}


def test_kserves_pod_specs_are_steered_by_the_annotations_beside_them():
    def part(model, field=None):
        pod = {"containers": [{"name": "main"}]}
        return ({field: pod} if field else pod) | {"annotations": {names.SERVER_CONFIG: model}}

    own, inherited, llm = steered(
        kserve("InferenceService", {"predictor": part("chat")}),
        kserve("InferenceService", {"predictor": {"containers": []}}, **part("code")),
        kserve("LLMInferenceService", part("chat", "template") | {"prefill": part("b", "worker")}),
    )
    pods = [x["spec"]["predictor"] for x in (own, inherited)]
    pods += [llm["spec"]["template"], llm["spec"]["prefill"]["worker"]]
    expected = map(objects.steering_affinity, ("chat", "code", "chat", "b"))
    assert [each["affinity"] for each in pods] == list(expected)


@pytest.mark.parametrize("kind", ["LLMInferenceService", "InferenceService"])
def test_an_object_that_names_a_model_and_cannot_be_steered_is_named(kind):
    given = yaml.safe_dump(kserve(kind, {}, annotations={names.SERVER_CONFIG: "chat"}))
    text, warnings = run(given)
    assert text == given and f'({kind} s) is not steered: it names the model "chat"' in warnings


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x], lambda x: {"kind": "List", "items": [x]}]
)
def test_json_and_lists_are_read_too(wrap):
    assert "asleep." in steer("-f", "-", stdin=json.dumps(wrap(workload("a", "chat"))))


def test_terms_for_another_model_are_replaced():
    item = workload("a", "code")
    spec_of(item)["affinity"] = objects.steering_affinity("chat")
    assert spec_of(steered(item)[0])["affinity"] == objects.steering_affinity("code")


def test_dra_reads_the_container_and_its_number_of_gpus():
    *_, template, item = steered(with_gpus("2"), flags=("--dra", "-n", "ns"))
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert [each["count"] for each in request["firstAvailable"]] == [2, 2, 2]
    assert request["firstAvailable"][-1] == {
        "name": "any",
        "deviceClassName": "gpu.nvidia.com",
        "count": 2,
    }
    proxy, server = spec_of(item)["containers"]
    assert (proxy, server["resources"]) == (
        {"name": "proxy", "image": "x"},
        {"limits": {"cpu": 1}, "claims": [{"name": "gpu"}]},
    )
    assert spec_of(item)["resourceClaims"][0]["resourceClaimTemplateName"] == objects.name_of(
        template
    )


def test_dra_keeps_the_selectors_of_the_users_own_claim():
    own = {"deviceClassName": "gpu.nvidia.com", "selectors": [{"cel": {"expression": "mine"}}]}
    claim = objects.claim_template("mine")
    claim["spec"]["spec"]["devices"]["requests"] = [{"name": "big", "exactly": own}]
    pod = objects.gpu_requester("p", "chat", claim_template="mine")
    *_, template, same, _ = steered(copy.deepcopy(claim), pod, flags=("--dra", "-n", "ns"))
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert (same, request["name"]) == (claim, "big")
    assert all(each["selectors"][-1] == own["selectors"][0] for each in request["firstAvailable"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: spec_of(x).update(schedulerName="kai-scheduler"), "out of its queue's quota"),
        (lambda x: x["metadata"].update(labels={"kueue.x-k8s.io/queue-name": "q"}), "Kueue"),
        (lambda x: spec_of(x)["containers"].pop(), "cannot tell how many"),
        (lambda x: spec_of(x).update(affinity=[]), "affinity"),
        (
            lambda x: spec_of(x)["containers"].append(spec_of(x)["containers"][1]),
            "several containers",
        ),
    ],
)
def test_dra_refuses_what_it_would_harm_or_have_to_guess(change, words):
    change(item := with_gpus(1))
    result = CliRunner().invoke(main, ["steer", "-f", "-", "--dra", "-n", "ns"], json.dumps(item))
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr and "(Deployment chat)" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "either -f FILE"),
        (["Chat\n- x"], "not the name of an InferenceServerConfig"),
        (["chat=Pod/x"], "is not KIND/NAME"),
        (["chat", "code=Deployment/chat"], "given for both chat and code"),
        (["chat", "code"], "a patch is for one workload"),
        (["chat", "--dra", "-n", "ns"], "--dra needs --gpus and --container"),
        (["chat", "-o", "resources"], "needs --dra"),
        (["chat", "--gpus=0"], "--gpus"),
        (["-f", "-", "--gpus=2"], "do not go with -f"),
    ],
)
def test_steer_names_bad_input(arguments, words):
    result = CliRunner().invoke(main, ["steer", *arguments])
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True)
