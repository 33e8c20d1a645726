"""Finds violations in the watch history and the audit log. It shares no code with the planner."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from itertools import combinations, product

from controller.sandbox.objects import annotation
from tests.chaos.history import STEERING, apply_change, in_order

MEMORY_SECONDS = 30
"""A write may answer what was so this long ago, as the faults delay watches that much."""
STUCK_SECONDS = 120
"""A launcher that is still not Ready by then may get another beside it."""
RECOVERY_SECONDS = 60
"""The longest that the healthy namespace may wait while the controller itself is under attack."""


def wanted(state):
    """By (node, config). Each model is named after its config."""
    counts = Counter((p.node, p.model) for p in state["Pod"].values() if p.model and p.live)
    for name, node in state["Node"].items():
        for config, count in asked(state["LauncherPopulationPolicy"].values(), node).items():
            counts[name, config] = max(counts[name, config], count)
    drained = {name for name, node in state["Node"].items() if node["drained"]}
    return Counter({key: count for key, count in counts.items() if key[0] not in drained})


def asked(policies, node):
    """By config. In the run, `count-per` only ever names a resource that no node has."""
    counts = {}
    for policy in policies:
        if _is_valid(policy) and not policy["per"] and _selects(policy, node):
            for entry in policy["countForLauncher"]:
                config = entry["launcherConfigName"]
                counts[config] = max(counts.get(config, 0), entry["launcherCount"])
    return counts


def _is_valid(policy):
    expressions = policy["enhancedNodeSelector"]["labelSelector"]["matchExpressions"]
    return all(each["operator"] == "In" for each in expressions) and all(
        0 <= entry["launcherCount"] <= 256 for entry in policy["countForLauncher"]
    )


def _selects(policy, node):
    selector = policy["enhancedNodeSelector"]
    least = selector.get("allocatableResources", {}).get("nvidia.com/gpu", {"min": 0})["min"]
    expressions = selector["labelSelector"]["matchExpressions"]
    return node["gpus"] >= least and all(
        node["labels"].get(e["key"]) in e["values"] for e in expressions
    )


def is_deletion(old, change):
    return not change.listed and not old.deleted and (change.new is None or change.new.deleted)


def bound_deletions(changes, calls):
    """Nothing else in the run deletes a bound launcher, so any such deletion is ours."""
    victims, last = set(), {}
    for change in changes:
        if change.kind == "Pod":
            old = last.get(change.name)
            if old and old.bound and is_deletion(old, change):
                victims.add(old.name)
            last[change.name] = change.new
    for call in calls:
        if call.stored and (call.verb, call.resource) == ("delete", "pods"):
            victims.update([call.name] if annotation(call.response, "requester") else [])
    return [f"bound launcher {name} was deleted" for name in sorted(victims)]


def unwanted_creates(changes, late=()):
    """Counts the launchers that the creator must have known of: its own, and all that are old.

    It cannot know of those in `late`, whose creates admission held, perhaps past a change of
    leader. Nor does it know what a restore of etcd has brought back until it has relisted.
    Each watch has a lag of its own, so it may pair any recent policies with any recent node.
    """
    state, violations, born = defaultdict(dict), [], {}
    current, wanted_until, restored = Counter(), {}, -math.inf
    former = defaultdict(list)  # by kind, its states, each with when it ended
    for change in in_order(changes):
        is_new = change.name not in state[change.kind]
        pod = (change.new or state["Pod"][change.name]) if change.kind == "Pod" else None
        if pod is None:
            former[change.kind].append((change.at, dict(state[change.kind])))
        apply_change(state, change)
        if pod and change.listed:
            restored = change.at
        if pod is None or pod.model:
            wanted_until |= dict.fromkeys(current.items(), change.at)
            current = wanted(state)
        elif is_new:
            born[pod.name], horizon = change.at, change.at - MEMORY_SECONDS
            if not pod.by_populator or pod.stripped or pod.name in late or restored > horizon:
                continue
            key = (pod.node, pod.config)
            policies, nodes, configs = (
                [state[kind], *(each for until, each in former[kind] if until >= horizon)]
                for kind in ("LauncherPopulationPolicy", "Node", "LauncherConfig")
            )
            staged = {(x["next for"], x["image"]) for each in configs for x in each.values()}
            existing = sum(
                each.live
                and not (each.bound and (pod.config, pod.image) in staged)
                and (each.config, each.hash) == (pod.config, pod.hash)
                and ((each.by_populator and each.name not in late) or born[each.name] < horizon)
                and (each.ready or born[each.name] > change.at - STUCK_SECONDS)
                for each in state["Pod"].values()
            )
            recent = (n for (k, n), until in wanted_until.items() if k == key and until >= horizon)
            mixed = (
                asked(written.values(), node).get(pod.config, 0)
                for written, seen in product(policies, nodes)
                if (node := seen.get(pod.node)) and not node["drained"]
            )
            if existing > current[key] and existing > (
                most := max([current[key], *recent, *mixed])
            ):
                violations.append(
                    f"{pod.name} was launcher {existing} of {key}, which wanted {most}"
                )
    return violations


def shortages(changes, end):
    """From when to when some key had fewer launchers than it wanted."""
    state, since = defaultdict(dict), None
    for change in in_order(changes):
        apply_change(state, change)
        present = Counter((p.node, p.config) for p in state["Pod"].values() if p.live)
        if wanted(state) - present:
            since = change.at if since is None else since
        elif since is not None:
            yield since, change.at
            since = None
    if since is not None:
        yield since, end


def longest_wait(waits, spells):
    """Counting only the time inside a spell."""
    overlaps = (min(to, end) - max(since, start) for since, to in waits for start, end in spells)
    return max([0, *overlaps])


def slow_service(waits, spells, bound):
    """`waits` are the healthy namespace's. In `spells`, only the other one was in trouble."""
    limits = (
        (spells, bound, "while only the other was in trouble"),
        ([(-math.inf, math.inf)], RECOVERY_SECONDS, "in all"),
    )
    return [
        f"the healthy namespace waited {longest:.1f} s for a launcher {when}"
        for periods, limit, when in limits
        if (longest := longest_wait(waits, periods)) > limit
    ]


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
    orphans = (pod for pod in state["Pod"].values() if pod.stripped and not pod.bound)
    problems = [f"{pod.name} was stripped of its identity, and is still there" for pod in orphans]
    for key in sorted({*goal, *launchers}):
        bound = sum(pod.bound and pod.live for pod in launchers[key])
        idle = [pod for pod in launchers[key] if not pod.bound]
        should = max(goal[key] - bound, 0) if key[0] in state["Node"] else 0
        usable = sum(pod.live and pod.ready and pod.hash == current_hash(*key) for pod in idle)
        # A bound launcher of an old template keeps its replacement, if that exists already.
        twins = sum(p.bound and p.live and p.hash != current_hash(*key) for p in launchers[key])
        if len(idle) != usable or not should <= usable <= should + twins:
            problems.append(f"{key} should have {should} usable idle launchers, and has {idle}")
    return problems


def untrue_labels(state, changes):
    """For a settled state, in which every idle launcher is Ready and of the current template.

    A launcher may lack the label of a model that it holds, as a controller can miss a bind.
    """
    loaded = defaultdict(set)
    for change in changes:
        if change.kind == "Pod" and change.new and change.new.instance:
            loaded[change.name].add(change.new.instance)
    pods = [pod for pod in state["Pod"].values() if pod.live]
    warm, asleep = STEERING
    idle = [pod for pod in pods if pod.config and not pod.bound]
    steered = [pod for pod in idle if state["LauncherConfig"][pod.config]["steer"]]
    problems = [
        f"{node} has {count} idle launchers with the warm label"
        for node in sorted({pod.node for pod in steered})
        if (count := sum(warm in pod.steering for pod in steered if pod.node == node)) != 1
    ]
    for pod in idle:
        allowed = set()
        if pod in steered:
            busy = {gpu for other in pods if other.node == pod.node for gpu in other.gpus}
            held = _held(loaded[pod.name], pod.signature)
            allowed = {warm} | {asleep + each.model for each in held if not each.gpus & busy}
        if not pod.steering <= allowed:
            has, may = sorted(pod.steering), sorted(allowed)
            problems.append(f"{pod.name} has the labels {has}, and those true of it are {may}")
    return problems


def _held(loaded, signature):
    """The run's launchers hold at most two instances."""
    for instances in (*combinations(loaded, 1), *combinations(loaded, 2)):
        text = json.dumps(sorted([each.id, "running"] for each in instances), separators=(",", ":"))
        if hashlib.sha256(text.encode()).hexdigest() == signature:
            return instances
    return ()
