"""What a preloader takes from its launchers and its node, and what it must not."""

from controller.launcher.preloader_pod import preloader_pod
from controller.launcher.template import build_template
from controller.model import names
from controller.model.placements import KUEUE_QUEUE, Placement
from controller.model.pods import decode_pod
from tests.support.preloader_pods import JOB, OWNER, RUNS
from tests.unit.builders import ACCELERATORS, config, encoded, node


def built(*, placement=None, on=None, **template):
    template = build_template(config(**template), ACCELERATORS)
    placement = placement or Placement()
    return preloader_pod(JOB, placement, OWNER, RUNS, claims=False, template=template, node=on)


def test_it_inherits_no_label_or_annotation_of_a_server_a_launcher_or_a_gang():
    unsafe = [
        "llm-d.ai/inferenceServing",
        names.NODE_NAME,
        names.SERVER_CONFIG,
        names.WARM,
        names.POD_GROUP,
        "kueue.x-k8s.io/pod-group-name",
        "scheduling.x-k8s.io/pod-group",
        "kai.scheduler/preemptibility",
        "priorityClassName",
        "prometheus.io/scrape",
        "karpenter.sh/do-not-disrupt",
        "container.apparmor.security.beta.kubernetes.io/inference-server",
    ]
    safe = {"team": "a", "sidecar.istio.io/inject": "true", "not-llm-d.ai/owner": "b"}
    given = dict.fromkeys(unsafe, "x") | safe
    annotations = given | {"gpu-fraction": "0.5"}
    pod = built(metadata={"labels": given | {"app": "vllm"}, "annotations": annotations})
    assert pod["metadata"]["labels"] == safe | {
        "app": "preloader",
        names.COMPONENT: "preloader",
        names.PRELOADER: "true",
        names.MANAGED_BY: names.PROGRAM,
    }
    own = {names.PRELOAD_JOB, "cluster-autoscaler.kubernetes.io/safe-to-evict"}
    assert pod["metadata"]["annotations"].keys() == own | safe.keys()
    assert decode_pod(encoded(pod)) is None
    assert pod["spec"]["readinessGates"]


def test_it_inherits_no_privilege():
    root = {"runAsUser": 0, "runAsNonRoot": False, "seccompProfile": {"type": "Unconfined"}}
    powers = {"privileged": True, "capabilities": {"add": ["SYS_ADMIN"]}}
    powers["seLinuxOptions"] = {"type": "spc_t"}
    container = {"securityContext": root | powers, "imagePullPolicy": "Never"}
    spec = built(container=container, securityContext=root, hostNetwork=True, hostPID=True)["spec"]
    assert spec == built()["spec"]


def test_in_a_kueue_queue_its_selector_rules_out_the_flavors_of_other_nodes():
    labels = {"pool": "a", "gpu-type": "h100", "nvidia.com/gfd.timestamp": "1"}
    on, queued = node(labels=labels), Placement(queue=((KUEUE_QUEUE, "q"),))
    selector = built(placement=queued, on=on)["spec"]["nodeSelector"]
    assert selector == {"pool": "a", "gpu-type": "h100", names.HOSTNAME: "n1"}
    plain = built(on=on, nodeSelector={"pool": "a", "absent": "x"})
    assert plain["spec"]["nodeSelector"] == {"pool": "a"}
