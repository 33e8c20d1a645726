"""`steer` as a filter of manifests."""

import copy
import json

import pytest
import yaml
from click.testing import CliRunner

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
    assert text.startswith(f"{kept}---\n# Mine\n")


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
