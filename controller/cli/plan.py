"""The `plan` command."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

import click
from msgspec import structs

from controller.cli import what_if
from controller.cli.flags import with_flags
from controller.cli.manifests import KINDS, Manifest, files_option, read_manifests
from controller.cli.output import counted, output_option, print_json, print_line, print_table, some
from controller.cli.shared_flags import CONNECTION, DECISIONS, TEMPLATES, options_from
from controller.cli.survey import Survey, surveying
from controller.launcher.footprint import requested
from controller.model.fields import Json
from controller.model.names import Key
from controller.model.pods import Models
from controller.model.quantity import format_nanos
from controller.planning.fleet import Fleet
from controller.planning.outcome import Code, Delete, Plan
from controller.planning.plan import config_missing
from controller.planning.plan import plan as plan_key

_OBSTACLES = (Code.CONFIG_MALFORMED, Code.POLICY_INVALID, Code.NODE_CLOSED, Code.NO_POD_GROUPS)
_NOW, _LATER = "now", "once a launcher of the new template is Ready"


@with_flags(CONNECTION, TEMPLATES, DECISIONS)
@click.command()
@files_option(required=False)
@click.argument("more_files", nargs=-1, metavar="[FILE]...")
@output_option
def plan(files: tuple[str, ...], more_files: tuple[str, ...], output: str, **values: Any) -> None:
    """Show what would be created and deleted if these files were applied.

    With no file, show what starting the controller would do. Nothing is written.
    """
    names = (*files, *more_files)
    manifests = read_manifests(names, KINDS) if names else []
    options = options_from(values)
    for manifest in manifests:
        what_if.check(manifest, options)
    report = asyncio.run(_inquire(values, manifests))
    (print_json if output == "json" else _print)(report)


async def _inquire(values: dict[str, Any], manifests: list[Manifest]) -> Json:
    def named_in_files(home: str) -> tuple[str, ...]:
        return tuple(sorted({each.namespace or home for each in manifests})) or (home,)

    async with surveying(values, named_in_files) as survey:
        for manifest in manifests:
            what_if.apply(survey, manifest)
    return _report(survey)


def _report(survey: Survey) -> Json:
    fleet, now = survey.fleet, survey.clock.now()
    changes, obstacles = [], defaultdict(list)
    counts: dict[Key, int] = {}
    for key in sorted(fleet.keys()):
        snapshot = fleet.snapshot(key)
        first = plan_key(snapshot, now, fleet.options)
        last = first
        if any(reason.code is Code.ROLLOUT for reason in first.reasons):
            last = plan_key(structs.replace(snapshot, template_proven=True), now, fleet.options)
        change = _change(key, first, last)
        if change["create"] or change["delete"]:
            changes.append(change)
        counts[key] = max(first.tally.wanted - first.tally.blocked, first.tally.bound)
        for reason in first.reasons:
            if reason.code in _OBSTACLES:
                obstacles[survey.title(key.namespace, key.config), reason.text].append(key.node)

    deletes = [each for change in changes for each in change["delete"]]
    return {
        "namespaces": [name for name in survey.namespaces if name],
        "create": sum(change["create"] for change in changes),
        "delete": len(deletes),
        "warmLost": sum(each["warm"] for each in deletes),
        "withModelsLost": sum(each["warm"] and each["holdsModels"] for each in deletes),
        "changes": changes,
        "warnings": [
            *_object_warnings(survey),
            *(f"{config} on {some(nodes)}: {text}" for (config, text), nodes in obstacles.items()),
            *_fit_warnings(fleet, counts),
        ],
    }


def _change(key: Key, first: Plan, last: Plan) -> Json:
    deletes: dict[str, Json] = {}
    for when, outcome in ((_NOW, first), (_LATER, last)):
        for action in outcome.actions:
            if isinstance(action, Delete) and action.launcher.name not in deletes:
                launcher = action.launcher
                deletes[launcher.name] = {
                    "name": launcher.name,
                    "why": action.why.value,
                    "when": when,
                    "warm": launcher.live and launcher.ready,
                    "holdsModels": launcher.models is Models.SOME,
                }
    return {
        **key._asdict(),
        "create": sum(reason.count for reason in first.reasons if reason.code is Code.MISSING),
        "delete": [deletes[name] for name in sorted(deletes)],
    }


def _object_warnings(survey: Survey) -> list[str]:
    fleet, warnings = survey.fleet, []
    for ref, policy in sorted(fleet.policies.items()):
        texts = [f"invalid: {error}" for error in policy.errors]
        named = sorted(policy.configs or ())
        texts += [config_missing(name) for name in named if (ref[0], name) not in fleet.revisions]
        if policy.rule and not fleet.types.count_selected(ref):
            texts.append("it selects no node")
        warnings += [f"policy {survey.title(*ref)}: {text}" for text in texts]
    for ref, revision in sorted(fleet.revisions.items()):
        warnings += [f"config {survey.title(*ref)}: {text}" for text in revision.warnings]
    return warnings


def _fit_warnings(fleet: Fleet, counts: dict[Key, int]) -> list[str]:
    """Counts launchers alone. Other Pods can only make it worse."""
    crowded = defaultdict(list)
    for resource in ("memory", "cpu"):
        each = {
            ref: requested(revision.template.pod["spec"], resource)
            for ref, revision in fleet.revisions.items()
            if revision.template
        }
        needs: Counter[str] = Counter()
        for key, count in counts.items():
            needs[key.node] += count * each.get((key.namespace, key.config), 0)
        for name, need in needs.items():
            node = fleet.types.nodes.get(name)
            if node and need > node.allocatable.get(resource, need):
                crowded[resource, need, node.allocatable[resource]].append(name)
    return [
        f"launchers cannot fit on {some(nodes)}: they request {format_nanos(need)} of {resource}, "
        f"and {format_nanos(allocatable)} is allocatable"
        for (resource, need, allocatable), nodes in crowded.items()
    ]


def _print(report: Json) -> None:
    rows = []
    for change in sorted(report["changes"], key=lambda change: not change["delete"]):
        deletes = change["delete"]
        whys = {d["why"] + ("" if d["when"] == _NOW else f", {d['when']}") for d in deletes}
        alone = len(report["namespaces"]) == 1
        config = change["config"] if alone else f"{change['namespace']}/{change['config']}"
        warm = sum(each["warm"] for each in deletes)
        why = "; ".join(sorted(whys))
        rows.append((change["node"], config, change["create"], len(deletes), warm, why))
    if rows:
        print_table(("NODE", "CONFIG", "CREATE", "DELETE", "WARM LOST", "WHY DELETED"), rows)
        print_line()
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}", "yellow")
    where = ", ".join(report["namespaces"]) or "all namespaces"
    print_line(
        f"Plan for {where}: {report['create']} to create, {report['delete']} to delete; "
        f"{counted(report['warmLost'], 'warm launcher')} lost, "
        f"{report['withModelsLost']} of them with sleeping models."
    )
