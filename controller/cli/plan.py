"""The `plan` command."""

import asyncio
from collections import Counter, defaultdict
from typing import Any

import click
from msgspec import structs

from controller.cli import what_if
from controller.cli.cautions import cautions
from controller.cli.errors import warn
from controller.cli.flags import with_flags
from controller.cli.manifests import KINDS, Manifest, files_option, read_manifests
from controller.cli.output import counted, output_option, print_json, print_line, print_table, some
from controller.cli.shared_flags import CONNECTION, DECISIONS, TEMPLATES, options_from
from controller.cli.survey import Survey, surveying
from controller.launcher.footprint import requested
from controller.model.fields import Json
from controller.model.names import Key
from controller.model.pods import Models
from controller.model.quantity import UNIT, format_nanos
from controller.planning.fleet import Fleet
from controller.planning.outcome import Code, Delete, Plan
from controller.planning.plan import plan as plan_key

_OBSTACLES = (Code.POLICY_INVALID, Code.NODE_CLOSED, Code.NO_POD_GROUPS)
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
    earlier: dict[tuple[str, str, str], Manifest] = {}
    for manifest in manifests:
        what_if.check(manifest, options)
        first = earlier.setdefault((manifest.kind, manifest.namespace, manifest.name), manifest)
        if first.spec != manifest.spec:
            warn(f"{manifest}: it overrides the one in {first.origin}")
    report = asyncio.run(_inquire(values, manifests))
    (print_json if output == "json" else _print)(report)


async def _inquire(values: dict[str, Any], manifests: list[Manifest]) -> Json:
    def named_in_files(home: str) -> tuple[str, ...]:
        return tuple(sorted({each.namespace or home for each in manifests})) or (home,)

    async with surveying(values, named_in_files) as survey:
        for manifest in manifests:
            what_if.apply(survey, manifest)
        return _report(survey, await cautions(survey))


def _report(survey: Survey, warnings: list[str]) -> Json:
    fleet, now = survey.fleet, survey.clock.now()
    changes, obstacles = [], defaultdict(list)
    counts: dict[Key, int] = {}
    kept = 0
    for key in sorted(fleet.keys()):
        snapshot = fleet.snapshot(key)
        first = plan_key(snapshot, now, fleet.options)
        last = first
        if any(reason.code is Code.ROLLOUT for reason in first.reasons):
            last = plan_key(structs.replace(snapshot, template_proven=True), now, fleet.options)
        change = _change(key, first, last)
        if change["create"] or change["delete"]:
            changes.append(change)
        leaving = {each["name"] for each in change["delete"]}
        kept += sum(each.live and each.name not in leaving for each in snapshot.launchers)
        counts[key] = max(first.tally.wanted - first.tally.blocked, first.tally.bound)
        for reason in first.reasons:
            if reason.code in _OBSTACLES:
                obstacles[survey.title(key.namespace, key.config), reason.text].append(key.node)

    deletes = [each for change in changes for each in change["delete"]]
    return {
        "namespaces": [name for name in survey.namespaces if name],
        "keep": kept,
        "create": sum(change["create"] for change in changes),
        "delete": len(deletes),
        "warmLost": sum(each["warm"] for each in deletes),
        "withModelsLost": sum(each["warm"] and each["holdsModels"] for each in deletes),
        "changes": changes,
        "warnings": [
            *survey.policy_errors(),
            *warnings,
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
        f"launchers cannot fit on {some(nodes)}: they request {_amount(need, resource)} of "
        f"{resource}, and {_amount(allocatable, resource)} is allocatable"
        for (resource, need, allocatable), nodes in crowded.items()
    ]


def _amount(nanos: int, resource: str) -> str:
    return f"{nanos / UNIT / 2**30:g}Gi" if resource == "memory" else format_nanos(nanos)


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
        f"Plan for {where}: {report['keep']} to keep, "
        f"{report['create']} to create, {report['delete']} to delete; "
        f"{counted(report['warmLost'], 'warm launcher')} lost, "
        f"{report['withModelsLost']} of them with sleeping models."
    )
