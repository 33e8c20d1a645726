"""Picks the idle launchers to delete, so that a more important launcher fits on their node.

A launcher that a requester waits for outranks every idle one. A current launcher outranks the
staged ones, and the old ones that it replaces. Nothing is deleted unless the newcomer then fits.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from controller.allocation.account import KeyUsage, NodeAccount
from controller.allocation.fit import fits, lacked_on_node, requests_any
from controller.allocation.reasons import DeleteReason
from controller.model import names
from controller.model.occupants import Occupant, anti_affinity_in
from controller.model.pods import Launcher

_FRESH_SECONDS = 5.0
# How often to list a node's Pods again, by whether a requester waits. Other Pods may have left.
_LOOK_AGAIN_SECONDS = {True: 30.0, False: 300.0}
# The scheduler retries a Pod within 10 s of another's leaving, and says nothing new if it fails.
_SCHEDULER_RETRY_SECONDS = 10.0
# A finalizer can keep a Pod terminating for good.
OVERDUE_SECONDS = 90.0


class NodePods(NamedTuple):
    """The answer to a list of one node's Pods."""

    at: float
    occupants: Mapping[str, Occupant] | None
    """By UID. None if we may not list them."""
    launchers: Container[str] = ()
    """The UIDs of the launchers among them. Our caches know those better than the list does."""


class Guess(NamedTuple):
    """The last victim that was picked without a list of the node's Pods, and when.

    Such victims go one at a time, so that the scheduler can retry in between.
    """

    at: float
    victim: str = ""


@dataclass
class Preemption:
    victims: dict[Launcher, DeleteReason] = field(default_factory=dict)
    preemptor: Launcher | None = None
    """The first launcher for which room is kept."""
    for_requester: bool = False
    asks: bool = False
    """The answer depends on the node's other Pods."""
    needs_list: bool = False
    unproven: bool = False
    """Nothing is preempted, only because we may not list the node's Pods."""
    guess: Guess | None = None
    wake_at: list[float] = field(default_factory=list)


class _Question(NamedTuple):
    account: NodeAccount
    displaced: list[Launcher]
    across_namespaces: bool
    pods: NodePods | None
    now: float


def preempt(
    account: NodeAccount,
    displaced: list[Launcher],
    pods: NodePods | None,
    guess: Guess | None,
    now: float,
    *,
    across_namespaces: bool,
) -> Preemption:
    """Picks victims for the node's unschedulable launchers.

    `displaced` are the launchers that have lost their place in the memory budget.
    """
    question, answer = _Question(account, displaced, across_namespaces, pods, now), Preemption()
    listed = pods.occupants or {} if pods else {}
    known = {x.uid: _occupant(x, listed) for x in account.launchers() if _takes_room(x)}
    others = {uid: x for uid, x in listed.items() if pods and uid not in pods.launchers}
    present = {uid: x for uid, x in (others | known).items() if not _is_leaving(x, now)}
    leaving = [x.ends_at or 0 for x in (others | known).values() if _is_leaving(x, now)]

    for usage, preemptor, for_requester in _preemptors(account):
        newcomer = _newcomer(usage, preemptor)
        candidates = dict(_candidates(question, usage, preemptor, for_requester))
        removable = [each for each in candidates if each.uid in present]
        staying = {uid: x for uid, x in present.items() if uid not in {y.uid for y in removable}}
        if not fits(newcomer, account.node, [x for uid, x in staying.items() if uid not in others]):
            continue
        if removable or for_requester:
            answer.asks = True
            answer.needs_list |= pods is None or now >= pods.at + _LOOK_AGAIN_SECONDS[for_requester]
            answer.wake_at += [pods.at + _LOOK_AGAIN_SECONDS[for_requester]] if pods else []
            answer.wake_at += (ends_at + OVERDUE_SECONDS for ends_at in leaving)
        if not fits(newcomer, account.node, staying.values()):
            continue
        if answer.preemptor is None and preemptor not in usage.staged:
            answer.preemptor, answer.for_requester = preemptor, for_requester
        if pods is None or (pods.occupants is None and not for_requester):
            answer.unproven |= bool(pods and removable)
            continue

        # As kube-scheduler does: remove all candidates, then put back each one that still fits.
        victims = []
        for launcher in reversed(removable):
            if fits(newcomer, account.node, [*staying.values(), present[launcher.uid]]):
                staying[launcher.uid] = present[launcher.uid]
            else:
                victims.append(launcher)
        if pods.occupants is None and not (victims or leaving or answer.guess):
            victims = _guessed(preemptor, removable, guess, answer, now)
        if victims and pods.occupants is not None and now >= pods.at + _FRESH_SECONDS:
            answer.needs_list = True
            break
        # An unscheduled launcher costs nothing, and would take the room that we make.
        rivals = [x for x in candidates if not _takes_room(x)] if victims or for_requester else []
        answer.victims |= {each: candidates[each] for each in (*rivals, *victims)}
        present = staying | {newcomer.uid: newcomer}
    return answer


def _preemptors(account: NodeAccount) -> list[tuple[KeyUsage, Launcher, bool]]:
    """Returns the launchers that lack room, each with whether a requester waits for it."""
    pending = [
        (usage, launcher, rank == 0, rank)
        for usage in account.usages.values()
        for rank, launchers in enumerate(
            ([*usage.view.bound, *usage.needed], usage.current, usage.staged)
        )
        for launcher in launchers
        if launcher.unschedulable and lacked_on_node(launcher.unschedulable)
    ]
    pending.sort(key=lambda each: (each[3], each[1].created, each[1].name))
    return [each[:3] for each in pending]


def _candidates(
    question: _Question, own: KeyUsage, preemptor: Launcher, for_requester: bool
) -> Iterator[tuple[Launcher, DeleteReason]]:
    """Yields the launchers that the preemptor outranks, in the order in which they should go."""
    is_staged, found = preemptor in own.staged, []
    for usage in question.account.usages.values():
        revision = usage.view.state.revision
        if not (revision and revision.usable) or (usage.untouchable and not for_requester):
            continue
        displaced = [] if is_staged else [x for x in usage.current if x in question.displaced]
        lists = [(displaced, 2, DeleteReason.OVER_BUDGET)]
        if question.across_namespaces or usage.key.namespace == own.key.namespace:
            for_old = DeleteReason.NO_ROOM if usage is own else DeleteReason.GAVE_WAY
            lists.append((usage.replaced, 0, for_old))
            if not is_staged:
                lists.append((usage.staged, 1, DeleteReason.GAVE_WAY))
            if for_requester or (usage is own and not is_staged):
                lists.append((usage.old, 2, for_old))
            if for_requester:
                lists.append(
                    ([x for x in usage.current if x not in displaced], 3, DeleteReason.GAVE_WAY)
                )
        for launchers, rank, why in lists:
            for position, launcher in enumerate(reversed(launchers)):
                # Old launchers go in the order of their templates, whatever their value.
                order = (position if launchers is usage.old else 0, usage.view.value(launcher))
                found.append(((rank, order), launcher, why))
    return ((launcher, why) for _, launcher, why in sorted(found, key=lambda each: each[0]))


def _guessed(
    preemptor: Launcher,
    removable: list[Launcher],
    last: Guess | None,
    answer: Preemption,
    now: float,
) -> list[Launcher]:
    """Guesses at most one victim, when Pods that we may not list take the preemptor's room."""
    lacking = lacked_on_node(preemptor.unschedulable)
    holders = [each for each in removable if requests_any(each, lacking)]
    victims = [each for each in holders if last and each.uid == last.victim]
    answer.guess = last if last and (victims or not last.victim) else Guess(now)
    if not victims and holders and now >= answer.guess.at + _SCHEDULER_RETRY_SECONDS:
        victims, answer.guess = holders[:1], Guess(now, holders[0].uid)
    answer.wake_at.append(answer.guess.at + _SCHEDULER_RETRY_SECONDS)
    return victims


def _newcomer(usage: KeyUsage, launcher: Launcher) -> Occupant:
    """Describes an unscheduled launcher as an occupant, with its template's anti-affinity."""
    template = usage.staging.template if usage.staging and launcher in usage.staged else None
    known = _occupant(launcher, {})
    if (template := template or usage.view.template) is None:
        return known
    labels = {**template.pod["metadata"]["labels"], **known.labels}
    terms = anti_affinity_in(template.pod["spec"].get("affinity", {}))
    return structs.replace(known, labels=labels, anti_affinity=terms)


def _occupant(launcher: Launcher, listed: Mapping[str, Occupant]) -> Occupant:
    ends_at = (launcher.ends_at or 0.0) if launcher.terminating else None
    if found := listed.get(launcher.uid):
        return structs.replace(found, ends_at=ends_at)
    labels = {
        names.COMPONENT: names.LAUNCHER,
        names.CONFIG_NAME: launcher.config,
        names.NODE_NAME: names.node_label(launcher.node),
    }
    return Occupant(launcher.uid, launcher.namespace, launcher.requests, labels, (), ends_at)


def _takes_room(launcher: Launcher) -> bool:
    return launcher.scheduled_at is not None and not launcher.finished


def _is_leaving(occupant: Occupant, now: float) -> bool:
    return occupant.ends_at is not None and now < occupant.ends_at + OVERDUE_SECONDS
