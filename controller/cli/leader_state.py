"""Finds the history that the leader has saved, which holds its decisions."""

from collections.abc import Iterable
from typing import NamedTuple

from cache.client import Client
from cache.clock import Clock
from cache.errors import ApiError
from cache.protocol import pages, read_object
from controller.cli.leases import complaint_about, read_lease
from controller.model import names
from controller.model.fields import InvalidError, Json
from controller.model.names import Ref
from controller.runtime.kinds import CONFIG_MAPS
from controller.runtime.leader.history_store import LABELS, SUFFIX, history_name, packed_in
from controller.runtime.server_clock import ServerClock
from controller.state import saved
from controller.state.options import Options

_OURS = {"labelSelector": ",".join(f"{name}={value}" for name, value in LABELS.items())}
_NOT_SHOWN = "the leader's graces, backoffs and refusals are not shown"


class LeaderState(NamedTuple):
    histories: dict[Ref, saved.Saved]
    """By their ConfigMap. Several releases may serve the namespaces that we look at."""
    problem: str = ""
    """Why none could be read, if there may be one."""
    unrelated: tuple[Ref, ...] = ()
    """The ConfigMaps of the releases that serve other namespaces."""
    lease: Ref = Ref("", names.PROGRAM)
    """The Lease that the flags name."""

    def history_for(self, namespace: str) -> saved.Saved | None:
        return next((each for each in self.histories.values() if _serves(each, namespace)), None)

    def by_release(self, namespaces: Iterable[str]) -> dict[Ref | None, tuple[str, ...]]:
        """Groups namespaces by the ConfigMap of the release that serves them, or else by None."""
        groups: dict[Ref | None, tuple[str, ...]] = {}
        for name in namespaces:
            release = next((ref for ref, x in self.histories.items() if _serves(x, name)), None)
            groups[release] = (*groups.get(release, ()), name)
        return groups

    def options(self) -> Options:
        """Returns the leader's options, or the defaults if they are not known."""
        try:
            return Options.from_shared(next(iter(self.histories.values())).settings)
        except (StopIteration, InvalidError):
            return Options()

    def leases_for(self, namespace: str) -> list[Ref]:
        """Returns where the Leases of the controllers that serve a namespace should be."""
        serving = [lease_of(ref) for ref, x in self.histories.items() if _serves(x, namespace)]
        given, name = self.lease
        likely = [Ref(each, name) for each in ([given] if given else [namespace, names.PROGRAM])]
        taken = {*map(lease_of, (*self.histories, *self.unrelated))}
        return serving + [ref for ref in dict.fromkeys(likely) if ref not in taken]


def lease_of(config_map: Ref) -> Ref:
    return Ref(config_map.namespace, config_map.name.removesuffix(SUFFIX))


def _serves(history: saved.Saved, namespace: str) -> bool:
    return bool({"", namespace} & {*history.served})


async def read_leader_state(
    client: Client, namespaces: tuple[str, ...], lease_namespace: str = "", lease_name: str = ""
) -> LeaderState:
    """Reads the histories: in `lease_namespace`, or else everywhere, or else in likely places."""
    found: list[Json] = []
    problem = ""
    likely = (*filter(None, namespaces), names.PROGRAM)
    for namespace in dict.fromkeys((lease_namespace,) if lease_namespace else ("", *likely)):
        try:
            found += await _config_maps(client, namespace, lease_name)
        except ApiError as error:
            problem = problem or f"{_NOT_SHOWN}: {error.advice(CONFIG_MAPS)}"
            continue
        if not namespace:
            problem = ""
            break

    histories, unrelated = {}, []
    # The one that was written last comes first, as an uninstalled release leaves its own behind.
    for item in sorted(found, key=lambda each: -int(each["metadata"]["resourceVersion"])):
        ref = Ref(item["metadata"]["namespace"], item["metadata"]["name"])
        try:
            history = saved.decode(packed_in(item))
        except InvalidError as error:
            problem = f"{_NOT_SHOWN}: the ConfigMap {names.title(ref)} is not used, as {error}"
            continue
        if "" in (*namespaces, *history.served) or {*namespaces} & {*history.served}:
            histories[ref] = history
        else:
            unrelated.append(ref)
    histories = await _of_lease_holders(client, histories)
    lease = Ref(lease_namespace, lease_name or names.PROGRAM)
    return LeaderState(histories, "" if histories else problem, tuple(unrelated), lease)


async def _of_lease_holders(
    client: Client, histories: dict[Ref, saved.Saved]
) -> dict[Ref, saved.Saved]:
    """Leaves out a history whose namespaces a release with a better claim to a Lease serves.

    It may be a copy, or have been left behind by a release that is gone.
    """
    if len(histories) < 2:
        return histories
    now, ranks = ServerClock(Clock(), client).now, {}
    for ref in histories:
        lease = await read_lease(client, lease_of(ref))
        complaint = complaint_about(ref, lease, now())
        ranks[ref] = 0 if complaint is None else 1 if complaint else 2
    kept: dict[Ref, saved.Saved] = {}
    for ref in sorted(histories, key=ranks.__getitem__):
        served = histories[ref].served
        better = (each for other, each in kept.items() if ranks[other] < ranks[ref])
        if not any("" in served or _serves(x, name) for x in better for name in served):
            kept[ref] = histories[ref]
    return kept


async def _config_maps(client: Client, namespace: str, lease_name: str) -> list[Json]:
    name = history_name(lease_name or names.PROGRAM)
    try:
        listed = pages(client, CONFIG_MAPS.path(namespace), _OURS, 20)
        items = [read_object(item) async for page in listed for item in page.items or ()]
        return [each for each in items if not lease_name or each["metadata"]["name"] == name]
    except ApiError as error:
        if not (namespace and error.status == 403):
            raise
    # A user may be allowed to get this one ConfigMap, and to list none.
    try:
        return [read_object(await client.request("GET", CONFIG_MAPS.path(namespace, name)))]
    except ApiError as error:
        if error.status != 404:
            raise
    return []
