"""Checks that a load's sleepers would fit a node, and finds what they would displace."""

from msgspec import structs

from controller.allocation import capacity
from controller.allocation.capacity import NO_SCORE, Score, Tier
from controller.allocation.fit import memory_of
from controller.allocation.preloading.desired import DesiredSpares
from controller.allocation.preloading.loads import Blocked, Candidate, GpuChoice, Limit
from controller.allocation.preloading.spares import instances_of, is_on_most_gpus
from controller.model.pods import Launcher
from controller.model.quantity import format_memory
from controller.model.requests import MEMORY
from controller.state.gpus import GpuAssignment
from controller.state.node_state import Generation, InstanceState, LauncherState, NodeState
from controller.state.roles import Role


def displaced_by(
    desired: DesiredSpares, on: Candidate, choice: GpuChoice
) -> tuple[int, float] | Blocked:
    """Returns the number and the value of the launchers that the load would cause to be trimmed."""
    state, namespace, size = on.state, desired.model.namespace, desired.profile.size
    if blocked := _over_half(desired, on, is_trial=size.is_guess and len(choice.sets) == 1):
        return blocked
    added = _new_launchers(desired, on, choice)
    if blocked := _over_budget(desired, on, added):
        return blocked
    if (unknown := len(capacity.may_crowd_a_gpu(state, added))) and not on.may_trim:
        text = "launchers with unknown contents may take the last room on the GPUs; delete them"
        return Blocked(text, limit=Limit.GPU_MEMORY)
    after = [*capacity.staying(state), *added]

    def lack(launchers: list[LauncherState]) -> Blocked | None:
        if not {*choice.may_get}.isdisjoint(capacity.crowded_gpus(state, launchers)):
            return gpus_are_full(desired, state)
        if capacity.excess_memory(state, launchers):
            limit = format_memory(capacity.memory_limit_of(state) or 0)
            needs = format_memory(sum(each.memory for each in added))
            text = f"it needs {needs} there, and instances have filled the node's {limit}"
            return Blocked(text, limit=Limit.NODE_MEMORY)
        return None

    if (blocked := lack(after)) is None:
        return unknown, 0.0
    if not on.may_trim and len(state.gpu_settings) == 1:
        return blocked
    scores = on.ranking().scores
    victims = capacity.trim(state, after, scores)
    kept = [each for each in after if each not in victims]
    is_within_share = capacity.is_within_even_share(state, kept, namespace, choice.may_get)
    lowest_spared = Tier.STAGED_DECLARED if desired.declared else Tier.STAGED_AUTO
    for victim in victims:
        is_expendable = on.may_trim and scores.get(victim.pod.uid, NO_SCORE).tier < lowest_spared
        if not (is_expendable or (victim.pod.namespace != namespace and is_within_share)):
            return blocked
    # A namespace within its even share may load on GPUs that another namespace has crowded.
    if (left := lack(kept)) and (not is_within_share or capacity.excess_memory(state, kept)):
        return left
    return unknown + len(victims), sum(scores.get(x.pod.uid, NO_SCORE).value for x in victims)


def _new_launchers(desired: DesiredSpares, on: Candidate, choice: GpuChoice) -> list[LauncherState]:
    """Returns the launchers as they would be after the load.

    Where the GPUs are unknown, the first launcher gets a sleeper on every GPU that is possible. A
    canary's sleeper need not stay, so it counts only as a load.
    """
    key, size = desired.key(on.state.node.name), desired.profile.size
    pod = Launcher(*key, "", "", 0, 0.0)
    role = Role.LOADING if on.is_canary else Role.CURRENT
    launcher = LauncherState(pod, role, Generation.LIVE, memory=size.amount)
    instance = InstanceState("", tuple(choice.may_get), size, (), asleep=not on.is_canary)
    return [structs.replace(launcher, instances=(instance,)), *[launcher] * (len(choice.sets) - 1)]


def _over_half(desired: DesiredSpares, on: Candidate, *, is_trial: bool) -> Blocked | None:
    """Blocks a spare of `auto` that would take those past half the memory of an unbudgeted node.

    The first load is always allowed, as a guessed size may be far too large.
    """
    state, memory = on.state, on.state.node.allocatable.get(MEMORY)
    if desired.declared or desired.staged or state.idle_memory_budget is not None or not memory:
        return None
    sleepers, used = 1, on.ranking().auto_memory
    is_plugin = state.gpus.assignment is not GpuAssignment.DRA
    if is_plugin and desired.profile.gpus == 1 and not is_trial:
        if is_on_most_gpus(state, instances_of(state, desired.id)):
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
    """Blocks a load that exceeds the idle memory budget even without the launchers that may go."""
    state, namespace = on.state, desired.model.namespace
    if (budget := state.idle_memory_budget) is None:
        return None
    idle = [each for each in state.launchers if each.pod.idle and each.role is not Role.ENDING]
    own = [each for each in idle if each.pod.namespace == namespace]
    of_others = sum(map(capacity.idle_memory, idle)) - sum(map(capacity.idle_memory, own))
    empties = [each for each in own if each.is_unused]
    if on.may_trim and not desired.staged:
        scores = on.ranking().scores
        fixed = [x for x in own if x.role is Role.LOADING or is_declared(scores.get(x.pod.uid))]
        namespaces = len({namespace, *(each.pod.namespace for each in idle)})
        of_others = min(of_others, budget * (namespaces - 1) // namespaces)
    else:
        # All empty launchers but one may be deleted to make room.
        fixed = [each for each in own if each not in empties[1:]]
    request = max((memory_of(each.pod.requests) for each in empties), default=0)
    new = len(added) * max(desired.profile.size.amount, request)
    if of_others + sum(map(capacity.idle_memory, fixed)) + new <= budget:
        return None
    text = f"it would pass the node's idle memory budget of {format_memory(budget)}"
    return Blocked(text, limit=Limit.IDLE_BUDGET)


def fits_budget(state: NodeState, namespace: str, empty_launchers: int) -> bool:
    """Whether the idle memory budget has room for so many of the namespace's empty launchers."""
    if state.idle_memory_budget is None:
        return True
    idle = [each for each in state.launchers if each.pod.idle and each.role is not Role.ENDING]
    own = [each for each in idle if each.pod.namespace == namespace]
    others = (x for x in idle if not (x in own and x.is_unused))
    request = max((memory_of(each.pod.requests) for each in own), default=0)
    needed = sum(map(capacity.idle_memory, others)) + empty_launchers * request
    return needed <= state.idle_memory_budget


def is_declared(score: Score | None) -> bool:
    return score is not None and score.tier >= Tier.STAGED_DECLARED


def most_sleepers(desired: DesiredSpares, state: NodeState) -> int:
    settings = state.gpu_settings.get(desired.model.namespace)
    return capacity.sleepers_per_gpu(settings) if settings else 0


def gpus_are_full(desired: DesiredSpares, state: NodeState) -> Blocked:
    return Blocked(
        f"the GPUs there are full, with room for {most_sleepers(desired, state)} sleepers each; "
        "a lower --gpu-memory-utilization makes room for more",
        limit=Limit.GPU_MEMORY,
    )
