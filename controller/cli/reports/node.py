"""The report of `explain NODE`."""

from controller.allocation.room_totals import without_gpu_room
from controller.allocation.sleepers import out_of_reach
from controller.cli.errors import BadInput
from controller.cli.inspector import Inspector
from controller.cli.reports.room import kept_out_rows, room_rows
from controller.launcher.template import Template, hostname_warning, is_built_from
from controller.model.duration import format_time
from controller.model.fields import Json, show
from controller.model.names import HOSTNAME, Key
from controller.model.nodes import Node
from controller.model.pods import Launcher, Models
from controller.model.population_policies import Policy, Rule
from controller.planning.actions import Delete
from controller.reporting.requesters import server_config_missing
from controller.reporting.spelling import did_you_mean
from controller.state.cluster import Cluster
from controller.state.suspects import config_missing

_MOST_MISSING_CONFIGS = 20


def node_report(inspector: Inspector, name: str, warnings: list[str]) -> Json:
    """Returns a node's policies, launchers and room. Call the inspector's `decide` first."""
    cluster = inspector.cluster
    node, keys = cluster.types.nodes.get(name), sorted(cluster.keys_on(name))
    if node is None and not keys:
        hint = did_you_mean(name, cluster.types.nodes)
        raise BadInput(f"there is no node named {show(name)}{hint}")
    warnings = [*warnings, *(node.warnings if node else ())]
    if node and keys:
        warnings.append(hostname_warning(name, node.labels.get(HOSTNAME)))
    warnings += [
        f"requester {inspector.title(each.namespace, each.name)} "
        + server_config_missing(cluster, each.namespace, each.server_config)
        for each in cluster.occupancy.unresolved_on(name)
    ]
    states = [inspector.node_state(name)] if node else []
    for state in states if inspector.models() else ():
        warnings += (why for x, why in without_gpu_room(state).items() if inspector.shows(x))
    return {
        "node": name,
        "namespaces": [namespace for namespace in inspector.namespaces if namespace],
        "policies": [
            _verdict(inspector, x, node)
            for x in map(cluster.policies.__getitem__, inspector.shown(cluster.policies))
        ],
        "configs": [account(inspector, key) for key in keys],
        "room": next(iter(room_rows(states)), None),
        "sparesKeptOut": kept_out_rows(inspector, name),
        "warnings": list(filter(None, warnings)),
    }


def account(inspector: Inspector, key: Key) -> Json:
    """Returns what one config wants and has on one node."""
    snapshot, outcome = inspector.decision(key)
    leaving = {a.launcher.name: a.why.value for a in outcome.actions if isinstance(a, Delete)}
    template = snapshot.revision.template if snapshot.revision else None
    staged = {digest: x.next_config for digest, x in (snapshot.staged_hashes or {}).items()}
    return {
        "namespace": key.namespace,
        "config": key.config,
        "policy": max((ask.count for ask in snapshot.desired), default=0),
        "demand": outcome.counts.demand,
        "forPreloading": snapshot.for_preloading,
        "waiting": outcome.counts.waiting,
        "wanted": outcome.counts.wanted,
        "ready": outcome.counts.ready,
        "bound": outcome.counts.bound,
        "reasons": [{"reason": each.code, "message": each.text} for each in outcome.reasons],
        "launchers": [
            {
                "name": launcher.name,
                "state": _state(launcher),
                "cause": launcher.unschedulable or launcher.waiting or None,
                "upToDate": bool(template and _is_up_to_date(launcher, template, key)),
                "loading": load_of(inspector.cluster, launcher),
                "stagedFrom": staged.get(launcher.template_hash),
                "toBeDeleted": leaving.get(launcher.name),
                "sleepers": _sleepers(inspector.cluster, launcher),
            }
            for launcher in sorted(snapshot.launchers, key=lambda launcher: launcher.name)
        ],
    }


def load_of(cluster: Cluster, launcher: Launcher) -> Json | None:
    """Returns the load for which a launcher is hidden from the binder, if it is."""
    if not (launcher.preloader and launcher.idle):
        return None
    pod = cluster.preloads.of(launcher)
    return {"preloader": launcher.preloader, "model": pod.job.model.name if pod else None}


def describe_load(load: Json) -> str:
    if load["model"] is None:
        return f"hidden from the binder for preloader {load['preloader']}, which does not exist"
    return f"hidden from the binder while preloader {load['preloader']} loads {load['model']}"


def _is_up_to_date(launcher: Launcher, template: Template, key: Key) -> bool:
    if launcher.preloader:  # It lacks the hash that the binder looks for.
        return launcher.template_hash == template.hash
    return is_built_from(launcher, template, key)


def _verdict(inspector: Inspector, policy: Policy, node: Node | None) -> Json:
    rule, counts = policy.rule, None
    if errors := inspector.cluster.policy_errors(policy.meta.ref):
        why = f"{'refused' if rule else 'invalid'}: {'; '.join(errors)}"
    elif node is None or rule is None:
        why = "the node does not exist"
    elif failure := rule.first_failure(node):
        why = failure.complaint(node)
    else:
        counts, why = _asked(inspector, policy, rule, node)
    return {
        "namespace": policy.meta.namespace,
        "name": policy.meta.name,
        "matches": counts is not None,
        "counts": counts or {},
        "message": why,
    }


def _asked(
    inspector: Inspector, policy: Policy, rule: Rule, node: Node
) -> tuple[dict[str, int], str]:
    namespace, name = policy.meta.ref
    desired = rule.desired_on(name, node) or {}
    missing = [config for config in desired if (namespace, config) not in inspector.cluster.configs]
    if rule.total is not None:
        for config in desired.keys() - missing:
            shares = inspector.leader_loop.context.allocator.shares.desired(
                Key(namespace, node.name, config)
            )
            desired[config] = next(
                (each for each in shares if each.policy == name), desired[config]
            )
    listed = ", ".join(
        f"{ask.count} of {config}{' (clamped)' if ask.clamped else ''}"
        for config, ask in desired.items()
    )
    why = f"asks for {listed or 'nothing'}"
    why += "" if rule.total is None else f", as the node's share of a total of {rule.total}"
    why += f", counted per {rule.count_per}" if rule.count_per else ""
    why += f", and {rule.spare} more than demand" if rule.spare else ""
    texts = (why, *map(config_missing, missing[:_MOST_MISSING_CONFIGS]))
    return {config: ask.count for config, ask in desired.items()}, "; ".join(texts)


def _state(launcher: Launcher) -> str:
    if launcher.terminating:
        state = "terminating"
    elif launcher.finished:
        state = launcher.finished
    elif launcher.ready:
        state = "Ready"
    else:
        state = "unscheduled" if launcher.scheduled_at is None else "starting"
    if launcher.requester:
        return f"{state}, bound to {launcher.requester_name}"
    has_models = launcher.models is Models.SOME and not launcher.preloader
    return f"{state}, holds models" if has_models else state


def _sleepers(cluster: Cluster, launcher: Launcher) -> list[Json] | None:
    """Returns a launcher's sleepers, or None if they are unknown."""
    if (sleepers := cluster.inventory.sleepers(launcher)) is None:
        return [] if launcher.preloader else None
    in_use = cluster.gpus.taken(launcher.node)
    return [
        {
            "model": each.model,
            "gpus": each.gpus,
            "lastUsed": format_time(each.last_used),
            "outOfReach": out_of_reach(cluster, launcher, each, in_use) or None,
        }
        for each in sleepers
    ]
