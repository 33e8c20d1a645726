"""Judges the namespace that preloads: its loads, its pool and its trims.

The rules and the figures are worked out from the manual, and none comes from the controller.
"""

import math
from collections import Counter, defaultdict
from itertools import combinations
from typing import NamedTuple

from tests.chaos.history import apply_change, in_order
from tests.chaos.judge import MEMORY_SECONDS, RECOVERY_SECONDS, is_deletion, longest_wait

NODE_GIB = {"preloaded0": 512, "preloaded1": 128, "preloaded2": 128}
"""The first is limited by its GPUs, and the others by their memory, which holds three instances."""
GPUS, GPU_MEBIBYTES, INSTANCE_GIB = 2, 81559, 31
SLEEPERS_PER_GPU = math.floor((GPU_MEBIBYTES / 1024 * (1 - 0.92) - 1.3) / 1.9)
MAX_INSTANCES = {"solo": 1, "shared": 2}
POLICY_COUNT = 1
_EMPTY_LAUNCHERS = 2


class Held(NamedTuple):
    """An instance, as its launcher knows it."""

    id: str
    gpus: frozenset
    state: str = "asleep"
    preloader: str = ""
    """Set until the first sleep of an instance that a preloader has created."""


class Trouble(NamedTuple):
    text: str
    may_last: float = RECOVERY_SECONDS
    """With 0, it must never be seen."""
    is_urgent: bool = True
    """Whether a leader that nothing disturbs ends it at once."""


def troubles(pods, held, cut_short=()):
    """Returns what is wrong at this moment. `held` has each running launcher's instances by name.

    `cut_short` names the preloaders that were given no time to delete their instances.
    """
    launchers = {pods[name]: each for name, each in held.items() if name in pods}
    launchers = {pod: each for pod, each in launchers.items() if pod.live}
    return {
        *_passed_limits(launchers),
        *_clashes(launchers, cut_short),
        *_exposed_loads(launchers),
        *_misused_hidden_launchers(pods),
    }


def _passed_limits(launchers):
    """Only an idle launcher can be trimmed, so a limit counts where one adds to the excess."""
    for node in NODE_GIB:
        there = {pod: each for pod, each in launchers.items() if pod.node == node}
        for pod in (each for each in there if not (each.bound or each.hidden)):
            for limit in _limits_passed_by(pod, there):
                yield Trouble(f"{limit} was past its limit")


def _limits_passed_by(pod, launchers):
    """Returns the GPUs, and the node, that this launcher's instances help to take past a limit."""
    running = [x for each in launchers.values() for x in each if x.state != "stopped"]
    sleepers = Counter(gpu for each in running if each.state == "asleep" for gpu in each.gpus)
    own = [each for each in launchers[pod] if each.state == "asleep"]
    limits = [gpu for each in own for gpu in each.gpus if sleepers[gpu] > SLEEPERS_PER_GPU]
    if own and len(running) * INSTANCE_GIB > 0.9 * NODE_GIB[pod.node]:
        limits.append(f"the memory of {pod.node}")
    return limits


def _clashes(launchers, cut_short):
    """Only a preloader that is cut short frees its GPU before anyone can end its instance."""
    awake = [
        (pod.name, x)
        for pod, each in launchers.items()
        for x in each
        if x.state in ("loading", "awake")
    ]
    for (first, one), (second, other) in combinations(sorted(awake), 2):
        if one.gpus & other.gpus:
            text = f"{first} and {second} had instances awake on one GPU"
            is_excused = one.preloader in cut_short or other.preloader in cut_short
            yield Trouble(text, RECOVERY_SECONDS if is_excused else 0)


def _exposed_loads(launchers):
    for pod, instances in launchers.items():
        if any(each.preloader for each in instances):
            if not pod.hidden:
                yield Trouble(f"the binder could see {pod.name} during a load", 0)
            if len(instances) > 1:
                yield Trouble(f"a load went into {pod.name}, which was not empty", 0)


def _misused_hidden_launchers(pods):
    for pod in (each for each in pods.values() if each.hidden and each.live):
        if pod.bound or pod.hash:
            yield Trouble(f"{pod.name} was open to the binder while it was marked as hidden", 0)
        if not (pod.hidden in pods and pods[pod.hidden].live):
            # The outcome of a preloader's create can be unknown for a while.
            yield Trouble(f"{pod.name} was hidden with no live preloader", is_urgent=False)


def lasting_troubles(spans, spells, bound):
    """`spans` lists from when to when each Trouble was seen. In `spells`, nothing hindered us."""
    violations = []
    for trouble, times in spans.items():
        longest = max(to - since for since, to in times)
        if longest >= trouble.may_last:
            violations.append(f"{trouble.text}, for {longest:.1f} s")
        elif trouble.is_urgent and (undisturbed := longest_wait(times, spells)) > bound:
            violations.append(f"{trouble.text}, for {undisturbed:.1f} s of a truce")
    return violations


def pool_size(pods, key, contents):
    """Returns the fewest and the most launchers that a (node, config) can want, given these Pods.

    The two differ while Pods come and go. `contents` has the instances for each signature.
    """
    on_node = [pod for pod in pods if pod.node == key[0]]
    launchers = [pod for pod in on_node if pod.config == key[1] and pod.live]
    in_use = sum(pod.bound or bool(pod.hidden or contents.get(pod.signature)) for pod in launchers)
    requesters = [pod for pod in on_node if pod.model]
    live = [pod for pod in requesters if pod.live]
    waiting = sum(pod.model == key[1] and not pod.gpus for pod in live)
    # A launcher keeps its GPU until the unbind, which can come after its requester has gone.
    taken = len(requesters) + sum(pod.bound for pod in on_node)

    # A load counts from when it is chosen, and a create can overtake the patches that hide it.
    unseen_loads = max(GPUS - len(live) - sum(bool(pod.hidden) for pod in launchers), 0)

    bound = sum(pod.bound for pod in launchers)
    serving = max(bound, sum(pod.model == key[1] for pod in live))

    def size(in_use, taken):
        return max(POLICY_COUNT, in_use + min(_EMPTY_LAUNCHERS, max(GPUS - taken, 0) + serving))

    return size(in_use, taken), size(in_use + waiting + unseen_loads, len(live))


def wrong_pool_sizes(pods, contents):
    """For a settled state with no requester."""
    problems = []
    for key in ((node, config) for node in NODE_GIB for config in MAX_INSTANCES):
        own = [pod for pod in pods.values() if (pod.node, pod.config) == key]
        wanted, _ = pool_size(pods.values(), key, contents)
        if len(own) != wanted or not all(pod.ready and not pod.hidden for pod in own):
            names = sorted(pod.name for pod in own)
            problems.append(f"{key} should have {wanted} usable launchers, and has {names}")
    return problems


def judge_pool(changes, contents):
    """Returns how often each reason for a deletion held, and the needless creates and deletes.

    A write may answer any state of the last `MEMORY_SECONDS`, but its sender knows its own writes.
    """
    state, reasons, violations = defaultdict(dict), Counter(), []
    views, restored = defaultdict(list), -math.inf  # by node: its Pods, and until when they held
    bindings = defaultdict(set)  # by launcher: every instance that it was ever bound for
    for change in (each for each in in_order(changes) if each.kind == "Pod"):
        if change.new and (instance := change.new.instance):
            bindings[change.name].add(Held(instance.id, frozenset(instance.gpus)))
        old = state["Pod"].get(change.name)
        pod, horizon = old or change.new, change.at - MEMORY_SECONDS
        node = (change.new or old).node  # Scheduling a Pod changes the node that it goes to.
        before = [each for each in state["Pod"].values() if each.node == node]
        recent = [view for view in views[node] if view[0] >= horizon]
        views[node] = recent = [*recent, (change.at, before)]
        apply_change(state, change)
        if change.listed:
            restored = change.at
        elif pod.config and not old:
            if pod.by_populator and restored < horizon and not _was_wanted(pod, recent, contents):
                violations.append(f"{pod.name} was more than {(pod.node, pod.config)} wanted")
        elif pod.config and pod.ready and pod.live and is_deletion(pod, change):
            if reason := _reason(pod, recent, contents, bindings[pod.name]):
                reasons[reason] += 1
            else:
                held = "a sleeper" if contents.get(pod.signature) else "nothing"
                violations.append(f"{pod.name}, which held {held}, was deleted needlessly")
    return reasons, violations


def _was_wanted(pod, views, contents):
    """Whether the key lacked a launcher, if those that we have created since are counted."""
    key, latest = (pod.node, pod.config), views[-1][1]
    ours = {x.name for x in latest if x.config == pod.config and x.by_populator and x.live}
    for _, pods in views:
        own = [each for each in pods if each.config == pod.config]
        created_since = ours - {each.name for each in own}
        count = sum(each.live and each.name in _live(latest) for each in own) + len(created_since)
        if count < pool_size(pods, key, contents)[1]:
            return True
    return False


def _reason(pod, views, contents, bindings):
    if pod.hidden:
        return "its load ended"
    # A launcher that the kubelet has evicted may still look live to the sender.
    staying = {each.name for each in views[-1][1] if not each.deleted}
    for _, pods in reversed(views):
        seen = next((each for each in pods if each.name == pod.name), None)
        if seen is None or seen.bound:
            continue
        # Deletions are judged together: a launcher deleted since then has made room already.
        kept = (each for each in pods if each.config and each.live and each.name in staying)
        launchers = {each: _instances(each, contents) for each in kept}
        if limits := _limits_passed_by(seen, launchers):
            return "trimmed for memory" if "memory" in limits[0] else "trimmed for its GPU"
        if launchers[seen] and all(each.state == "stopped" for each in launchers[seen]):
            return "its instance died"
        unknown = {seen: _supposed_instances(pod, contents, bindings, launchers)}
        if unknown[seen] and _limits_passed_by(seen, launchers | unknown):
            return "trimmed for its GPU"
        remaining = [each for each in pods if not each.config or each.bound or each in launchers]
        fewest, _ = pool_size(remaining, (pod.node, pod.config), contents)
        is_surplus = sum(each.config == pod.config for each in launchers) > fewest
        if is_surplus and not contents.get(pod.signature):
            return "surplus"
    return None


def _instances(pod, contents):
    """Returns what the Pod shows it to hold. An instance counts from its bind or load on."""
    held = contents.get(pod.signature, ())
    if pod.hidden:
        return [Held("", frozenset(), "loading")]
    if pod.instance:
        others = [each for each in held if each.id != pod.instance.id]
        return [*others, Held(pod.instance.id, pod.instance.gpus, "awake")]
    return held


def _supposed_instances(pod, contents, bindings, launchers):
    """Returns what the controller must suppose in a launcher if it missed a sleeper's bind.

    It cannot match the signature then, and writes no inventory. It counts every instance that it
    saw, and the unknown sleeper may be on any GPU.
    """
    if all(f'"{each.id}"' in pod.inventory for each in contents.get(pod.signature, ())):
        return []
    gpus = {gpu for instances in launchers.values() for each in instances for gpu in each.gpus}
    return [*bindings, Held("", frozenset(gpus).difference(*(each.gpus for each in bindings)))]


def _live(pods):
    return {pod.name for pod in pods if pod.live}
