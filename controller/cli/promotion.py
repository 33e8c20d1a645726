"""Copies a next config's template to its live config. No other command's code writes."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from cache.client import Client
from cache.errors import ApiError
from cache.protocol import read_object
from controller.allocation.preloading.desired import SpareId
from controller.cli.errors import Failure
from controller.cli.inspector import Inspector
from controller.model import names
from controller.model.configs import Config
from controller.model.fields import Json
from controller.model.names import Ref
from controller.planning.plans import Decision, Progress
from controller.reporting.rollouts import RolloutState, state_of
from controller.runtime.kinds import CONFIGS

# A write of the config's status moves its resourceVersion too, and is no reason to give up.
_ATTEMPTS = 5


class Promotion(NamedTuple):
    """The two configs as they were when the staging was judged."""

    live: Config
    next: Config
    warnings: list[str]

    @property
    def is_done(self) -> bool:
        return bool(self.live.pod_template == self.next.pod_template)


def gate_state(inspector: Inspector, live: Ref) -> RolloutState:
    """Returns how far a config has come, as a pipeline should judge it. Call `decide` first.

    A staging is complete once it lags only on nodes with nothing warm to lose. A fleet with an
    autoscaler always has such a node.
    """
    state = state_of(inspector.cluster, live, inspector.counts)
    if state.staged and not state.loading:
        state.loading = _lost_spare(inspector, live)
    decisions = (each for key, each in inspector.decisions.items() if key.config_ref == live)
    if state.staged and state.nodes[Progress.READY] and not any(map(_holds_up, decisions)):
        problems = [each for each in state.problems if not each.startswith("staging on ")]
        nodes = Counter({Progress.READY: state.nodes[Progress.READY]})
        return replace(state, nodes=nodes, problems=problems)
    return state


def _lost_spare(inspector: Inspector, live: Ref) -> str:
    """Names a declared spare that a promotion would lose, though the staging was complete once."""
    index = inspector.room.index
    for spares in sorted(each for each in index.by_config.get(live, ()) if each.staged):
        desired = index.desired[spares]
        needed = min(desired.wanted, index.total(SpareId(spares.model)).loaded)
        if desired.declared and index.total(spares).loaded < needed:
            why = inspector.room.queue.why_short(desired, inspector.clock.now())
            return f"{spares.model.name} is not preloaded yet: {why.reason}"
    return ""


def _holds_up(decision: Decision) -> bool:
    """Whether a promotion now would cool this node, or the next template is unproven there."""
    snapshot, staged = decision.snapshot, decision.plan.counts.staged
    if staged.progress is Progress.HALTED or (staged.problem and not staged.node_fault):
        return True
    if staged.canary:
        return True
    if staged.progress in (Progress.NONE, Progress.READY):
        return False
    next_hash = snapshot.staging and snapshot.staging.revision.hash
    return any(x.live and x.ready and x.template_hash != next_hash for x in snapshot.launchers)


def prepare(inspector: Inspector, live: Ref, *, force: bool = False) -> Promotion:
    """Checks the staging, and raises Failure if there is none or it is incomplete."""
    cluster, title = inspector.cluster, inspector.title(*live)
    inspector.decide()
    state, source = gate_state(inspector, live), cluster.templates.next_of(live)
    if source is None:
        hint = f"create a LauncherConfig with the annotation {names.NEXT_FOR}: {live[1]}"
        problems = "; ".join([*state.problems, hint])
        raise Failure(f"{title} needs exactly one next config: {problems}")
    if error := cluster.revisions[source].error:
        raise Failure(f"{inspector.title(*source)} cannot be promoted: {error}")
    warnings = []
    if state.staged and not state.complete:
        lack = f"{state.ready} of {state.wanted} staged launchers are Ready"
        if state.ready >= state.wanted:
            own = (x for key, x in inspector.decisions.items() if key.config_ref == live)
            canaries = filter(None, (each.plan.counts.staged.canary for each in own))
            lack = next(canaries, state.loading) or lack
        why = f"is halted: {state.problems[0]}" if state.halted else f"is incomplete: {lack}"
        if not force:
            raise Failure(
                f"the staging of {title} {why}\n"
                "See `rollout status`, or give --force and accept cold starts."
            )
        warnings.append(f"the staging {why}; expect cold starts")
    return Promotion(cluster.configs[live], cluster.configs[source], warnings)


async def promote(client: Client, promotion: Promotion, *, dry_run: bool = False) -> list[str]:
    """Copies the template, and returns warnings. Fails if a config changed since `prepare`."""
    meta = promotion.live.meta
    query = {"fieldManager": names.PROGRAM} | ({"dryRun": "All"} if dry_run else {})
    for _ in range(_ATTEMPTS):
        try:
            source = await _read_unedited(client, promotion.next)
            target = await _read_unedited(client, promotion.live)
            version = target["metadata"]["resourceVersion"]
            # A merge would keep what the next template leaves out, and so give another hash.
            patch = [
                {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
                {"op": "add", "path": "/spec/podTemplate", "value": source["spec"]["podTemplate"]},
            ]
            headers = {"Content-Type": "application/json-patch+json"}
            await client.request(
                "PATCH", CONFIGS.path(*meta.ref), patch, query=query, headers=headers
            )
        except ApiError as error:
            if error.status != 409:
                why = error.message if error.status == 404 else error.advice(CONFIGS)
                outcome = "may not have been" if error.uncertain else "was not"
                raise Failure(f"{meta.name} {outcome} promoted: {why}") from None
        else:
            return _not_copied(source["spec"], target["spec"])
    raise Failure(f"{meta.name} was not promoted, as it keeps changing; try again")


async def _read_unedited(client: Client, config: Config) -> Json:
    item = read_object(await client.request("GET", CONFIGS.path(*config.meta.ref)))
    now, then = item["metadata"], config.meta
    if (now["uid"], now["generation"]) != (then.uid, then.generation):
        raise Failure(
            f"nothing was promoted, as {then.name} was edited after its staging was checked; "
            "look at that edit, and try again"
        )
    return item


def _not_copied(source: Json, target: Json) -> list[str]:
    return [
        f"spec.{field} differs between the two configs, and only spec.podTemplate is copied"
        for field in sorted({*source, *target} - {"podTemplate"})
        if source.get(field) != target.get(field)
    ]
