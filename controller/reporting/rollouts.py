"""How far a config's staging or rollout has come, and what halts it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from controller.allocation.preloading.staging import NOTHING_TO_LOAD
from controller.model import names
from controller.model.fields import Json
from controller.model.names import Key, Ref
from controller.planning.events import EventRecord
from controller.planning.plans import Decision, Progress
from controller.reporting.counts import CountIndex
from controller.state.cluster import Cluster
from controller.state.refusals import source_of
from controller.state.revisions import Revision

NODE_STATES = (Progress.WAITING, Progress.BOOTING, Progress.HALTED, Progress.READY)


@dataclass
class RolloutState:
    config: Ref
    """The config whose template goes out: the next one for staging, and else the live one."""
    staged: bool
    nodes: Counter[Progress]
    wanted: int
    ready: int
    problems: list[str]
    """What halts it, or what it lacks."""
    pending: bool = False
    """The template has yet to have its dry run, or its first Ready launcher."""
    loading: str = ""
    """Which spare the staged launchers still lack, and why."""

    @property
    def halted(self) -> bool:
        return bool(self.problems)

    @property
    def complete(self) -> bool:
        is_waiting = self.pending or self.halted or self.loading
        return not is_waiting and self.nodes[Progress.READY] == self.nodes.total()

    @property
    def phase(self) -> str:
        if self.halted:
            return "Halted"
        if self.staged:
            return "Staged" if self.complete else "Staging"
        return "Complete" if self.complete else "RollingOut"

    def counts(self) -> Json:
        nodes = {f"{state}Nodes": self.nodes[state] for state in NODE_STATES}
        return {"phase": self.phase, "wanted": self.wanted, "ready": self.ready, **nodes}


@dataclass
class HardwareProgress:
    """The part of a staging or rollout that is on one kind of hardware."""

    nodes: Counter[Progress] = field(default_factory=Counter)
    wanted: int = 0
    ready: int = 0
    reasons: dict[Progress, str] = field(default_factory=dict)
    """Why the first node in each state is not ready."""


def staging_of(cluster: Cluster, live: Ref, index: CountIndex) -> RolloutState | None:
    """Returns the config's staging, or None if no next template differs from its own."""
    config = cluster.templates.next_of(live)
    revision = cluster.revisions.get(config) if config else None
    current = cluster.revisions.get(live)
    if not (config and revision and current) or revision.hash == current.hash:
        return None
    total, problems = index.of_config(live), dict[str, str]()
    for counts, nodes in index.troubled(live):
        if problem := counts.staged.problem:
            # The first node stays the example while others join it, so the text is steady.
            problems.setdefault(source_of(problem), f"staging on {next(iter(nodes))}: {problem}")
    texts = [*filter(None, (revision.malformed, current.malformed)), *sorted(problems.values())]
    pending = revision.untried or current.untried
    nodes_by_state = _counted(total.staging)
    texts += _invalid_pace(nodes_by_state, revision, current)
    if not (texts or pending or nodes_by_state.total()):
        texts.append("no open node wants a launcher, so no canary can try the template")
    loads = index.staged_loads.get(live, NOTHING_TO_LOAD)
    if loads.failure and not any(loads.failure in each for each in texts):
        texts.append(loads.failure)
    wanted, ready = total.staged_wanted, total.staged_ready
    return RolloutState(config, True, nodes_by_state, wanted, ready, texts, pending, loads.pending)


def rollout_of(cluster: Cluster, config: Ref, index: CountIndex) -> RolloutState | None:
    """Returns the config's rollout, or None if its launchers are not being replaced."""
    record = cluster.history.rollouts.get(config)
    is_under_way = (record and not record.complete) or index.of_config(config).old
    if config not in cluster.revisions or not is_under_way:
        return None
    return _current_template(cluster, config, index)


def state_of(cluster: Cluster, live: Ref, index: CountIndex) -> RolloutState:
    """Returns a config's staging, or else the rollout of its template, even a complete one."""
    state = staging_of(cluster, live, index) or _current_template(cluster, live, index)
    # Two next configs stage nothing, and a malformed template starts no rollout.
    related = (ref for ref in sorted(cluster.revisions) if cluster.templates.live_of(ref) == live)
    errors = (cluster.revisions[ref].malformed for ref in related)
    state.problems = list(dict.fromkeys((*filter(None, errors), *state.problems)))
    return state


def by_hardware(
    cluster: Cluster, live: Ref, decisions: Mapping[Key, Decision], *, staged: bool
) -> dict[str, HardwareProgress]:
    kinds: dict[str, HardwareProgress] = {}
    for key, (snapshot, plan) in decisions.items():
        counts, node = plan.counts, cluster.types.nodes.get(key.node)
        progress = counts.staged.progress if staged else counts.progress
        if key.config_ref != live or node is None or progress is Progress.NONE:
            continue
        if staged:
            wanted, ready = counts.staged.wanted, counts.staged.ready
            denial = snapshot.staging.denial if snapshot.staging else ""
            waits_for = denial if progress is Progress.WAITING else ""
            reason = counts.staged.problem or counts.staged.canary or waits_for
        else:
            wanted, ready = counts.wanted - counts.blocked, min(counts.ready, counts.wanted)
            reason = counts.cause
        kind = kinds.setdefault(node.hardware, HardwareProgress())
        kind.nodes[progress] += 1
        kind.wanted += wanted
        kind.ready += ready
        if reason and progress is not Progress.READY:
            kind.reasons.setdefault(progress, f"{key.node}: {reason}")
    return dict(sorted(kinds.items()))


def _current_template(cluster: Cluster, config: Ref, index: CountIndex) -> RolloutState:
    total, revision = index.of_config(config), cluster.revisions[config]
    halted = (x for x in index.troubled(config) if x[0].progress is Progress.HALTED)
    problems = {source_of(t.cause): f"on {next(iter(nodes))}, {t.cause}" for t, nodes in halted}
    wanted = total.wanted - total.blocked
    ready = total.wanted - total.short - total.preloading
    nodes = _counted(total.progress)
    texts = [*sorted(problems.values()), *_invalid_pace(nodes, revision)]
    # Bound launchers of an old template count as Ready, and say nothing about this one.
    pending = revision.untried or (total.wanted > 0 and not total.proven)
    return RolloutState(config, False, nodes, wanted, ready, texts, pending)


def rollout_events(cluster: Cluster, live: Ref, state: RolloutState) -> Iterator[EventRecord]:
    """Returns the Events that are due. Their identities keep each from being recorded twice."""
    record = cluster.history.rollouts.get(state.config)
    if record is None or record.complete:
        return
    what = f"staging of {state.config[1]}" if state.staged else "the rollout of a new template"
    steps = {"RolloutStarted": f"{what} has started"}
    if state.halted:
        steps["RolloutHalted"] = f"{what} is halted: {state.problems[0]}"
    elif state.complete:
        steps["RolloutCompleted"] = f"{what} is complete on {state.nodes.total()} nodes"
    config = cluster.configs[live]
    for reason, message in steps.items():
        identity = f"{config.meta.uid}/{record.template_hash}/{record.since}/{reason}"
        is_halt = reason == "RolloutHalted"
        yield EventRecord(config, reason, message, is_halt, once_per=identity, identity=identity)


def _invalid_pace(nodes: Counter[Progress], *revisions: Revision) -> list[str]:
    """Returns the errors in `max-surge` and `paused`, if nodes are waiting because of them."""
    options = (names.MAX_SURGE, names.PAUSED) if nodes[Progress.WAITING] else ()
    return [x.options.errors[o] for x in revisions for o in options if o in x.options.errors]


def _counted(nodes: Counter[Progress]) -> Counter[Progress]:
    return Counter({state: nodes[state] for state in NODE_STATES})
