"""The job of a new preloader, and the reasons for which a running one must stop."""

from controller.allocation.fit import is_being_emptied
from controller.allocation.spares.dispatcher import Dispatcher
from controller.allocation.spares.sites import Order
from controller.launcher.model_specs import model_spec
from controller.model.names import Ref
from controller.model.preloaders import Preloader
from controller.model.preloads import LOAD_SECONDS, Job, Load, Victim
from controller.state.cluster import Cluster
from controller.state.preloads import instances_of

# Under DRA the Pod is unschedulable until its claim exists.
SCHEDULING_SECONDS = 5.0
STARTING_SECONDS = 300.0
RUNNING_SECONDS = STARTING_SECONDS + LOAD_SECONDS
_MOST_RESTARTS = 3


def job_for(order: Order, name: str, *, staged: bool) -> Job:
    loads = []
    for model, fit in order.loads:
        spec = model_spec(model)
        assert spec
        victims = tuple(
            Victim(x.launcher.address, x.instance.id, x.instance.model) for x in fit.victims
        )
        loads.append(Load(spec, fit.launcher.uid, fit.launcher.address, fit.gpus, victims))
    return Job(
        1,
        name,
        order.key.node,
        order.key.config,
        order.gpus,
        tuple(loads),
        order.max_instances,
        order.template.hash,
        staged,
        order.expected,
        wanted_for=order.wish.model.name,
    )


def why_failed(pod: Preloader, now: float) -> str:
    """Returns why a preloader that has not reported never will."""
    if pod.restarts >= _MOST_RESTARTS:
        return f"the preloader keeps crashing: {pod.waiting or 'see its log'}"
    if now >= pod.created + (RUNNING_SECONDS if pod.running else STARTING_SECONDS):
        step = "finish" if pod.running else "start"
        return f"the preloader did not {step}: {pod.waiting or 'timed out'}"
    return ""


def why_unwanted(pod: Preloader, cluster: Cluster, dispatcher: Dispatcher, now: float) -> str:
    """Returns why an active preloader must give up its GPUs."""
    job, node = pod.job, cluster.types.nodes.get(pod.job.node)
    if node is None or node.draining or is_being_emptied(node):
        return "its node is being emptied"
    if job.cleanup:
        return ""  # It takes seconds, and leaves a GPU usable.
    if dispatcher.is_needed_by_requester(job.node, now):
        return "a requester waits for GPUs"
    if pod.scheduled and dispatcher.is_out_of_quota(
        pod.namespace, max((len(x.gpus) for x in job.loads), default=1)
    ):
        return "a requester would exceed the quota"
    live = {each.uid for each in cluster.occupancy.launchers(pod.key) if each.live}
    for load in job.loads:
        model = cluster.inventory.server_configs.get(Ref(pod.namespace, load.model.name))
        if model is None or model.digest != load.model.digest:
            return "its model was edited or deleted"
    is_gone = job.loads and live.isdisjoint(each.launcher for each in job.loads)
    return "its launcher is gone" if is_gone else ""


def is_saved(pod: Preloader, cluster: Cluster) -> bool:
    """Whether the launchers themselves show what it loaded, so that its report can go."""
    launchers = {each.uid: each for each in cluster.occupancy.launchers(pod.key) if each.live}
    for load, instance in instances_of(pod):
        launcher = launchers.get(load.launcher)
        if launcher and cluster.is_steered(pod.key):
            saved = {each.id for each in launcher.inventory or ()}
            if instance.id not in saved | {launcher.binding and launcher.binding.id}:
                return False
    return True
