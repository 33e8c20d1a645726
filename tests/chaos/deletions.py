"""Finds, in the watch history alone, the reason for which each Ready launcher was deleted.

The controller sees each kind with a lag of its own. So a reason holds if it is true of any mix of
the policies, node, config and Pods of the last `MEMORY_SECONDS`.

The judged namespaces stay within their share of any node, and there is no quota and no
`--replace-stuck`. Lack of room, giving way, the budget and being stuck therefore excuse nothing.
A finished launcher is not Ready.
"""

import hashlib
import math
from collections import Counter, defaultdict
from itertools import product
from typing import NamedTuple

from tests.chaos.history import apply_change, in_order
from tests.chaos.judge import MEMORY_SECONDS, asked, is_deletion

POLICY, CONFIG = "LauncherPopulationPolicy", "LauncherConfig"
_EMPTY = hashlib.sha256(b"[]").hexdigest()


class Graces(NamedTuple):
    """In seconds, and each less than `MEMORY_SECONDS`."""

    node: float
    policy: float
    suspect: float


class _View(NamedTuple):
    since: float
    value: object


class _Timeline:
    def __init__(self, first):
        self._views = [_View(-math.inf, first)]

    def note(self, at, value):
        if value != self._views[-1].value:
            self._views.append(_View(at, value))

    def back_to(self, moment):
        views = []
        for view in reversed(self._views):
            views.append(view)
            if view.since <= moment:
                break
        return views


def judge_deletions(changes, removed_by_users, graces):
    """Returns how often each reason held, and the violations."""
    replay, reasons, violations = _Replay(changes, graces), Counter(), []
    removed_by_users = set(removed_by_users)
    for change in in_order(changes):
        pod = replay.state["Pod"].get(change.name) if change.kind == "Pod" else None
        # An eviction adds a condition to the version that it names, and deletes the next one.
        is_eviction = pod and change.new and change.new.evicted and not pod.evicted
        if is_eviction and (pod.name, pod.version) in removed_by_users:
            removed_by_users.add((pod.name, change.new.version))
        is_warm = pod and pod.hash and pod.ready and pod.live and not pod.bound
        if is_warm and is_deletion(pod, change) and (pod.name, pod.version) not in removed_by_users:
            if reason := replay.reason(pod, change.at):
                reasons[reason] += 1
                reasons[f"{reason}, with sleepers"] += _has_models(pod)
                if reason == "surplus" and (empty := replay.empty_sibling(pod, change.at)):
                    violations.append(f"the sleepers of {pod.name} went before the empty {empty}")
            else:
                violations.append(
                    f"Ready launcher {pod.name} of {(pod.node, pod.config)}, with the image "
                    f"{pod.image}, was deleted for no listed reason"
                )
        replay.apply(change)
    return +reasons, violations


class _Replay:
    def __init__(self, changes, graces):
        self.state = defaultdict(dict)
        self._graces = graces
        nodes = (change.new for change in changes if change.kind == "Node" and change.new)
        self._labels = {pair for node in nodes for pair in node["labels"].items()}
        self._configs = {change.name for change in changes if change.kind == CONFIG}
        self._sound, self._born = {}, {}
        ends = (x for x in reversed(changes) if x.kind == "Pod" and not (x.new and x.new.live))
        self._ends = {change.name: change.at for change in ends}
        self._leader = _Timeline(None)
        self._policies = _Timeline(({}, {}))
        """The policies, and the same with each suspect one as it was before its edit."""
        self._nodes = defaultdict(lambda: _Timeline(None))
        self._images = defaultdict(lambda: _Timeline((None, None)))
        """A config's live image, and its next one."""
        self._pods = defaultdict(lambda: _Timeline(()))
        """A key's live launchers and requesters."""

    def apply(self, change):
        state, at = self.state, change.at
        subject = change.new or state[change.kind][change.name]
        apply_change(state, change)
        if change.kind == "Node":
            self._nodes[change.name].note(at, change.new)
        elif change.kind == "Lease":
            self._leader.note(at, subject["holder"])
        elif change.kind == POLICY:
            if change.new is None:
                self._sound.pop(change.name, None)
            elif not self._is_suspect(change.new):
                self._sound[change.name] = change.new
            self._policies.note(at, (dict(state[POLICY]), dict(self._sound)))
        elif change.kind == CONFIG:
            name = subject["next for"] or change.name
            staged = (c["image"] for c in state[CONFIG].values() if c["next for"] == name)
            live = state[CONFIG].get(name, {}).get("image")
            self._images[name].note(at, (live, next(staged, None)))
        else:
            self._born.setdefault(change.name, at)
            key = _key(subject)
            pods = tuple(pod for pod in state["Pod"].values() if pod.live and _key(pod) == key)
            self._pods[key].note(at, pods)

    def reason(self, pod, now):
        if pod.stripped:
            return "stripped of its identity"
        # No replica saw the run being set up, which was over before the first Pod.
        horizon = max(now - MEMORY_SECONDS, min(self._born.values()))
        nodes = self._nodes[pod.node].back_to(horizon)
        images = [v.value for v in self._images[pod.config].back_to(horizon) if v.value[0]]
        present = [view for view in nodes if view.value]
        if len(present) < len(nodes):
            return "node gone"
        if any(view.value["drained"] for view in present):
            return "node drained"
        crowds = [view.value for view in self._pods[_key(pod)].back_to(horizon)]
        demand = min(sum(bool(each.model) for each in crowd) for crowd in crowds)

        def exceeds(counts, *, graces=True):
            """Whether the bound launchers and the idle ones that count were more than wanted."""
            launchers = ([each for each in crowd if each.config] for crowd in crowds)
            most = max(sum(each.bound or counts(each) for each in crowd) for crowd in launchers)
            return most > demand and any(
                most > self._kept(pod, *views, now if graces else math.inf)
                for views in product(self._policies.back_to(horizon), present)
            )

        for live, following in images:
            if pod.image == live:
                if exceeds(lambda each: each.image == pod.image):
                    return "surplus"
            elif pod.image == following:
                if exceeds(lambda each: each.image == pod.image, graces=False):
                    return "surplus staged"
            elif self._was_staged(pod):
                return "staging abandoned"
            elif exceeds(lambda x, a=live, b=following: x.ready and (x.image == a or x.image != b)):
                return "old template, replaced or surplus"
        return None

    def empty_sibling(self, pod, now):
        """A launcher that was as good but empty, for as long as this one has held models."""
        crowds = [view.value for view in self._pods[_key(pod)].back_to(now - MEMORY_SECONDS)]
        if not all(any(x.name == pod.name and _has_models(x) for x in each) for each in crowds):
            return None
        empty = (
            {x.name for x in each if x.hash == pod.hash and x.signature == _EMPTY and not x.bound}
            for each in crowds
        )
        return min(set.intersection(*empty) - self.deleted_soon(now), default=None)

    def deleted_soon(self, now):
        """Deletes that were planned together may be sent in any order after a failure."""
        return {name for name, at in self._ends.items() if at < now + MEMORY_SECONDS}

    def _kept(self, pod, policies, node, now):
        """How many launchers these policies ask for on this node, or still hold in a grace."""
        config = pod.config
        as_written, as_meant = (asked(each.values(), node.value) for each in policies.value)
        since = max(policies.since, node.since)
        # A leader that dies takes with it what it had yet to save.
        age = math.inf if len(self._leader.back_to(since)) > 1 else now - since
        if age < self._graces.suspect and config in as_meant and self._had_launchers(pod, now):
            return as_meant[config]
        if age < min(self._graces.node, self._graces.policy) and config not in as_written:
            return math.inf
        return as_written.get(config, 0)

    def _had_launchers(self, pod, now):
        """A key that was empty at an edit has nothing to lose, and gets no grace."""
        crowds = self._pods[_key(pod)].back_to(now - self._graces.suspect)
        return all(any(each.config for each in crowd.value) for crowd in crowds)

    def _is_suspect(self, policy):
        """Only in ways that do not depend on which Node events a replica has seen."""
        expressions = policy["enhancedNodeSelector"]["labelSelector"]["matchExpressions"]
        entries = policy["countForLauncher"]
        return all(entry["launcherCount"] > 0 for entry in entries) and (
            bool(policy["per"])
            or any(self._labels.isdisjoint(product([e["key"]], e["values"])) for e in expressions)
            or any(e["launcherConfigName"] not in self._configs for e in entries)
        )

    def _was_staged(self, pod):
        """And not promoted since."""
        for view in self._images[pod.config].back_to(self._born[pod.name] - MEMORY_SECONDS):
            if pod.image in view.value:
                return pod.image != view.value[0]
        return False


def _has_models(pod):
    return pod.signature not in ("", _EMPTY)


def _key(pod):
    return pod.node, pod.config or pod.model
