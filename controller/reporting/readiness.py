"""The one definition of ready, and the errors and warnings of each policy and config."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from controller.model import names
from controller.model.configs import Config
from controller.model.names import Key, Ref
from controller.model.population_policies import Policy
from controller.model.server_configs import ServerConfig
from controller.planning.plan import config_malformed
from controller.reporting.counts import CountIndex, Counts, Example
from controller.reporting.findings import Finding, fit_findings, hash_mismatch
from controller.reporting.rollouts import RolloutState, rollout_of, staging_of
from controller.state.cluster import Cluster, OptionalApi
from controller.state.graces import GraceKind
from controller.state.halts import Halt, Stage
from controller.state.refusals import REFUSED, is_same_refusal, source_of
from controller.state.revisions import DryRunResult
from controller.state.suspects import config_missing, suspicions

_MOST_CONFIGS = 20
_MOST_HALTS = 5
_INTERNAL = "InternalError"


@dataclass
class Assessment:
    subject: Policy | Config
    total: Counts
    errors: list[Finding]
    warnings: list[Finding]
    pending: bool = False
    """A template that it depends on has not had its dry run."""
    rollout: RolloutState | None = None
    fault: Exception | None = None
    """The error in our own code that kept it from being assessed."""

    @property
    def ready(self) -> bool:
        """Whether it has no error and no shortage, except on nodes that were cordoned."""
        return not (self.errors or self.pending or self.total.short > self.total.cordoned)

    @property
    def stalled(self) -> bool:
        example = self.total.example
        return bool(self.errors or (example and not example.transient))


def assess(
    cluster: Cluster, index: CountIndex, namespaces: Collection[str], now: float
) -> Iterator[Assessment]:
    """Returns an assessment of each config in these namespaces, and then of each policy."""
    by_config = {ref: index.of_config(ref) for ref in cluster.configs if ref[0] in namespaces}
    by_policy = index.of_policies(ref for ref in index.configs() if ref[0] in namespaces)
    models: dict[Ref, list[ServerConfig]] = defaultdict(list)
    for model in cluster.inventory.server_configs.values() if namespaces else ():
        models[model.config_ref].append(model)
    for ref, total in sorted(by_config.items()):
        try:
            if cluster.configs[ref].options.is_next and ref in cluster.revisions:
                yield _next_config(cluster, ref, index)
            else:
                yield _config(cluster, ref, total, index, models[ref])
        except Exception as error:
            yield _unassessed(cluster.configs[ref], total, error)
    for ref in sorted(ref for ref in cluster.policies if ref[0] in namespaces):
        total = by_policy.get(ref) or Counts()
        try:
            yield _policy(cluster, ref, total, by_config, now)
        except Exception as error:
            yield _unassessed(cluster.policies[ref], total, error)


def status_halt(subject: Policy | Config) -> Halt:
    namespace, name = subject.meta.ref
    what = f"the status of {type(subject).__name__.lower()} {namespace}/{name}"
    return Halt(Stage.REPORT, what, Key(namespace, "", name if isinstance(subject, Config) else ""))


def _unassessed(subject: Policy | Config, total: Counts, error: Exception) -> Assessment:
    errors = [Finding(_INTERNAL, status_halt(subject).text)]
    return Assessment(subject, total, errors, [], fault=error)


def _halts_of(cluster: Cluster, config: Ref) -> Iterator[Finding]:
    for halt in cluster.halts:
        namespace, node, name = halt.place
        is_there = not node or any(x.config_ref == config for x in cluster.keys_on(node))
        if namespace in ("", config.namespace) and name in ("", config.name) and is_there:
            yield Finding(_INTERNAL, halt.text)


def pool_is_ready(assessments: Iterable[Assessment], sums: Iterable[Counts]) -> bool:
    """Whether every policy is ready, and every config that should have a launcher.

    `sums` are by config. Requesters may want launchers of one that does not exist.
    """
    in_use = (
        each
        for each in assessments
        if isinstance(each.subject, Policy)
        or (each.total.wanted and not each.subject.options.is_next)
    )
    return all(each.ready for each in in_use) and all(x.short == x.cordoned for x in sums)


def go_populator_warnings(cluster: Cluster, namespace: str = "") -> list[str]:
    return [
        f"FMA's Go populator runs as Pod {names.title(Ref(pod.namespace, pod.name))}; it takes no "
        "Lease, so it must be stopped before launcher-populator serves that namespace"
        for pod in sorted(cluster.go_populators, key=str)
        if namespace in ("", pod.namespace)
    ]


def _config(
    cluster: Cluster, ref: Ref, total: Counts, index: CountIndex, models: list[ServerConfig]
) -> Assessment:
    config, revision = cluster.configs[ref], cluster.revisions.get(ref)
    if revision is None:
        return Assessment(config, total, _errors(config, ["the config is being deleted"]), [])
    errors = [revision.malformed] if revision.malformed else _obstacles(cluster, ref, total)
    errors += [*revision.options.errors.values(), *sorted(total.refusals)]
    warnings = [Finding("TemplateWarning", text) for text in revision.warnings]
    warnings += [Finding("GoPopulator", text) for text in go_populator_warnings(cluster, ref[0])]
    warnings += fit_findings(cluster, ref, models)
    warnings += islice(_halts_of(cluster, ref), _MOST_HALTS)
    if refusal := cluster.history.budget_refusals.get(ref.namespace):
        text = (
            "a drain may evict bound launchers, as their disruption budget cannot be written: "
            f"{refusal}"
        )
        warnings.append(Finding("BudgetRefused", text))
    if total.held_back:
        warnings.append(Finding("MemoryBudget", "the idle memory budget holds back launchers"))
    # The first node stays the example while others join it, so the text is steady.
    on_nodes = {x: next(iter(on)) for counts, on in index.troubled(ref) for x in counts.warnings}
    warnings += [Finding(code, f"on {on}, {text}") for (code, text), on in sorted(on_nodes.items())]
    rollout = staging_of(cluster, ref, index) or rollout_of(cluster, ref, index)
    return Assessment(config, total, _errors(config, errors), warnings, revision.untried, rollout)


def _next_config(cluster: Cluster, ref: Ref, index: CountIndex) -> Assessment:
    """Assesses a next config, by the launchers that are staged from it."""
    config, revision, total = cluster.configs[ref], cluster.revisions[ref], Counts()
    errors = [revision.malformed, *revision.options.errors.values()]
    staging = None if revision.error else staging_of(cluster, cluster.templates.live_of(ref), index)
    if staging:
        total = Counts(
            staging.nodes.total(), staging.wanted, staging.ready, up_to_date=staging.ready
        )
        total.short = max(staging.wanted - staging.ready, not staging.complete)
        total.example = Example(True, "", "staging is under way")
        errors += staging.problems
    warnings = [Finding("TemplateWarning", text) for text in revision.warnings]
    return Assessment(config, total, _errors(config, errors), warnings, revision.untried, staging)


def _policy(
    cluster: Cluster, ref: Ref, total: Counts, by_config: dict[Ref, Counts], now: float
) -> Assessment:
    policy, errors, pending = cluster.policies[ref], list(cluster.policy_errors(ref)), False
    warnings = [Finding("UnknownAnnotation", text) for text in policy.warnings]
    total.nodes, rule = cluster.types.count_selected(ref), policy.rule
    missing = 0
    for name in sorted(policy.configs or ()):
        revision = cluster.revisions.get(Ref(ref[0], name))
        # A config that it asks nothing of cannot make it unready.
        unused = rule and not (rule.counts[name] or rule.spare)
        if revision is None:
            missing += 1
            texts = [config_missing(name)] if missing <= _MOST_CONFIGS else []
        elif revision.options.is_next:
            texts = [f'LauncherConfig "{name}" holds a next template; name its live config']
        elif revision.malformed:
            texts = [config_malformed(name, revision)]
        else:
            texts = _obstacles(cluster, Ref(ref[0], name), by_config[Ref(ref[0], name)])
            pending |= revision.untried and rule is not None
        if unused:
            warnings += [Finding("UnusableConfig", text) for text in texts]
        else:
            errors += texts
    errors += sorted(total.refusals)
    if total.clamped and rule:
        errors.append(
            f"metadata.annotations[{names.COUNT_PER}]: on some nodes the count is clamped to "
            f"{rule.node_limit}, the limit per node"
        )
    for config, lacking in unplaced(cluster, ref).items():
        text = f"its open nodes lack room for its total of {rule and rule.total} of {config}"
        warnings.append(Finding("TotalNotPlaced", text))
        total.wanted, total.short = total.wanted + lacking, total.short + lacking
        total.example = Example(False, "", text)
    findings = _errors(policy, errors)
    reasons = list(dict.fromkeys(suspicions(cluster.types, ref).values()))[:_MOST_CONFIGS]
    suspect = [Finding("SuspectPolicy", reason) for reason in reasons]
    graces = (grace for _, grace in cluster.history.graces.held_by(ref))
    if suspect and any(each.cause is GraceKind.SUSPECT and each.until > now for each in graces):
        text = f"its earlier launchers stay for now, as an edit made it suspect: {reasons[0]}"
        findings.append(Finding("SuspectPolicy", text))
    return Assessment(policy, total, findings, [*suspect, *warnings], pending)


def unplaced(cluster: Cluster, policy: Ref) -> dict[str, int]:
    """Returns, by config, how many launchers of the policy's total no node has room for."""
    rule = cluster.types.rules.get(policy)
    if not (rule and rule.total):
        return {}
    shares = {config: cluster.history.shares.get((policy, config)) for config in rule.counts}
    placed = {config: sum(each.values()) for config, each in shares.items() if each is not None}
    return {config: rule.total - count for config, count in placed.items() if count < rule.total}


def _obstacles(cluster: Cluster, config: Ref, total: Counts) -> list[str]:
    revision = cluster.revisions[config]
    verdict, errors = revision.dry_run.verdict, [*filter(None, [hash_mismatch(cluster, config)])]
    # A quota that is exactly full refuses the dry run too, which is no fault of a full pool.
    if verdict is DryRunResult.DENIED or (verdict is DryRunResult.OVER_QUOTA and total.missing):
        errors.append(revision.dry_run.message)
    if (
        revision.template
        and revision.template.gang
        and (why := cluster.problem_with(OptionalApi.POD_GROUPS, config[0]))
    ):
        errors.append(why)
    return errors


def _errors(subject: Policy | Config, texts: list[str]) -> list[Finding]:
    """Returns one error for each source. A stored wording is kept, so the status stays steady."""
    stored = [each for each in subject.status.get("errors") or () if isinstance(each, str)]
    by_source: dict[str, str] = {}
    for text in filter(None, texts):
        same = (each for each in stored if source_of(text) != text and is_same_refusal(each, text))
        by_source.setdefault(source_of(text), next(same, text))
    return [
        Finding("CreateRefused" if text.startswith(REFUSED) else "Invalid", text)
        for text in by_source.values()
    ]
