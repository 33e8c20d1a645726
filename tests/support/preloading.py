"""What tests of preloading share."""

from controller.sandbox import objects
from tests.support.waiting import eventually

PRIORITY_CLASS = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "preloader"},
    "value": -100,
    "preemptionPolicy": "Never",
}
PRELOADERS = objects.OURS + "preloader"


def model(name, port, spares=None, options="", config="vllm"):
    notes = {"sleep-memory": "8Gi"} | ({} if spares is None else {"preload": str(spares)})
    return objects.server_config(name, config, port, f"--model {name} {options}".strip(), notes)


async def inject_sidecars(world):
    """Gives each new preloader a first container that never exits, as a service mesh does."""
    sidecar = '{"name": "mesh-proxy", "image": "example.test/proxy:1"}'
    await mutate_preloaders(world, "/spec/containers/0", sidecar, "mesh-proxy")


async def mutate_preloaders(world, path, value, mark):
    """Has admission add a value, in CEL, to each new preloader. `mark` is text that it holds."""
    version, name = "admissionregistration.k8s.io/v1beta1", f"preloaders-{world.namespace}"
    patch = f'[JSONPatch{{op: "add", path: "{path}", value: {value}}}]'
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    match = {
        "resourceRules": [pods | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}},
        "objectSelector": {"matchExpressions": [{"key": PRELOADERS, "operator": "Exists"}]},
    }
    mutations = [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}]
    policy = {"matchConstraints": match, "mutations": mutations, "reinvocationPolicy": "Never"}
    shared = {"apiVersion": version, "metadata": {"name": name}}
    await world.apply_until_the_end(
        shared | {"kind": "MutatingAdmissionPolicy", "spec": policy},
        shared | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": name}},
    )
    probe = objects.gpu_requester("probe", "")
    probe["metadata"]["labels"] = {PRELOADERS: "true"}

    async def is_in_force():
        return mark in str((await world.admin.create(probe, dryRun="All"))["spec"])

    await eventually(is_in_force)


def awake_unbound(binder):
    """The instances that use their GPUs, though no launcher is bound for them."""
    return [
        (binder.pods[uid], each)
        for uid, each in binder.awake()
        if objects.annotation(binder.pods[uid], "instance-id") != each.id
    ]


def left_awake(binder):
    return [
        f"{each.model} was left awake in {objects.name_of(launcher)}"
        for launcher, each in awake_unbound(binder)
    ]


def harm_done(binder):
    return [*binder.clashes, *binder.api.harmed]
