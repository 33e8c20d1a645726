"""The report of `explain pod/NAME`."""

from cache.errors import ApiError
from cache.protocol import pages
from cache.resources import PODS
from controller.cli.errors import BadInput, Failure
from controller.cli.inspector import Inspector
from controller.cli.reports.misses import read_misses
from controller.cli.reports.node import account, describe_load, load_of
from controller.model import names, pod_wire
from controller.model.duration import format_duration
from controller.model.fields import Json, show
from controller.model.names import Key, Ref
from controller.model.pods import Launcher, decode_as_launcher, decode_pod
from controller.model.requesters import Requester
from controller.model.wire import Encoded, decode_as
from controller.reporting.spelling import did_you_mean
from controller.reporting.starts import MISSED
from controller.reporting.waits import Diagnosis, Wait, inactive_waits, trouble_of, wait_of

_NO_KEY = Key("", "", "")


async def pod_report(inspector: Inspector, name: str, warnings: list[str]) -> Json:
    """Returns a Pod's state, its cause and advice. Call the inspector's `decide` first."""
    encoded = await _find(inspector, name)
    pod, meta = decode_pod(encoded), decode_as(pod_wire.DECODER, encoded).metadata
    now = inspector.clock.now()
    inactive = (
        each
        for each in inactive_waits(inspector.cluster, now)
        if meta.uid in (each.requester.uid, each.launcher and each.launcher.uid)
    )
    if wait := next(inactive, None):
        found = _describe(wait, now)
    elif isinstance(pod, Launcher):
        found = _launcher(inspector, pod)
    elif meta.annotations.server_config:
        # That record has what any Pod can wait for: the scheduler, a gate or a container.
        own = decode_as_launcher(encoded, _NO_KEY)
        found = _requester(inspector, pod, own, meta.annotations.server_config)
    else:
        raise BadInput(
            f"Pod {name} is neither a launcher nor a requester, which has the annotation "
            f"{names.SERVER_CONFIG}"
        )
    key = Key(meta.namespace, found["node"], found["config"])
    return {
        "pod": name,
        "role": "launcher" if isinstance(pod, Launcher) else "requester",
        **found,
        "start": await _start(inspector, pod) if isinstance(pod, Requester) else None,
        "namespaces": [namespace for namespace in inspector.namespaces if namespace],
        "configs": [account(inspector, key)] if all(key) else [],
        "warnings": list(filter(None, warnings)),
    }


def waiting_rows(inspector: Inspector, now: float) -> list[Json]:
    """Returns the requesters that are not served, the one that has waited longest first."""
    cluster = inspector.cluster
    waits = [wait_of(cluster, each, inspector.decision, now) for each in inspector.requesters()]
    waits += (x for x in inactive_waits(cluster, now) if inspector.shows(x.requester.namespace))
    waits.sort(key=lambda x: (x.requester.scheduled_at, x.requester.namespace, x.requester.name))
    return [_describe(each, now) for each in waits if not each.served]


def _describe(wait: Wait, now: float) -> Json:
    requester, launcher = wait.requester, wait.launcher
    # One that was served until its launcher failed has waited since then.
    since = max(requester.scheduled_at, (launcher and launcher.unready_since) or 0)
    return _chain(
        requester.namespace,
        wait.diagnosis,
        requester=requester.name,
        serverConfig=requester.server_config,
        config=wait.key and wait.key.config,
        node=requester.node or None,
        launcher=launcher and launcher.name,
        waitingSeconds=None if wait.served else max(int(now - since), 0),
    )


def _chain(namespace: str, diagnosis: Diagnosis, **links: object) -> Json:
    unknown = ("requester", "serverConfig", "config", "node", "launcher", "waitingSeconds")
    return {"namespace": namespace, **dict.fromkeys(unknown), **links, **diagnosis._asdict()}


def _requester(inspector: Inspector, pod: Requester | None, own: Launcher, model: str) -> Json:
    """Describes a requester. `pod` is None unless it is scheduled and has not ended."""
    cluster, cause = inspector.cluster, own.unschedulable or own.waiting
    advice = f"kubectl describe pod -n {own.namespace} {own.name}"
    if pod:
        wait = wait_of(cluster, pod, inspector.decision, inspector.clock.now())
        if cause and wait.diagnosis.reason == "NotBound":
            text = f"the binder waits for the requester to run: {cause}"
            wait = wait._replace(diagnosis=Diagnosis("RequesterNotRunning", text, advice))
        return _describe(wait, inspector.clock.now())
    known = cluster.inventory.server_configs.get(Ref(own.namespace, model))
    text = "it is being deleted" if own.terminating else f"it has ended ({own.finished})"
    diagnosis = Diagnosis("RequesterEnded", text, advice)
    if own.live:
        diagnosis = Diagnosis("RequesterUnscheduled", "it has only just been created", advice)
    bound = (x for x in cluster.bound.get(own.namespace, {}).values() if x.requester_uid == own.uid)
    launcher = next(bound, None)
    return _chain(
        own.namespace,
        diagnosis,
        requester=own.name,
        serverConfig=model,
        config=known and known.config,
        node=launcher and launcher.node,
        launcher=launcher and launcher.name,
    )


async def _start(inspector: Inspector, requester: Requester) -> Json | None:
    """Returns how a requester that is served was started."""
    if requester.ready_since is None:
        return None
    seconds = max(int(requester.ready_since - requester.scheduled_at), 0)
    misses = await read_misses(inspector.client, requester.namespace, uid=requester.uid)
    if isinstance(misses, str) or not misses:
        why = misses or f"it was hot, unless its {MISSED} Event has expired or was never recorded"
        text = f"took {format_duration(seconds)}; {why}"
        return {"path": None, "cause": None, "seconds": seconds, "message": text}
    latest = {field: misses[0][field] for field in ("path", "cause", "message")}
    return latest | {"seconds": seconds}


def _launcher(inspector: Inspector, launcher: Launcher) -> Json:
    cluster, name = inspector.cluster, launcher.name
    for requester in cluster.occupancy.requesters_on(launcher.node):
        if requester.uid == launcher.requester_uid:
            wait = wait_of(cluster, requester, inspector.decision, inspector.clock.now())
            return _describe(wait, inspector.clock.now())
    if trouble := trouble_of(launcher):
        diagnosis = trouble
    elif launcher.requester:
        text = f"launcher {name} is bound to {launcher.requester_name}, which is ending or gone"
        advice = "The binder unbinds it. If that lasts: is FMA's dual-pods controller running?"
        diagnosis = Diagnosis("RequesterEnded", text, advice)
    elif load := load_of(cluster, launcher):
        diagnosis = Diagnosis("Preloading", f"launcher {name} is {describe_load(load)}")
    else:
        diagnosis = Diagnosis("Idle", f"launcher {name} is Ready, and not bound")
    return _chain(
        launcher.namespace,
        diagnosis,
        requester=launcher.requester_name or None,
        config=launcher.config,
        node=launcher.node,
        launcher=name,
    )


async def _find(inspector: Inspector, name: str) -> Encoded:
    """Reads the Pod from the server, as the caches lack requesters that have ended."""
    found: list[Encoded] = []
    query = {"fieldSelector": f"metadata.name={name}"}
    try:
        for namespace in inspector.namespaces if names.is_object_name(name) else ():
            async for page in pages(inspector.client, PODS.path(namespace), query, 500):
                found += page.items or ()
    except ApiError as error:
        raise Failure(error.advice(PODS)) from None
    if len(found) > 1:
        where = ", ".join(decode_as(pod_wire.DECODER, each).metadata.namespace for each in found)
        raise BadInput(f"there is a Pod named {name} in {where}; choose one with -n")
    if not found:
        occupancy = inspector.cluster.occupancy
        requesters = (x.name for node in occupancy.nodes() for x in occupancy.requesters_on(node))
        known = [*requesters, *(each.name for each in occupancy.all_launchers())]
        hint = did_you_mean(name, known)
        where = ", ".join(inspector.namespaces) or "any namespace"
        raise BadInput(f"there is no Pod named {show(name)} in {where}{hint}")
    return found[0]
