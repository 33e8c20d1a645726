"""The `plan` command."""

import asyncio
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import click

from controller.cli.errors import BadInput, Failure, WouldLose, warn
from controller.cli.files import deletions, preview
from controller.cli.files.manifests import (
    KINDS,
    Manifest,
    files_option,
    read_manifests,
    recursive_option,
)
from controller.cli.files.schemas import refuse_as_the_server_would
from controller.cli.flags import CommandWithArguments, with_flags
from controller.cli.inspector import Inspector, inspecting
from controller.cli.model_tables import gibibytes
from controller.cli.output import (
    counted,
    output_option,
    print_json,
    print_line,
    print_table,
    print_warnings,
    some,
)
from controller.cli.reports.changes import added_up, changes_report, is_warm_loss
from controller.cli.reports.forecast import NOW
from controller.cli.shared_flags import INSPECTING, options_from
from controller.model.fields import Json
from controller.model.names import title
from controller.model.quantity import UNIT, format_memory
from controller.runtime.settings import ALL_NAMESPACES
from controller.state.options import Options

_OPTIONAL_COLUMNS = ("STAGED", "LATER", "BOUND LOST", "WHY LATER")


@with_flags(INSPECTING)
@click.command(cls=CommandWithArguments)
@files_option(required=False)
@recursive_option
@click.argument("more_files", nargs=-1, metavar="[FILE]...")
@click.option(
    "--delete",
    metavar="KIND/NAME",
    multiple=True,
    help="Preview deleting lcfg/NAME, lpp/NAME or isc/NAME. May be repeated.",
)
@click.option(
    "--prune", is_flag=True, help="Preview deleting configs and policies that no file has."
)
@click.option(
    "--fail-on-loss",
    is_flag=True,
    help="Exit 3 if a warm or bound launcher, or a sleeper, is lost.",
)
@output_option
def plan(
    files: tuple[str, ...],
    more_files: tuple[str, ...],
    output: str,
    *,
    recursive: bool,
    delete: tuple[str, ...],
    prune: bool,
    fail_on_loss: bool,
    **values: Any,
) -> None:
    """Show what applying these files would cause to be created and deleted.

    With no file, show what starting the controller would do. Nothing is written.
    """
    names, named = (*files, *more_files), [deletions.parse(each) for each in delete]
    if prune and not names:
        raise BadInput("--prune needs the files that stay; for example --prune -f manifests/")
    manifests = read_manifests(
        names, KINDS, recursive=recursive, required=bool(names) and not prune
    )
    earlier: dict[tuple[str, str, str], Manifest] = {}
    for manifest in manifests:
        first = earlier.setdefault((manifest.kind, manifest.namespace, manifest.name), manifest)
        if first.spec != manifest.spec:
            warn(f"{manifest}: it overrides the one in {first.origin}")
    report = asyncio.run(_inquire(values, manifests, named, prune))
    (print_json if output == "json" else _print)(report)
    if fail_on_loss and (report["warmLost"] or report["boundLost"]):
        raise WouldLose(
            f"{report['warmLost']} warm and {report['boundLost']} bound launchers would be lost"
        )
    if fail_on_loss and (edited := report["sleepersLostByEdit"]):
        raise WouldLose(f"FMA would delete {counted(edited, 'sleeper')} of the edited models")


async def _inquire(
    values: dict[str, Any], manifests: list[Manifest], named: list[tuple[str, str]], prune: bool
) -> Json:
    def named_in_files(home: str) -> tuple[str, ...]:
        return tuple(sorted({each.namespace or home for each in manifests})) or (home,)

    async with AsyncExitStack() as stack:
        try:
            inspector = await stack.enter_async_context(inspecting(values, named_in_files))
        except Failure:
            # A bad file is reported whether or not a cluster can be reached.
            _check(manifests, options_from(values))
            raise
        placed = [(preview.in_namespace(inspector, each).namespace, each) for each in manifests]
        doomed = {deletions.find(inspector, kind, name) for kind, name in named}
        doomed.update(deletions.pruned(inspector, manifests) if prune else ())
        edited = {space for space, _ in placed} | {each.namespace for each in doomed}
        parts = [await stack.enter_async_context(x) for x in _split(inspector, values, edited)]
        parts = parts or [inspector]
        files = {part: [x for space, x in placed if part.shows(space)] for part in parts}
        for part in parts:
            _check(files[part], part.cluster.options)
        await refuse_as_the_server_would(inspector.client, manifests)
        protected = await deletions.protected_namespaces(inspector) if doomed else set()
        is_edit, reports = bool(manifests or named or prune), []
        for part in parts:
            part.home, part.titled_among = inspector.home, inspector.namespaces
            gone = sorted(each for each in doomed if part.shows(each.namespace))
            reports.append(changes_report(part, files[part], gone, protected, is_edit=is_edit))
        return {"namespaces": [name for name in inspector.namespaces if name], **added_up(reports)}


def _split(
    inspector: Inspector, values: dict[str, Any], edited: set[str]
) -> list[AbstractAsyncContextManager[Inspector]]:
    """Returns an inspection of each release's namespaces, or none if one release has them all."""
    namespaces = {*inspector.namespaces}
    if inspector.namespaces == ALL_NAMESPACES:
        namespaces = inspector.namespaces_in_use() | edited
    groups = inspector.leader.by_release(sorted(namespaces))
    if groups.keys() <= {next(iter(inspector.leader.histories), None)}:
        return []
    return [inspecting(values | {"namespace": x, "all_namespaces": False}) for x in groups.values()]


def _check(manifests: list[Manifest], options: Options) -> None:
    for manifest in manifests:
        preview.check(manifest, options)


def _print(report: Json) -> None:
    for each in report["deletedObjects"]:
        name = title((each["namespace"], each["name"]), report["namespaces"])
        print_line(f"{each['kind']} {name} would be deleted.")
    _print_changes(report)
    nodes = defaultdict(list)
    for node, amount in report["extraMemoryBytes"].items():
        nodes[amount].append(node)
    for amount in sorted(nodes, reverse=True):
        print_line(f"Extra memory: {format_memory(amount * UNIT)} on {some(nodes[amount])}.")
    if holders := report["withModelsLostAtPromotion"]:
        print_line(f"The promotion would lose {counted(holders, 'launcher')} with models.")
    for field, when in (("sleepersLost", ""), ("sleepersLostAtPromotion", " at the promotion")):
        if models := [f"{number} of {model}" for model, number in report[field].items()]:
            print_line(f"Sleeping models lost{when}: {some(models)}.")
    _print_preloads(report)
    if patched := report["patchHashes"]:
        print_line(f"{counted(patched, 'idle launcher')} would get another FMA version's hashes.")
    if report["createAnyway"] or report["deleteAnyway"]:
        print_line(
            f"Not counted, as they are due without this change: {report['createAnyway']} to "
            f"create, {report['deleteAnyway']} to delete."
        )
    print_warnings(report["warnings"])
    if ended := [d["boundTo"] for c in report["changes"] for d in c["delete"] if d["boundTo"]]:
        lost = counted(len(ended), "bound launcher")
        print_line(f"{lost} lost, which ends the requesters {some(ended)}.", "red")
    print_line(
        f"Plan for {', '.join(report['namespaces']) or 'all namespaces'}: "
        f"{report['keep']} to keep, {report['create']} to create, {report['delete']} to delete; "
        f"{counted(report['warmLost'], 'warm launcher')} lost, "
        f"{report['withModelsLost']} of them with sleeping models."
    )


def _print_preloads(report: Json) -> None:
    for field, kind in (("spares", "Spares"), ("stagedSpares", "Staged spares")):
        if spares := report[field]:
            rows = ((title((x["namespace"], x["model"]), report["namespaces"]), x) for x in spares)
            texts = [f"{each['wanted'] - each['held']} of {name}" for name, each in rows]
            size = gibibytes(sum(each["memoryBytes"] for each in spares))
            print_line(f"{kind} to preload: {some(texts)}. Those that have room take {size}.")
    if by_node := report["sleeperMemoryBytes"]:
        most = gibibytes(max(by_node.values()))
        print_line(f"New sleepers take up to {most} on a node, on {counted(len(by_node), 'node')}.")


def _print_changes(report: Json) -> None:
    changes = sorted(report["changes"], key=lambda change: not change["delete"])
    rows = [_row(change, report["namespaces"]) for change in changes]
    if rows:
        headers = [x for x in rows[0] if x not in _OPTIONAL_COLUMNS or any(row[x] for row in rows)]
        print_table(headers, [[row[each] for each in headers] for row in rows])
        print_line()


def _row(change: Json, namespaces: list[str]) -> Json:
    deletes = change["delete"]
    whys = {d["why"] + ("" if d["when"] == NOW else f", {d['when']}") for d in deletes}
    return {
        "NODE": change["node"],
        "CONFIG": title((change["namespace"], change["config"]), namespaces),
        "CREATE": change["create"],
        "STAGED": change["staged"],
        "LATER": change["createLater"],
        "DELETE": len(deletes),
        "WARM LOST": sum(map(is_warm_loss, deletes)),
        "BOUND LOST": sum(bool(each["boundTo"]) for each in deletes),
        "WHY DELETED": "; ".join(sorted(whys)),
        "WHY LATER": change["laterBecause"] or "",
    }
