"""Plans the next step of each load, from its Pods alone, so that any leader can take it over.

The launcher is hidden from the binder before its preloader exists. It is revealed once its model
sleeps, and is deleted if the load ends in any other way.
"""

from enum import Enum, auto

from controller.allocation.preloading.loads import SIGNATURE_SECONDS
from controller.allocation.reasons import DeleteReason, ReasonCode
from controller.model import names
from controller.model.fields import Json
from controller.model.pods import LOADING_FORMAT, Launcher
from controller.model.preloaders import Preloader
from controller.model.preloads import LOAD_SECONDS
from controller.planning.builder import PlanBuilder
from controller.planning.snapshots import LoadState

# Under DRA the Pod is unschedulable until its claim exists.
SCHEDULING_SECONDS = 5.0
STARTING_SECONDS = 300.0
RUNNING_SECONDS = STARTING_SECONDS + LOAD_SECONDS
_MOST_RESTARTS = 3


class Step(Enum):
    HIDE = auto()
    WAIT = auto()
    REVEAL = auto()
    DELETE = auto()


def follow_loads(builder: PlanBuilder) -> dict[str, Json]:
    """Deletes the launchers whose loads failed or were stopped.

    Returns the annotations that hide or reveal the other launchers, by UID.
    """
    annotations: dict[str, Json] = {}
    for launcher in builder.snapshot.launchers if builder.snapshot.loads else ():
        if launcher.requester or launcher.terminating:
            continue
        if (load := builder.snapshot.loads.get(launcher.uid)) is None:
            continue
        step, pod = next_step(launcher, load, builder.now), load.preloader
        if step is Step.DELETE:
            builder.delete(launcher, DeleteReason.LOAD_ENDED)
        elif step is Step.REVEAL:
            hashes = builder.snapshot.hashes[launcher.uid]
            annotations[launcher.uid] = hashes | {names.LOADING: None}
        elif step is Step.HIDE and pod:
            hidden = LOADING_FORMAT + pod.name
            annotations[launcher.uid] = {names.CONFIG_HASH: None, names.LOADING: hidden}
        elif launcher.preloader and pod:
            builder.say(ReasonCode.LOADING, "a launcher is hidden while a model is loaded into it")
            if pod.report:
                builder.wait_until(pod.reported_at + SIGNATURE_SECONDS)
    return annotations


def next_step(launcher: Launcher, load: LoadState, now: float) -> Step:
    """Returns the next step in the load of a launcher that is not bound."""
    pod = load.preloader
    if not launcher.preloader:
        # A preloader of version 1 began without hiding its launchers.
        is_new = pod and (pod.is_active if not pod.uid else pod.v1_loads and not pod.report)
        return Step.HIDE if is_new and launcher.live else Step.WAIT
    if pod is None or launcher.finished:
        return Step.DELETE
    if pod.finished and not pod.uid:
        return Step.REVEAL  # Its Pod was never created.
    if pod.was_not_needed(launcher.uid):
        return Step.REVEAL
    if launcher.uid in pod.sleepers() and not load.is_stopping:
        if load.is_signed:
            return Step.REVEAL
        return Step.WAIT if now < pod.reported_at + SIGNATURE_SECONDS else Step.DELETE
    if pod.v1_loads and pod.report and not pod.restarts and launcher.inventory:
        return Step.REVEAL  # It has removed its own instance, and the launcher has others.
    return Step.WAIT if pod.is_active and not (pod.terminating or load.is_stopping) else Step.DELETE


def why_stuck(pod: Preloader, now: float) -> str:
    """Returns why a preloader will never report, or an empty string if it still may."""
    if pod.unschedulable and now >= pod.created + SCHEDULING_SECONDS:
        return f"the preloader cannot be scheduled: {pod.unschedulable}"
    if pod.restarts >= _MOST_RESTARTS:
        return f"the preloader keeps crashing: {pod.waiting or 'see its log'}"
    if now >= pod.created + (RUNNING_SECONDS if pod.running else STARTING_SECONDS):
        step = "finish" if pod.running else "start"
        return f"the preloader did not {step}: {pod.waiting or 'timed out'}"
    return ""
