"""Finds the best load of a model on one node, or the reason why there is none."""

from collections.abc import Callable, Collection, Iterator
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import structs

from controller.allocation import capacity
from controller.allocation.capacity import NO_WORTH, Tier, Worth
from controller.allocation.fit import memory_of
from controller.allocation.preloading.desired import DesiredSpares
from controller.allocation.preloading.pool import PoolDemand, PoolId, launchers_of
from controller.allocation.preloading.spares import Ranking, covers, instances_of, usable_sleepers
from controller.model.names import NVIDIA_GPU, WARM, Key
from controller.model.pods import Launcher, Models
from controller.model.preloads import MOST_LOADS
from controller.model.quantity import format_memory
from controller.model.requests import MEMORY
from controller.state.gpus import GpuAssignment
from controller.state.node_state import Generation, InstanceState, LauncherState, NodeState
from controller.state.roles import Role

SIGNATURE_SECONDS = 60.0
"""How long a launcher's signature may take to show what the launcher holds."""


class Until(Enum):
    """What must happen before a load that is blocked can go ahead."""

    SOON = auto()
    """Something that is under way must end."""
    ROOM = auto()
    """GPUs, memory or quota must come free."""
    FIXED = auto()
    """Someone must mend the model or the launchers' template."""
    NEVER = auto()
    """The node cannot hold a spare of this model."""


class Limit(StrEnum):
    """The limit that keeps a spare out, as the commands and the metrics name it."""

    GPU_MEMORY = "gpu_memory"
    NODE_MEMORY = "node_memory"
    AUTO_SHARE = "auto_share"
    IDLE_BUDGET = "idle_budget"
    QUOTA = "quota"


class Blocked(NamedTuple):
    reason: str
    until: Until = Until.ROOM
    limit: Limit | None = None


class Load(NamedTuple):
    """What one preloader is to do."""

    desired: DesiredSpares
    key: Key
    gpus: int
    """How many the preloader asks for."""
    instances: int
    launchers: tuple[Launcher, ...]
    """One for each instance. Empty while the pool has yet to grow to `empty_launchers`."""
    empty_launchers: int
    expected: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    cost: tuple[float, ...] = ()
    is_canary: bool = False

    @property
    def pool(self) -> PoolId:
        return PoolId(self.key, self.desired.staged)


class Candidate(NamedTuple):
    """A node, and what else decides whether a load can go there."""

    state: NodeState
    pool: PoolDemand
    ranking: Callable[[], Ranking]
    """Ranks the node's sleepers. It is called only where the cheaper checks have passed."""
    suspect_gpus: Collection[str] = ()
    may_trim: bool = False
    is_canary: bool = False


class _Choice(NamedTuple):
    """The GPUs for a load."""

    asked: int
    sets: tuple[tuple[str, ...], ...]
    """The GPUs of each instance, which are unknown where a device plugin has yet to show them."""
    may_get: Collection[str]
    """The known GPUs on which an instance may land."""
    skip: tuple[str, ...] = ()


def place(desired: DesiredSpares, on: Candidate, now: float) -> Load | Blocked:
    state, key = on.state, desired.key(on.state.node.name)
    if blocked := _why_not_here(desired, state):
        return blocked
    is_dra = state.gpus.assignment is GpuAssignment.DRA
    choices = _claims(desired, on) if is_dra else _all_free_gpus(desired, on)
    if isinstance(choices, Blocked):
        return choices
    best, blocked = None, Blocked("too few GPUs are free there")
    for choice in choices:
        lost = _make_room(desired, on, choice)
        if isinstance(lost, Blocked):
            blocked = lost
        elif best is None or lost < best[0]:
            best = lost, choice
        if best and not any(best[0]):
            break
    if best is None:
        return blocked
    lost, choice = best
    found = _empty_launchers(PoolId(key, desired.staged), on, choice, now)
    if isinstance(found, Blocked):
        return found
    launchers, needed = found
    is_suspect = any(gpu in choice.may_get or not is_dra for gpu in on.suspect_gpus)
    if is_dra:
        fit = (not launchers, *_neighbours(state, on.ranking(), choice.may_get))
    else:
        # The fewer GPUs lack the model, the fewer rounds of loads it takes to cover them.
        worths = on.ranking().worths.values()
        fit = (state.gpus.count - len(choice.skip), -choice.asked, sum(x.value for x in worths))
    expected = choice.sets[0] if is_dra else ()
    cost = (*lost, is_suspect, *fit)
    instances = len(choice.sets)
    return Load(
        desired,
        key,
        choice.asked,
        instances,
        launchers,
        needed,
        expected,
        choice.skip,
        cost,
        on.is_canary,
    )


def _why_not_here(desired: DesiredSpares, state: NodeState) -> Blocked | None:
    node, gpus = state.node, state.gpus
    if not (node.allocatable.get(NVIDIA_GPU) or gpus.uuids):
        return Blocked("the node has no NVIDIA GPU", Until.NEVER)
    if not node.has_whole_gpus or state.shares_gpus:
        return Blocked("the GPUs there are shared, so a preloader could not hold one", Until.NEVER)
    if desired.profile.gpus > gpus.count:
        return Blocked(f"it takes {desired.profile.gpus} GPUs, and the node has fewer", Until.NEVER)
    settings = state.gpu_settings.get(desired.model.namespace)
    if settings and (why := capacity.why_no_sleeper_fits(settings)):
        return Blocked(why, Until.NEVER, Limit.GPU_MEMORY)
    if gpus.free < desired.profile.gpus:
        if gpus.of_others:
            return Blocked(f"too few GPUs are free there, as other workloads hold {gpus.of_others}")
        return Blocked("too few GPUs are free there")
    if gpus.starting:
        return Blocked("a requester is starting there", Until.SOON)
    if any(instance.wake_failed for _, instance in instances_of(state, desired.id)):
        return Blocked("a wake of it has failed there")
    return None


def _claims(desired: DesiredSpares, on: Candidate) -> list[_Choice] | Blocked:
    """Returns the sets of GPUs that a DRA claim could name, the best first."""
    state, size = on.state, desired.profile.gpus
    own = [instance for _, instance in instances_of(state, desired.id)]
    if size > 1 and any(state.gpus.taken.isdisjoint(each.gpus) for each in own):
        return Blocked("a node holds only one spare of a model that takes several GPUs")
    unusable = state.gpus.taken.union(*(each.gpus for each in own))
    free = [gpu for gpu in state.gpus.uuids if gpu not in unusable]
    # A load's GPUs are in use until its sleeper is counted, and an ending launcher's until it ends.
    busy = state.gpus.preloading.union(*(each.gpus for each in _in_transit(state)))
    clear = [gpu for gpu in free if gpu not in busy]
    sets = [tuple(clear[at : at + size]) for at in range(0, len(clear) - size + 1, size)]
    if not sets and len(free) >= size:
        return Blocked("other loads have the free GPUs there", Until.SOON)
    if not sets:
        return Blocked(
            "it sleeps on every free GPU there already" if own else "too few GPUs are free there"
        )
    if not on.may_trim and len(state.gpu_settings) == 1 and not on.is_canary:
        crowd, most = capacity.sleepers_by_gpu(state.launchers), _most_sleepers(desired, state)
        if not (sets := [each for each in sets if all(crowd[gpu] < most for gpu in each)]):
            return _gpus_are_full(desired, state)
    ranking = on.ranking()
    sets.sort(
        key=lambda gpus: (
            any(x in on.suspect_gpus for x in gpus),
            _neighbours(state, ranking, gpus),
        )
    )
    return [_Choice(size, (gpus,), gpus) for gpus in sets]


def _all_free_gpus(desired: DesiredSpares, on: Candidate) -> list[_Choice] | Blocked:
    """Returns the load that takes all of a device plugin's free GPUs, as it may give any."""
    state, gpus, size = on.state, on.state.gpus, desired.profile.gpus
    if any(pod.is_active for pod in state.preloaders) or any(_in_transit(state)):
        return Blocked("another load has the GPUs there", Until.SOON)
    instances = instances_of(state, desired.id)
    own = usable_sleepers(state, desired, instances)
    crowd = capacity.sleepers_by_gpu(state.launchers)
    skip = tuple(sorted({gpu for x in own if gpus.is_surely_free(x) for gpu in x.gpus}))
    skip = skip if size == 1 else ()
    may_get = [gpu for gpu in crowd if gpu not in gpus.taken and gpu not in skip]
    one = _Choice(size, ((),), may_get)
    if on.is_canary:
        return [one]
    if gpus.hot_starts(own):
        return Blocked("it sleeps on every free GPU there already")
    if size > 1 and gpus.free != size:
        return Blocked(
            "a device plugin may give a requester any of the free GPUs, so a model that takes "
            "several has a spare only where it takes them all; DRA has no such limit"
        )
    lacking = min((gpus.free - len(skip)) // size, MOST_LOADS)
    every = _Choice(gpus.free, ((),) * lacking, may_get, skip)
    # Where a guess of its size does not fit, one load shows what the size really is.
    is_worth_a_trial = desired.profile.size.is_guess and not instances and lacking > 1
    return [every, one] if is_worth_a_trial else [every]


def _make_room(
    desired: DesiredSpares, on: Candidate, choice: _Choice
) -> tuple[int, float] | Blocked:
    """Returns the number and the value of the launchers that the load would cause to be trimmed."""
    state, namespace, size = on.state, desired.model.namespace, desired.profile.size
    if blocked := _over_half(desired, on, is_trial=size.is_guess and len(choice.sets) == 1):
        return blocked
    added = _new_launchers(desired, on, choice)
    if blocked := _over_budget(desired, on, added):
        return blocked
    after = [*capacity.staying(state), *added]

    def lack(launchers: list[LauncherState]) -> Blocked | None:
        if not {*choice.may_get}.isdisjoint(capacity.crowded_gpus(state, launchers)):
            return _gpus_are_full(desired, state)
        if capacity.excess_memory(state, launchers):
            limit = format_memory(capacity.memory_limit_of(state) or 0)
            needs = format_memory(sum(each.memory for each in added))
            text = f"it needs {needs} there, and instances have filled the node's {limit}"
            return Blocked(text, limit=Limit.NODE_MEMORY)
        return None

    if (blocked := lack(after)) is None:
        return 0, 0.0
    if not on.may_trim and len(state.gpu_settings) == 1:
        return blocked
    worths = on.ranking().worths
    victims = capacity.trim(state, after, worths)
    kept = [each for each in after if each not in victims]
    is_within_share = capacity.is_within_even_share(state, kept, namespace, choice.may_get)
    lowest_spared = Tier.STAGED_AUTO if desired.staged else Tier.STAGED_DECLARED
    for victim in victims:
        is_expendable = on.may_trim and worths.get(victim.pod.uid, NO_WORTH).tier < lowest_spared
        if not (is_expendable or (victim.pod.namespace != namespace and is_within_share)):
            return blocked
    # Another namespace's limit, or its sleepers that may not go, take nothing from an even share.
    if (left := lack(kept)) and (not is_within_share or capacity.excess_memory(state, kept)):
        return left
    return len(victims), sum(worths.get(x.pod.uid, NO_WORTH).value for x in victims)


def _new_launchers(desired: DesiredSpares, on: Candidate, choice: _Choice) -> list[LauncherState]:
    """Returns the launchers as they would be after the load.

    Where the GPUs are unknown, the first one stands for a sleeper on each that it may get. A
    canary's sleeper need not stay, so it counts only as a load.
    """
    key, size = desired.key(on.state.node.name), desired.profile.size
    pod = Launcher(*key, "", "", 0, 0.0)
    role = Role.LOADING if on.is_canary else Role.CURRENT
    launcher = LauncherState(pod, role, Generation.LIVE, memory=size.amount)
    instance = InstanceState("", tuple(choice.may_get), size, (), asleep=not on.is_canary)
    return [structs.replace(launcher, instances=(instance,)), *[launcher] * (len(choice.sets) - 1)]


def _over_half(desired: DesiredSpares, on: Candidate, *, is_trial: bool) -> Blocked | None:
    """Keeps the spares of `auto` within half of the memory of a node that has no budget.

    The first one may always be tried, as a size that is only guessed may be far too large.
    """
    state, memory = on.state, on.state.node.allocatable.get(MEMORY)
    if desired.declared or desired.staged or state.idle_memory_budget is not None or not memory:
        return None
    sleepers, used = 1, on.ranking().auto_memory
    is_plugin = state.gpus.assignment is not GpuAssignment.DRA
    if is_plugin and desired.profile.gpus == 1 and not is_trial:
        if covers(state, instances_of(state, desired.id)):
            return None  # It is counted already, with a sleeper on every GPU.
        sleepers = state.gpus.count
    if (is_trial and not used) or 2 * (used + sleepers * desired.profile.size.amount) <= memory:
        return None
    return Blocked(
        "the spares of `auto` would take more than half of the node's memory; an idle memory "
        "budget sets another limit",
        limit=Limit.AUTO_SHARE,
    )


def _over_budget(
    desired: DesiredSpares, on: Candidate, added: list[LauncherState]
) -> Blocked | None:
    """Checks the idle memory budget, which makes its own room from the least valuable launchers."""
    state, namespace = on.state, desired.model.namespace
    if (budget := state.idle_memory_budget) is None:
        return None
    idle = [each for each in state.launchers if each.pod.idle and each.role is not Role.ENDING]
    own = [each for each in idle if each.pod.namespace == namespace]
    of_others = sum(map(capacity.idle_memory, idle)) - sum(map(capacity.idle_memory, own))
    empties = [each for each in own if each.is_empty and each.role is not Role.LOADING]
    if on.may_trim and not desired.staged:
        worths = on.ranking().worths
        fixed = [x for x in own if x.role is Role.LOADING or _is_declared(worths.get(x.pod.uid))]
        namespaces = len({namespace, *(each.pod.namespace for each in idle)})
        of_others = min(of_others, budget * (namespaces - 1) // namespaces)
    else:
        fixed = [each for each in own if each not in empties[: len(added)]]
    request = max((memory_of(each.pod.requests) for each in empties), default=0)
    new = len(added) * max(desired.profile.size.amount, request)
    if of_others + sum(map(capacity.idle_memory, fixed)) + new <= budget:
        return None
    text = f"it would pass the node's idle memory budget of {format_memory(budget)}"
    return Blocked(text, limit=Limit.IDLE_BUDGET)


def _empty_launchers(
    pool: PoolId, on: Candidate, choice: _Choice, now: float
) -> tuple[tuple[Launcher, ...], int] | Blocked:
    """Returns the launchers to load, if enough are Ready, and how many empty ones that takes."""
    count, own = len(choice.sets), launchers_of(on.state, pool)
    empties = [each for each in own if each.is_empty and each.role is not Role.LOADING]
    if (most := max(on.pool.most_empty, len(empties))) < count:
        return Blocked(f"it needs {count} empty launchers there, and {on.pool.limit}")
    ready = [each.pod for each in empties if each.pod.ready_since is not None]
    signed = [each for each in ready if each.models is Models.NONE and each.address]
    if ready and not signed and all(now > (x.ready_since or 0) + SIGNATURE_SECONDS for x in ready):
        return Blocked(
            "the launchers there publish no signature, so we cannot tell that one is empty; their "
            "service account must be allowed to get and patch Pods",
            Until.FIXED,
        )
    # One stays empty for the next requester, who may even get the GPUs of this load.
    leaves_one = not pool.staged and on.pool.most_empty > count
    needed = min(count + leaves_one, most)
    signed.sort(key=lambda each: (WARM in each.steering_labels, each.name))
    return tuple(signed[:count]) if len(signed) >= needed else (), needed


def _neighbours(state: NodeState, ranking: Ranking, gpus: Collection[str]) -> tuple[float, ...]:
    """Weighs the sleepers on the GPUs, which cannot start while the new one serves."""
    worths = [
        ranking.worths.get(launcher.pod.uid, NO_WORTH)
        for launcher in state.launchers
        for instance in launcher.instances
        if any(gpu in gpus for gpu in instance.gpus)
    ]
    return any(map(_is_declared, worths)), sum(each.value for each in worths), len(worths)


def _in_transit(state: NodeState) -> Iterator[InstanceState]:
    """Returns the instances that are being loaded or ended."""
    moving = (x for x in state.launchers if x.role in (Role.LOADING, Role.ENDING))
    return (instance for launcher in moving for instance in launcher.instances)


def _is_declared(worth: Worth | None) -> bool:
    return worth is not None and worth.tier >= Tier.STAGED_DECLARED


def _most_sleepers(desired: DesiredSpares, state: NodeState) -> int:
    settings = state.gpu_settings.get(desired.model.namespace)
    return capacity.sleepers_per_gpu(settings) if settings else 0


def _gpus_are_full(desired: DesiredSpares, state: NodeState) -> Blocked:
    return Blocked(
        f"the GPUs there are full, with room for {_most_sleepers(desired, state)} sleepers each; "
        "a lower --gpu-memory-utilization makes room for more",
        limit=Limit.GPU_MEMORY,
    )
