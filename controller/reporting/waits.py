"""Why a requester is not served yet, and what a person can do about it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from controller.allocation.reasons import ReasonCode
from controller.allocation.sleepers import is_warm
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.requesters import Requester
from controller.planning.phases import stranded
from controller.planning.plans import Decision, Plan
from controller.reporting.findings import CRASH_LOOP, model_errors
from controller.reporting.requesters import not_released, server_config_missing
from controller.state.cluster import Cluster

_OPEN_THE_NODE = "Open the node, or delete the requester so that it is scheduled elsewhere."
_LOOK_AT_THE_POD = "`kubectl describe pod` and `kubectl logs` of the launcher say more."
_ADVICE = {
    ReasonCode.CONFIG_MISSING: "Create the LauncherConfig, or correct launcherConfigName.",
    ReasonCode.CONFIG_MALFORMED: "Correct the LauncherConfig.",
    ReasonCode.NODE_GONE: "Delete the requester, so that it is scheduled elsewhere.",
    ReasonCode.NODE_DRAINED: _OPEN_THE_NODE,
    ReasonCode.NODE_CLOSED: _OPEN_THE_NODE,
    ReasonCode.REFUSED: "Raise the quota, or satisfy the admission rule.",
    ReasonCode.NO_POD_GROUPS: "Install KAI, or take the config out of its gang.",
    ReasonCode.STUCK: f"Fix the cause, or delete the stuck launcher. {_LOOK_AT_THE_POD}",
    ReasonCode.BACKOFF: "The config's LauncherFinished Events say why its launchers fail.",
    ReasonCode.UNSCHEDULED: "Make room on the node, or remove what holds the launcher back.",
    ReasonCode.STARTING: f"Wait for the launcher. If it stays unready, {_LOOK_AT_THE_POD}",
    ReasonCode.MISSING: "Check that launcher-populator runs, and serves this namespace.",
}
"""What to do about each reason. Where several apply, the first is reported."""


class Diagnosis(NamedTuple):
    reason: str
    """A code for programs."""
    message: str
    advice: str = ""


class Wait(NamedTuple):
    """A requester, its key and launcher if it has them, and why it is or is not served."""

    requester: Requester
    key: Key | None
    launcher: Launcher | None
    """The launcher that is bound to the requester."""
    diagnosis: Diagnosis

    @property
    def served(self) -> bool:
        return self.diagnosis.reason == "Served"


def wait_of(
    cluster: Cluster, requester: Requester, decision: Callable[[Key], Decision], now: float
) -> Wait:
    wait = _wait_of(cluster, requester, decision)
    model = cluster.inventory.server_configs.get(requester.model)
    if wait.served or model is None:
        return wait
    if requester.error:
        text = f"FMA's binder reports: {requester.error}"
        return wait._replace(diagnosis=Diagnosis("BinderError", text, "Correct what it names."))
    loop = next((x for x in model_errors(cluster, model, now) if x.reason == CRASH_LOOP), None)
    if loop and wait.diagnosis.reason in ("ModelLoading", "NotBound"):
        text = f"model {model.name} is in a crash loop: {loop.text}"
        advice = "Correct the InferenceServerConfig. Until then, scale its workload to 0."
        return wait._replace(diagnosis=Diagnosis(CRASH_LOOP, text, advice))
    return wait


def inactive_waits(cluster: Cluster, now: float) -> Iterator[Wait]:
    """Returns the requesters that have no node, and those that a launcher is stranded with."""
    for pending in cluster.pods.pending.values():
        pod, model = pending.pod, cluster.inventory.server_configs.get(pending.pod.model)
        text = "it is not scheduled" + (f": {pending.waiting}" if pending.waiting else "")
        if model is None:
            text += f"; it also {server_config_missing(cluster, *pod.model)}"
        advice = f"kubectl describe pod -n {pod.namespace} {pod.name}"
        key = Key(pod.namespace, "", model.config) if model else None
        yield Wait(pod, key, None, Diagnosis("RequesterUnscheduled", text, advice))
    for each in not_released(cluster, now):
        assert each.launcher
        advice = f"kubectl delete pod -n {each.launcher.namespace} {each.launcher.name}"
        diagnosis = Diagnosis("LauncherStranded", each.text(cluster), advice)
        yield Wait(each.requester, each.launcher.key, each.launcher, diagnosis)


def _wait_of(cluster: Cluster, requester: Requester, decision: Callable[[Key], Decision]) -> Wait:
    for launcher in cluster.occupancy.launchers_on(requester.node):
        if launcher.requester_uid == requester.uid:
            return Wait(requester, launcher.key, launcher, _bound(requester, launcher))
    ref = Ref(requester.namespace, requester.server_config)
    if (model := cluster.inventory.server_configs.get(ref)) is None:
        text = f"requester {requester.name} {server_config_missing(cluster, *ref)}"
        advice = "Create the InferenceServerConfig, or correct the requester's annotation."
        return Wait(requester, None, None, Diagnosis("ServerConfigMissing", text, advice))
    key = Key(requester.namespace, requester.node, model.config)
    return Wait(requester, key, None, _unbound(cluster, decision(key)))


def trouble_of(launcher: Launcher) -> Diagnosis | None:
    """Returns why a launcher cannot serve, or None if it is Ready."""
    name, cause = launcher.name, launcher.unschedulable or launcher.waiting
    if launcher.terminating:
        advice = "The binder deletes its requester too." if launcher.requester else ""
        return Diagnosis("LauncherTerminating", f"launcher {name} is being deleted", advice)
    if launcher.finished and launcher.requester:
        advice = f"kubectl delete pod -n {launcher.namespace} {launcher.requester_name}"
        return Diagnosis(ReasonCode.BOUND_LAUNCHER_FAILED, stranded(launcher), advice)
    if launcher.finished:
        text = f"launcher {name} has ended ({launcher.finished})"
        return Diagnosis("LauncherFinished", text, _LOOK_AT_THE_POD)
    if launcher.ready:
        return None
    code, state = ReasonCode.STARTING, "not Ready"
    if launcher.scheduled_at is None:
        code, state = ReasonCode.UNSCHEDULED, "not scheduled"
    text = f"launcher {name} is {state}" + (f": {cause}" if cause else "")
    return Diagnosis(code, text, _ADVICE[code])


def _bound(requester: Requester, launcher: Launcher) -> Diagnosis:
    if trouble := trouble_of(launcher):
        return trouble
    if requester.ready_since is None:
        text = f"it is bound to launcher {launcher.name}, where its model is loading or waking"
        return Diagnosis("ModelLoading", text, f"Wait. If it lasts, {_LOOK_AT_THE_POD}")
    return Diagnosis("Served", f"it is Ready, and served by launcher {launcher.name}")


def _unbound(cluster: Cluster, decision: Decision) -> Diagnosis:
    if warm := sorted(x.name for x in decision.snapshot.launchers if is_warm(cluster, x)):
        text = f"launcher {warm[0]} is Ready, and the binder has not bound the requester"
        advice = (
            "Is FMA's dual-pods controller running? It binds a requester once its container runs."
        )
        return Diagnosis("NotBound", text, advice)
    return _shortage(decision.plan)


def _shortage(plan: Plan) -> Diagnosis:
    for code, advice in _ADVICE.items():
        for reason in plan.reasons:
            if reason.code is code:
                return Diagnosis(code, reason.text, advice)
    text = plan.counts.cause or "the node has no Ready launcher for it"
    return Diagnosis("NoLauncher", text, "`launcher-populator explain NODE` says more.")
