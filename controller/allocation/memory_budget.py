"""Divides a node's budget for the memory of idle launchers among the node's keys.

The division starts from the launchers that exist, so a restart changes nothing. A displaced
launcher stays until its successor is on the node, so a create that keeps failing costs nothing.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from controller.allocation.account import KeyUsage, NodeAccount
from controller.allocation.fit import memory_of
from controller.model.names import Key
from controller.model.pods import Launcher, Models


class Grant(NamedTuple):
    """What the budget allows one key. None is no limit."""

    idle: int | None = None
    """How many current launchers it may have beyond its demand."""
    staged: int | None = None
    old: int = 0
    """How many of its old launchers may stay until their replacements are Ready."""


@dataclass
class Division:
    grants: dict[Key, Grant] = field(default_factory=dict)
    """Only for the keys that the budget limits."""
    victims: list[Launcher] = field(default_factory=list)
    displaced: list[Launcher] = field(default_factory=list)
    """Launchers that go once their successor is on the node."""
    free: int = 0
    """The budget that is left. It is below 0 if untouchable launchers exceed the budget."""


class _Share:
    """A key's part of the budget: a number of current launchers, and of old ones."""

    def __init__(self, usage: KeyUsage, *, frozen: bool) -> None:
        self.usage, self.namespace = usage, usage.key.namespace
        self.placed = list(filter(_is_placed, usage.current))
        self.current, self.old = len(self.placed), len(usage.old)
        self.frozen = frozen or usage.untouchable

    def bytes_at(self, current: int, old: int) -> int:
        new = max(current - len(self.placed), 0) * self.usage.size
        return max(
            self.usage.memory(self.placed[:current]) + new, self.usage.memory(self.usage.old[:old])
        )

    @property
    def bytes(self) -> int:
        return self.bytes_at(self.current, self.old)

    @property
    def can_shrink(self) -> bool:
        return self.bytes > 0 and (not self.frozen or self.current > len(self.placed))

    @property
    def last(self) -> Launcher | None:
        """The launcher that the share would lose next, or None if that one does not exist yet."""
        if self.bytes_at(0, self.old) >= self.bytes_at(self.current, 0) and not self.frozen:
            return self.usage.old[self.old - 1]
        return self.placed[self.current - 1] if 0 < self.current <= len(self.placed) else None

    def shrink(self) -> None:
        before = self.bytes
        if not self.frozen and self.bytes_at(0, self.old) == before:
            self.old -= 1
        if self.current > 0 and self.bytes == before:
            self.current -= 1


def divide(account: NodeAccount, *, frozen: bool) -> Division:
    """Divides the budget among the node's keys. With `frozen`, no existing launcher goes."""
    assert account.budget is not None
    budget, usages = account.budget, account.usages.values()
    if (asked := sum(map(_most_bytes, usages))) <= budget:
        extra = sum(usage.memory(usage.replaced) + _staged_bytes(usage) for usage in usages)
        if asked + extra <= budget:
            return Division(free=budget - asked)
    shares = [_Share(usage, frozen=frozen) for usage in usages]
    while _total(shares) > budget and (largest := _next_to_shrink(_over_share(shares, budget))):
        largest.shrink()
    _grow(shares, budget)
    return _settle(shares, budget)


def _grow(shares: list[_Share], budget: int) -> None:
    """Grants one launcher at a time, to the namespace and then the config that has least."""

    def turn(share: _Share) -> tuple[int, bool, int, bool]:
        has, pending = share.current < len(share.placed), share.current < len(share.usage.current)
        return used[share.namespace], not has, share.bytes, not pending

    denied: set[_Share] = set()
    # Each displacement makes the shares more even. The bound only guards against a fault in that.
    for _ in range(4 * len(shares) * sum(each.usage.wanted + 1 for each in shares)):
        used = _by_namespace(shares)
        waiting = [x for x in shares if x not in denied and x.current < _most(x)]
        if not waiting:
            return
        share, before = min(waiting, key=turn), [(each.current, each.old) for each in shares]
        was, share.current = share.bytes, share.current + 1
        while share.bytes > was and _total(shares) > budget:
            if (victim := _displaced_by(share, shares, budget)) is None:
                for each, counts in zip(shares, before, strict=True):
                    each.current, each.old = counts
                denied.add(share)
                break
            victim.shrink()
        else:
            if _total(shares) < used.total() + share.bytes - was:
                denied.clear()


def _over_share(shares: list[_Share], budget: int) -> list[_Share]:
    """Returns the shares whose namespace exceeds its even share. Only those may be cut."""
    used = _by_namespace(shares)
    return [each for each in shares if used[each.namespace] > budget / len(used)]


def _most(share: _Share) -> int:
    return share.usage.wanted if share.usage.can_grow else len(share.placed)


def _displaced_by(newcomer: _Share, shares: list[_Share], budget: int) -> _Share | None:
    """Returns a larger share to shrink for the newcomer: of another namespace, or else config."""
    used = _by_namespace(shares)
    own = used[newcomer.namespace]
    richer = [each for each in _over_share(shares, budget) if used[each.namespace] > own]
    peers = [
        each
        for each in shares
        if each.namespace == newcomer.namespace
        and each.bytes > newcomer.bytes
        and not _has_models(each.last)
    ]
    return _next_to_shrink(richer, used) or _next_to_shrink(peers, used)


def _next_to_shrink(shares: list[_Share], used: Counter[str] | None = None) -> _Share | None:
    """Returns the largest share of the largest namespace. Shares that have sleepers come last."""
    used = used or _by_namespace(shares)
    newest: Counter[str] = Counter()
    for share in shares:
        created = (int(each.created) for each in share.placed)
        newest[share.namespace] = max(newest[share.namespace], *created, 0)

    def order(share: _Share) -> tuple[object, ...]:
        last, namespace = share.last, share.namespace
        value = share.usage.view.value(last) if last else (-1, 0.0, 0.0)
        in_namespace = (True, 0, value) if _has_models(last) else (False, -share.bytes, value)
        return -used[namespace], -newest[namespace], namespace, in_namespace

    return min((each for each in shares if each.can_shrink), key=order, default=None)


def _settle(shares: list[_Share], budget: int) -> Division:
    """Turns the shares into grants and victims.

    A launcher that lost its place stays for as long as the granted launchers leave its memory
    unused.
    """
    outgoing = {share: list(share.usage.replaced) for share in shares}
    for share in shares:
        granted = share.placed[: share.current]
        is_done = len(granted) == share.current > 0 and all(each.ready for each in granted)
        if is_done and not share.frozen:
            outgoing[share][:0], share.old = share.usage.old, 0
        else:
            outgoing[share][:0] = share.usage.old[share.old :]
    division = Division(free=budget - _total(shares))
    left = budget - sum(x.bytes_at(min(x.current, len(x.placed)), x.old) for x in shares)

    def staying(share: _Share, launchers: Iterable[Launcher]) -> Iterator[Launcher]:
        nonlocal left
        for launcher in launchers:
            size = share.usage.memory([launcher]) if _is_placed(launcher) else 0
            if share.frozen or size <= left:
                left -= size
                yield launcher
            else:
                division.victims.append(launcher)

    idle = {}
    for share in shares:
        kept = list(staying(share, share.placed[share.current :]))
        division.displaced += () if share.frozen else kept
        idle[share] = share.current + len(kept)
        unplaced = [each for each in share.usage.current if not _is_placed(each)]
        surplus = unplaced[max(idle[share] - len(share.placed), 0) :]
        division.victims += surplus if share.usage.can_grow and not share.frozen else ()

    # Staged launchers get what is left, as they never displace a current one.
    kept_staged = {share: list(staying(share, share.usage.staged)) for share in shares}
    unused = division.free - sum(x.usage.memory(kept) for x, kept in kept_staged.items())
    for share in shares:
        usage, staged = share.usage, None
        if usage.staging and (size := memory_of(usage.staging.dry_run.requests)):
            most = min(usage.view.asked, usage.view.in_demand + idle[share])
            more = max(min(most - len(kept_staged[share]), unused // size), 0)
            unused -= more * size
            staged = len(kept_staged[share]) + more
        is_held_back = usage.can_grow and idle[share] < usage.wanted
        old = share.old + sum(each in usage.old for each in staying(share, outgoing[share]))
        if is_held_back or (staged is not None and staged < usage.view.asked):
            division.grants[usage.key] = Grant(idle[share] if is_held_back else None, staged, old)
    division.free = min(division.free, left) if left < 0 else division.free
    return division


def _most_bytes(usage: KeyUsage) -> int:
    new = usage.wanted - len(usage.current) if usage.can_grow else 0
    return max(usage.memory(usage.current) + new * usage.size, usage.memory(usage.old))


def _staged_bytes(usage: KeyUsage) -> int:
    size = memory_of(usage.staging.dry_run.requests) if usage.staging else 0
    return usage.memory(usage.staged) + max(usage.view.asked - len(usage.staged), 0) * size


def _by_namespace(shares: list[_Share]) -> Counter[str]:
    used: Counter[str] = Counter()
    for share in shares:
        used[share.namespace] += share.bytes
    return used


def _total(shares: list[_Share]) -> int:
    return sum(share.bytes for share in shares)


def _is_placed(launcher: Launcher) -> bool:
    return launcher.scheduled_at is not None or launcher.ready


def _has_models(launcher: Launcher | None) -> bool:
    return launcher is not None and launcher.models is Models.SOME
