"""What tests of preloading share."""

from controller.sandbox import objects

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
