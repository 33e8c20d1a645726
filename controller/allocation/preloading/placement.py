"""Finds the best load of a model on one node, or the reason why there is none."""

from collections.abc import Collection, Iterator

from controller.allocation import capacity
from controller.allocation.capacity import NO_SCORE
from controller.allocation.preloading.desired import DesiredSpares
from controller.allocation.preloading.loads import (
    SIGNATURE_SECONDS,
    Blocked,
    Candidate,
    GpuChoice,
    Limit,
    Load,
    Until,
)
from controller.allocation.preloading.pool import PoolId, launchers_of
from controller.allocation.preloading.room import (
    displaced_by,
    fits_budget,
    gpus_are_full,
    is_declared,
    most_sleepers,
)
from controller.allocation.preloading.spares import Ranking, instances_of, usable_sleepers
from controller.model.names import NVIDIA_GPU, WARM
from controller.model.pods import Launcher, Models
from controller.model.preloads import MOST_LOADS
from controller.state.gpus import GpuAssignment
from controller.state.node_state import InstanceState, NodeState
from controller.state.roles import Role


def place(desired: DesiredSpares, on: Candidate, now: float) -> Load | Blocked:
    state, key = on.state, desired.key(on.state.node.name)
    if blocked := _why_not_here(desired, state):
        return blocked
    is_dra = state.gpus.assignment is GpuAssignment.DRA
    choices = _dra_choices(desired, on) if is_dra else _all_free_gpus(desired, on)
    if isinstance(choices, Blocked):
        return choices
    best, blocked = None, Blocked("too few GPUs are free there")
    for choice in choices:
        lost = displaced_by(desired, on, choice)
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
    is_contended = False
    if is_dra:
        fit = (not launchers, *_neighbours(state, on.ranking(), choice.may_get))
    else:
        # Prefer nodes where few GPUs lack the model, as those need the fewest rounds of loads.
        scores = on.ranking().scores.values()
        fit = (state.gpus.count - len(choice.skip), -choice.asked, sum(x.value for x in scores))
        # But where only one model can serve at a time, another's start would take this spare.
        is_contended = state.gpus.count == desired.profile.gpus and bool(scores)
    expected = choice.sets[0] if is_dra else ()
    cost = (*lost, is_suspect, is_contended, *fit)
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
        return Blocked("the GPUs there are shared, and a preloader needs a whole one", Until.NEVER)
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
        return Blocked("its sleeper there failed to wake")
    return None


def _dra_choices(desired: DesiredSpares, on: Candidate) -> list[GpuChoice] | Blocked:
    """Returns the sets of GPUs that a DRA claim could name, the best first."""
    state, size = on.state, desired.profile.gpus
    own = [instance for _, instance in instances_of(state, desired.id)]
    if size > 1 and any(state.gpus.taken.isdisjoint(each.gpus) for each in own):
        return Blocked("a node holds only one spare of a model that takes several GPUs")
    unusable = state.gpus.taken.union(*(each.gpus for each in own))
    free = [gpu for gpu in state.gpus.uuids if gpu not in unusable]
    # Avoid the GPUs of loads whose sleeper is not counted yet, and of terminating launchers.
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
        crowd, most = capacity.sleepers_by_gpu(state.launchers), most_sleepers(desired, state)
        if not (sets := [each for each in sets if all(crowd[gpu] < most for gpu in each)]):
            return gpus_are_full(desired, state)
    ranking = on.ranking()
    sets.sort(
        key=lambda gpus: (
            any(x in on.suspect_gpus for x in gpus),
            _neighbours(state, ranking, gpus),
        )
    )
    return [GpuChoice(size, (gpus,), gpus) for gpus in sets]


def _all_free_gpus(desired: DesiredSpares, on: Candidate) -> list[GpuChoice] | Blocked:
    """Returns a choice of all free GPUs, as a device plugin may give a requester any of them."""
    state, gpus, size = on.state, on.state.gpus, desired.profile.gpus
    if any(pod.is_active for pod in state.preloaders) or any(_in_transit(state)):
        return Blocked("another load has the GPUs there", Until.SOON)
    instances = instances_of(state, desired.id)
    own = usable_sleepers(state, desired, instances)
    crowd = capacity.sleepers_by_gpu(state.launchers)
    singles = [each for each in own if len(each.gpus) == 1 and gpus.taken.isdisjoint(each.gpus)]
    skip = tuple(sorted({each.gpus[0] for each in singles}))
    # Other workloads may have some of the skipped GPUs. The preloader then gets others.
    sure = {each.gpus for each in singles if gpus.is_surely_free(each)}
    covered = max(len(sure), len(skip) - gpus.of_others)
    may_get = [gpu for gpu in crowd if gpu not in gpus.taken and gpu not in skip]
    one = GpuChoice(size, ((),), may_get)
    if on.is_canary:
        return [one]
    if gpus.hot_starts(own):
        return Blocked("it sleeps on every free GPU there already")
    if size > 1 and gpus.free != size:
        return Blocked(
            "a device plugin may give a requester any of the free GPUs, so a model that takes "
            "several has a spare only where it takes them all; DRA has no such limit"
        )
    lacking = min((gpus.free - covered) // size, MOST_LOADS)
    every = GpuChoice(gpus.free, ((),) * lacking, may_get, skip)
    # If the guessed size does not fit, a single load reveals the real size. If the first did not,
    # one on another node would not either.
    is_worth_a_trial = desired.profile.size.is_guess and not desired.profile.was_preloaded
    return [every, one] if is_worth_a_trial and not instances and lacking > 1 else [every]


def _empty_launchers(
    pool: PoolId, on: Candidate, choice: GpuChoice, now: float
) -> tuple[tuple[Launcher, ...], int] | Blocked:
    """Returns the launchers to load (none until enough are Ready), and how many must be empty."""
    count, own = len(choice.sets), launchers_of(on.state, pool)
    empties = [each for each in own if each.is_unused]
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
    has_budget = fits_budget(on.state, pool.key.namespace, count + 1)
    # Keep one launcher empty for the next requester, which may even get this load's GPUs.
    leaves_one = not pool.staged and on.pool.most_empty > count and has_budget
    needed = min(count + leaves_one, most)
    doubtful = {each.pod.uid for each in empties if each.may_be_unsigned}
    signed.sort(key=lambda x: (x.uid in doubtful, WARM in x.steering_labels, x.name))
    return tuple(signed[:count]) if len(signed) >= needed else (), needed


def _neighbours(state: NodeState, ranking: Ranking, gpus: Collection[str]) -> tuple[float, ...]:
    """Scores the other sleepers on the GPUs, as they cannot wake while this model serves."""
    scores = [
        ranking.scores.get(launcher.pod.uid, NO_SCORE)
        for launcher in state.launchers
        for instance in launcher.instances
        if any(gpu in gpus for gpu in instance.gpus)
    ]
    return any(map(is_declared, scores)), sum(each.value for each in scores), len(scores)


def _in_transit(state: NodeState) -> Iterator[InstanceState]:
    """Returns the instances that are being loaded or ended."""
    moving = (x for x in state.launchers if x.role in (Role.LOADING, Role.ENDING))
    return (instance for launcher in moving for instance in launcher.instances)
