"""Works out a node's limits of memory and GPUs, and which launchers must go to meet them.

A deletion loses all of a launcher's sleepers, so every rule here picks whole launchers.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from msgspec import structs

from controller.allocation.fit import memory_of
from controller.allocation.reasons import DeleteReason
from controller.model.pods import Models
from controller.model.quantity import GIB, format_memory
from controller.model.requests import MEMORY
from controller.state.node_state import GpuSettings, InstanceState, LauncherState, NodeState
from controller.state.profiles import Size, SizeSource
from controller.state.roles import Role

# Measured on an H100: what a sleeper keeps of its GPU, and what an awake instance takes beyond the
# share that --gpu-memory-utilization gives it.
_GPU_MEMORY_OF_A_SLEEPER = 19 * GIB // 10
_GPU_MEMORY_BEYOND_THE_SHARE = 13 * GIB // 10
_MEMORY_MARGIN_PERCENT = 10


class Tier(IntEnum):
    """The order in which sleepers are trimmed, the lowest first. Within a tier, value decides."""

    OTHER = auto()
    """A sleeper that is no spare, or a spare of `auto` outside a staging."""
    STAGED_AUTO = auto()
    AUTO = auto()
    STAGED_DECLARED = auto()
    DECLARED = auto()
    AWAITED = auto()
    """A requester on the node may be about to wake it."""


class Score(NamedTuple):
    tier: Tier = Tier.OTHER
    value: float = 0.0
    """The seconds of waiting that a launcher's sleepers save in an hour."""


Scores = Mapping[str, Score]
"""By the launcher's UID. A launcher that is absent has `NO_SCORE`."""
NO_SCORE = Score()


def sleepers_per_gpu(settings: GpuSettings) -> int:
    """Returns how many sleepers leave room on a GPU for the most demanding model to start.

    On a shared GPU it leaves room for as many such models as could be awake together.
    """
    if settings.most_sleepers is not None:
        return settings.most_sleepers
    each = settings.memory * settings.utilization + _GPU_MEMORY_BEYOND_THE_SHARE
    left = settings.memory - each * max(min(settings.shares, settings.memory // each), 1)
    return max(math.floor(left / _GPU_MEMORY_OF_A_SLEEPER), 0)


def lowest_sleepers_per_gpu(state: NodeState) -> int:
    """Returns the lowest `sleepers_per_gpu` among the node's namespaces, or 0 if it has none."""
    return min(map(sleepers_per_gpu, state.gpu_settings.values()), default=0)


def why_no_sleeper_fits(settings: GpuSettings) -> str:
    """Returns why a GPU has no room for any sleeper, or an empty string if it has."""
    if sleepers_per_gpu(settings):
        return ""
    needed = _GPU_MEMORY_OF_A_SLEEPER + _GPU_MEMORY_BEYOND_THE_SHARE
    advice = max(math.floor(100 * (1 - needed / settings.memory)), 0) / 100
    return (
        f"a GPU of {format_memory(settings.memory)} has no room for a sleeper beside a model with "
        f"--gpu-memory-utilization {settings.utilization:g}; give every model {advice:g} or less"
    )


def memory_limit_of(state: NodeState) -> int | None:
    """Returns how much host memory the node's instances may take, if the node says what it has."""
    if (allocatable := state.node.allocatable.get(MEMORY)) is None:
        return None
    return max(allocatable - _margin(state) - state.requested.get(MEMORY, 0), 0)


def idle_memory(launcher: LauncherState) -> int:
    """Returns what an idle launcher counts for in the idle memory budget."""
    return max(memory_of(launcher.pod.requests), launcher.memory)


def sleepers_by_gpu(launchers: Iterable[LauncherState]) -> Counter[str]:
    return Counter(gpu for each in launchers for x in each.instances if x.asleep for gpu in x.gpus)


def staying(state: NodeState) -> list[LauncherState]:
    """Returns the launchers that have instances or use memory, and are not being deleted."""
    return [x for x in state.launchers if (x.instances or x.memory) and x.role is not Role.ENDING]


def crowded_gpus(state: NodeState, launchers: Collection[LauncherState]) -> dict[str, int]:
    """Returns the GPUs that these launchers' sleepers take past the limit, and by how many."""
    if not state.gpu_settings:
        return {}
    most = max(lowest_sleepers_per_gpu(state), 1)
    return {gpu: count - most for gpu, count in sleepers_by_gpu(launchers).items() if count > most}


def excess_memory(state: NodeState, launchers: Collection[LauncherState]) -> int:
    """Returns by how much these launchers' instances exceed the node's memory limit.

    A running load may use the safety margin, so that a load that fails costs no sleeper.
    """
    if (limit := memory_limit_of(state)) is None:
        return 0
    loading = sum(each.memory for each in launchers if each.role is Role.LOADING)
    return max(sum(each.memory for each in launchers) - min(loading, _margin(state)) - limit, 0)


def without_early_guesses(state: NodeState) -> NodeState:
    """Returns the node without the memory of instances whose guessed size may yet be measured.

    A guess can be several times too large, and must not trim a sleeper that really fits.
    """
    early = [
        each
        for each in state.launchers
        if len(each.instances) == 1 and each.instances[0].size.awaits_metrics
        if each.role is not Role.LOADING and each.instances[0].digest
    ]
    launchers = (structs.replace(x, memory=0) if x in early else x for x in state.launchers)
    return structs.replace(state, launchers=tuple(launchers)) if early else state


def measurable(state: NodeState) -> list[LauncherState]:
    """Returns the launchers with exactly one sleeper, whose model has not been measured yet."""
    return [
        each
        for each in state.launchers
        if each.may_go and each.is_known and each.pod.ready and len(each.instances) == 1
        if each.instances[0].digest and each.instances[0].size.source is not SizeSource.MEASURED
    ]


def is_over_a_limit(state: NodeState) -> bool:
    launchers = staying(state)
    return bool(crowded_gpus(state, launchers) or excess_memory(state, launchers))


def trim(
    state: NodeState, launchers: Sequence[LauncherState], scores: Scores
) -> dict[LauncherState, DeleteReason]:
    """Returns the idle launchers to delete, so that the rest of `launchers` fit the limits.

    Only a namespace that has more than its even share loses launchers.
    """
    kept, victims = list(launchers), dict[LauncherState, DeleteReason]()
    for gpu in sorted(crowded_gpus(state, kept)):
        while gpu in crowded_gpus(state, kept) and (
            victim := _gpu_victim(state, gpu, kept, scores)
        ):
            kept.remove(victim)
            victims[victim] = DeleteReason.GPU_FULL
    while excess_memory(state, kept) and (victim := _memory_victim(state, kept, scores)):
        kept.remove(victim)
        victims[victim] = DeleteReason.NODE_FULL

    def excess(among: list[LauncherState]) -> tuple[dict[str, int], int]:
        return crowded_gpus(state, among), excess_memory(state, among)

    # A later victim may have made an earlier one needless.
    for victim in sorted(victims, key=lambda x: scores.get(x.pod.uid, NO_SCORE), reverse=True):
        if excess([*kept, victim]) == excess(kept):
            kept.append(victim)
            del victims[victim]
    return victims


def may_crowd_a_gpu(state: NodeState, added: Iterable[LauncherState] = ()) -> list[LauncherState]:
    """Returns the idle launchers with unknown sleepers, if one more sleeper would crowd a GPU.

    They may be on that GPU, where the next start would then fail. `added` are the launchers
    of a load that is being considered.
    """
    idle = (each for each in state.launchers if each.may_go)
    if not (unknown := [x for x in idle if not x.is_known and x.pod.models is Models.SOME]):
        return []
    known = [each for each in (*staying(state), *added) if each.is_known]
    everywhere = InstanceState("", tuple(sleepers_by_gpu(known)), Size(0, SizeSource.UNKNOWN), ())

    def crowds(launcher: LauncherState) -> bool:
        supposed = [*known, structs.replace(launcher, instances=(everywhere,))]
        shares = (_shares_of_gpu(state, gpu, supposed) for gpu in crowded_gpus(state, supposed))
        return any(each.get(launcher.pod.namespace, 0) > 1 for each in shares)

    return list(filter(crowds, unknown))


def is_within_even_share(
    state: NodeState, launchers: Collection[LauncherState], namespace: str, gpus: Iterable[str]
) -> bool:
    """Whether the namespace has no more than its even share of the memory, and of these GPUs."""
    on_gpus = (_shares_of_gpu(state, gpu, launchers) for gpu in gpus)
    return all(
        each.get(namespace, 0) <= 1 for each in (_shares_of_memory(state, launchers), *on_gpus)
    )


def _gpu_victim(
    state: NodeState, gpu: str, launchers: list[LauncherState], scores: Scores
) -> LauncherState | None:
    shares = _shares_of_gpu(state, gpu, launchers)
    there = [x for x in launchers if gpu in sleepers_by_gpu([x])]
    candidates = [x for x in there if x.may_go and shares.get(x.pod.namespace, 0) > 1]
    return min(
        candidates,
        key=lambda x: (-shares[x.pod.namespace], scores.get(x.pod.uid, NO_SCORE), _age(x)),
        default=None,
    )


def _memory_victim(
    state: NodeState, launchers: list[LauncherState], scores: Scores
) -> LauncherState | None:
    shares = _shares_of_memory(state, launchers)

    def order(launcher: LauncherState) -> tuple[object, ...]:
        tier, value = scores.get(launcher.pod.uid, NO_SCORE)
        return -shares[launcher.pod.namespace], tier, value / launcher.memory, _age(launcher)

    candidates = (x for x in launchers if x.may_go and x.memory and shares[x.pod.namespace] > 1)
    return min(candidates, key=order, default=None)


def _shares_of_gpu(
    state: NodeState, gpu: str, launchers: Iterable[LauncherState]
) -> dict[str, float]:
    """Returns each namespace's sleepers on the GPU, as a multiple of its even share.

    The share follows from the namespace's own limit, so another namespace cannot shrink it.
    """
    counts: Counter[str] = Counter()
    for each in launchers:
        counts[each.pod.namespace] += sleepers_by_gpu([each])[gpu]
    return {
        namespace: counts[namespace] * len(state.gpu_settings) / max(sleepers_per_gpu(settings), 1)
        for namespace, settings in state.gpu_settings.items()
    }


def _shares_of_memory(state: NodeState, launchers: Iterable[LauncherState]) -> dict[str, float]:
    """Returns what each namespace has of the node's memory, as a multiple of its even share."""
    used: Counter[str] = Counter()
    for each in launchers:
        used[each.pod.namespace] += each.memory
    limit, namespaces = memory_limit_of(state), max(len(state.gpu_settings), 1)
    if limit is None:
        return dict.fromkeys(used, 0.0)
    return {namespace: amount * namespaces / max(limit, 1) for namespace, amount in used.items()}


def _age(launcher: LauncherState) -> tuple[int, str]:
    """Sorts the least recently used launcher first."""
    return max((each.last_used for each in launcher.instances), default=0), launcher.pod.name


def _margin(state: NodeState) -> int:
    return state.node.allocatable.get(MEMORY, 0) * _MEMORY_MARGIN_PERCENT // 100
