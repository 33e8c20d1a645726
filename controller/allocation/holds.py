"""Decides which surplus idle launchers are kept, why, and until when. In doubt, they are kept."""

import math
from itertools import groupby
from typing import NamedTuple

from controller.allocation.key_view import KeyView
from controller.allocation.reasons import ReasonCode
from controller.model import names
from controller.model.duration import format_time
from controller.model.pods import Launcher, Models
from controller.model.population_policies import any_applies
from controller.state.graces import Grace, GraceKind
from controller.state.revisions import DryRunResult

SLEEPERS_ROLLBACK_WINDOW = 600.0
"""How long an old launcher with sleeping models stays, unless its config says otherwise."""

_GRACE_TEXTS = {
    GraceKind.NODE: "the node changed, so its Ready launchers stay",
    GraceKind.DEMAND: "demand fell, so launchers that hold models stay",
    GraceKind.POLICY: "policy {} no longer applies, so its Ready launchers stay",
    GraceKind.SUSPECT: "an edit made policy {} suspect, so its Ready launchers stay",
}
_TAKEOVER_TEXT = "a new leader found a surplus that it cannot explain, so Ready launchers stay"


class Hold(NamedTuple):
    reason: ReasonCode
    text: str
    """Empty if another reason already explains the hold."""
    until: float | None = None
    grace: Grace | None = None


_STANDS_IN = Hold(ReasonCode.ROLLOUT, "old launchers stay until their replacements are Ready")
_TWIN = Hold(
    ReasonCode.ROLLOUT, "an extra launcher stays to replace a bound one of an old template"
)
_REFUSED = Hold(ReasonCode.REFUSED, "")


class Retention(NamedTuple):
    """A key's idle launchers that are not staged. Each list has the most valuable first."""

    wanted: list[Launcher]
    surplus: list[tuple[Launcher, Hold | None]]
    """The other current launchers, each with the hold that keeps it, if any."""
    old: list[tuple[Launcher, Hold | None]]
    places_open: int = 0
    """How many replacements are not Ready. Up to that many old launchers stand in for them."""


def retention(view: KeyView, now: float, granted: int | None = None) -> Retention:
    """Sorts a key's idle launchers into wanted, surplus and old ones, and finds their holds.

    `granted` is how many launchers the memory budget allows, if fewer than are asked for.
    """
    places = max(view.asked - view.occupied, 0)
    ranked = view.ranked(view.current) if len(view.current) > 1 else view.current
    twins = view.asked - view.hidden - len(view.bound_current) if len(ranked) > places else 0
    surplus = [
        (each, _TWIN if rank < twins else _surplus_hold(view, each, view.occupied + rank, now))
        for rank, each in enumerate(ranked[places:], start=places)
    ]
    if not view.old:
        return Retention(ranked[:places], surplus, [])
    return Retention(ranked[:places], surplus, *_old_holds(view, now, granted))


def _old_holds(
    view: KeyView, now: float, granted: int | None
) -> tuple[list[tuple[Launcher, Hold | None]], int]:
    """Returns each old launcher with its hold, and how many replacements are not Ready.

    Old launchers that have been Ready are kept as the way back from a bad template.
    """
    revision, ranked = view.state.revision, _newest_template_first(view)
    if not (revision and revision.usable) or revision.dry_run.verdict is DryRunResult.DENIED:
        return [(each, _REFUSED) for each in ranked], len(ranked)
    warm = list(filter(view.has_been_ready, ranked))
    cold = [(each, None) for each in ranked if not view.has_been_ready(each)]

    # A replacement that is bound takes an old launcher's place too.
    old_bound = len(view.bound) - len(view.bound_current)
    places = max(view.asked - len(view.bound), 0) + len(view.bound_current)
    ready = [
        *(x for x in view.current if x.ready),
        *view.loading[: view.hidden],
        *filter(view.has_been_ready, view.bound_current),
    ]
    replaced_at = sorted(each.ready_since or each.created for each in ready)[:places]
    if view.state.template_proven:
        replaced_at = [-math.inf] * places
    elif granted is not None and len(replaced_at) >= max(granted - old_bound, 1):
        replaced_at += replaced_at[-1:] * (places - len(replaced_at))
    unreplaced = places - len(replaced_at)
    if len(warm) > places and (hold := _invalid_policy_hold(view)):
        return [*((each, hold) for each in warm), *cold], unreplaced

    held: list[tuple[Launcher, Hold | None]] = []
    newer_ready_at = 0.0
    for _, of_template in groupby(warm, lambda each: each.template_hash):
        launchers = list(of_template)
        for rank_in_template, launcher in enumerate(launchers):
            if (rank := len(held)) < unreplaced:
                hold = _STANDS_IN
            elif rank < places:
                hold = _window_hold(view, launcher, replaced_at[places - 1 - rank], now)
            else:
                hold = _surplus_hold(view, launcher, old_bound + rank, now)
                # A pool that grows for its sleepers asks for no replacement of an old one.
                had_a_place = view.state.for_preloading and launcher.models is Models.SOME
                if hold is None and (rank_in_template < places or had_a_place):
                    # A later template, which is old by now too, replaced it.
                    hold = _window_hold(view, launcher, newer_ready_at, now)
            held.append((launcher, hold))
        newer_ready_at = max(each.ready_since or each.created for each in launchers)
    return [*held, *cold], unreplaced


def _newest_template_first(view: KeyView) -> list[Launcher]:
    """Sorts the old launchers by template, the newest first. Templates that crash come last."""
    order = [each.template_hash for each in view.state.former_templates]
    by_template: dict[str, list[Launcher]] = {}
    for launcher in view.ranked(view.old):
        by_template.setdefault(launcher.template_hash, []).append(launcher)

    def age(digest: str) -> tuple[bool, int, float]:
        launchers = by_template[digest]
        crashes = all(each.restarts > 1 and not each.ready for each in launchers)
        position = order.index(digest) if digest in order else len(order)
        return crashes, position, -max(each.created for each in launchers)

    return [launcher for digest in sorted(by_template, key=age) for launcher in by_template[digest]]


def _window_hold(view: KeyView, launcher: Launcher, replaced_at: float, now: float) -> Hold | None:
    if hold := _invalid_option_hold(view, names.ROLLBACK_WINDOW):
        return hold
    state, window = view.state, view.config_options.rollback_window
    if window is None:
        window = SLEEPERS_ROLLBACK_WINDOW if launcher.models is Models.SOME else 0.0
    ends = (x.until for x in state.former_templates if x.template_hash == launcher.template_hash)
    until = max(replaced_at, next(ends, state.rollout_since)) + window
    if not window or state.template_proven or now >= until:
        return None
    text = f"old launchers stay for the rollback window, until {format_time(until)}"
    return Hold(ReasonCode.ROLLBACK_WINDOW, text, until)


def _surplus_hold(view: KeyView, launcher: Launcher, position: int, now: float) -> Hold | None:
    if hold := _invalid_policy_hold(view):
        return hold
    for grace in sorted(view.state.graces, key=lambda grace: -grace.until):
        if position < grace.count and now < grace.until and _protects(view, grace, launcher):
            why = (
                _TAKEOVER_TEXT if grace.takeover else _GRACE_TEXTS[grace.cause].format(grace.policy)
            )
            text = f"{why} for a grace period, until {format_time(grace.until)}"
            return Hold(ReasonCode(grace.cause.value), text, grace.until, grace)
    return _invalid_option_hold(view, names.KEEP_ALIVE) if launcher.models is Models.SOME else None


def _protects(view: KeyView, grace: Grace, launcher: Launcher) -> bool:
    if grace.cause is GraceKind.DEMAND:
        return launcher.models is Models.SOME
    # Once a policy applies again, its count acts at once.
    overruled = grace.cause is GraceKind.POLICY and any_applies(view.state.desired)
    return view.has_been_ready(launcher) and not overruled


def _invalid_policy_hold(view: KeyView) -> Hold | None:
    if not (policies := view.state.invalid_policies):
        return None
    text = f"surplus launchers stay while policy {', '.join(policies)} is invalid"
    return Hold(ReasonCode.POLICY_INVALID, text)


def _invalid_option_hold(view: KeyView, option: str) -> Hold | None:
    if option not in view.config_options.errors:
        return None
    return Hold(ReasonCode.OPTION_INVALID, f"launchers stay while the config's {option} is invalid")
