"""Finds violations in the watch history and the audit log. It shares no code with the planner."""

from collections import Counter, defaultdict

from controller.sandbox.objects import annotation
from tests.chaos.history import apply_change

MEMORY_SECONDS = 30
"""A create may answer what was wanted this long ago, as the faults delay watches that much."""


def wanted(state):
    """By (node, config). Each model is named after its config."""
    counts = Counter((p.node, p.model) for p in state["Pod"].values() if p.model and p.live)
    for name, node in state["Node"].items():
        for policy in state["LauncherPopulationPolicy"].values():
            if _is_valid(policy) and _selects(policy["enhancedNodeSelector"], node):
                for entry in policy["countForLauncher"]:
                    key = (name, entry["launcherConfigName"])
                    counts[key] = max(counts[key], entry["launcherCount"])
    return counts


def _is_valid(policy):
    expressions = policy["enhancedNodeSelector"]["labelSelector"]["matchExpressions"]
    return all(each["operator"] == "In" for each in expressions) and all(
        0 <= entry["launcherCount"] <= 256 for entry in policy["countForLauncher"]
    )


def _selects(selector, node):
    least = selector.get("allocatableResources", {}).get("nvidia.com/gpu", {"min": 0})["min"]
    expressions = selector["labelSelector"]["matchExpressions"]
    return node["gpus"] >= least and all(
        node["labels"].get(e["key"]) in e["values"] for e in expressions
    )


def bound_deletions(changes, calls):
    """Nothing else in the run deletes a bound launcher, so any such deletion is ours."""
    victims, last = set(), {}
    for change in changes:
        if change.kind == "Pod":
            old, new = last.get(change.name), change.new
            if old and old.bound and not old.deleted and (new is None or new.deleted):
                victims.add(old.name)
            last[change.name] = new
    for call in calls:
        if call.stored and (call.verb, call.resource) == ("delete", "pods"):
            victims.update([call.name] if annotation(call.response, "requester") else [])
    return [f"bound launcher {name} was deleted" for name in sorted(victims)]


def unwanted_creates(changes):
    """Counts the launchers that the creator must have known of: its own, and all that are old."""
    state, violations, born = defaultdict(dict), [], {}
    current, wanted_until = Counter(), {}
    for change in sorted(changes, key=lambda change: change.revision):
        is_new = change.name not in state[change.kind]
        pod = (change.new or state["Pod"][change.name]) if change.kind == "Pod" else None
        apply_change(state, change)
        if pod is None or pod.model:
            wanted_until |= dict.fromkeys(current.items(), change.at)
            current = wanted(state)
        elif is_new:
            born[pod.uid], key, horizon = (
                change.at,
                (pod.node, pod.config),
                change.at - MEMORY_SECONDS,
            )
            if not pod.by_populator:
                continue
            existing = sum(
                each.live
                and each.hash == pod.hash
                and (each.by_populator or born[each.uid] < horizon)
                for each in state["Pod"].values()
            )
            recent = (n for (k, n), until in wanted_until.items() if k == key and until >= horizon)
            if existing > (most := max([current[key], *recent])):
                violations.append(
                    f"{pod.name} was launcher {existing} of {key}, which wanted {most}"
                )
    return violations


def writes_without_the_lease(calls):
    holder, violations = None, []
    for call in sorted((call for call in calls if call.stored), key=lambda call: call.received):
        if call.resource == "leases":
            holder = call.user
        elif call.user != holder:
            violations.append(
                f"{call.user} wrote {call.resource} {call.name} under {holder}'s Lease"
            )
    return violations


def unsettled(state, current_hash):
    """`current_hash` gives the hash that the binder computes for a (node, config)."""
    goal, launchers = wanted(state), defaultdict(list)
    for pod in state["Pod"].values():
        if pod.config:
            launchers[pod.node, pod.config].append(pod)
    problems = []
    for key in sorted({*goal, *launchers}):
        bound = sum(pod.bound and pod.live for pod in launchers[key])
        idle = [pod for pod in launchers[key] if not pod.bound]
        should = max(goal[key] - bound, 0) if key[0] in state["Node"] else 0
        usable = sum(pod.live and pod.ready and pod.hash == current_hash(*key) for pod in idle)
        if not len(idle) == usable == should:
            problems.append(f"{key} should have {should} usable idle launchers, and has {idle}")
    return problems
