"""The `explain` command."""

import asyncio
from typing import Any

import click

from controller.cli.errors import BadInput
from controller.cli.flags import CommandWithArguments, with_flags
from controller.cli.inspector import inspecting
from controller.cli.model_tables import (
    MODEL_HEADERS,
    model_rows,
    print_room,
    print_sizes_and_spares,
)
from controller.cli.output import output_option, print_json, print_line, print_table, print_warnings
from controller.cli.reports.models import model_report
from controller.cli.reports.node import describe_load, node_report
from controller.cli.reports.pod import pod_report
from controller.cli.shared_flags import INSPECTING
from controller.cli.warnings import lease_warnings
from controller.model import names
from controller.model.duration import format_duration
from controller.model.fields import Json, show

_KINDS = {
    **dict.fromkeys(("pod", "pods", "po"), "pod"),
    **dict.fromkeys(("", "node", "nodes", "no"), "node"),
    **dict.fromkeys(("isc", "model", "inferenceserverconfig", "inferenceserverconfigs"), "isc"),
}
_LINKS = {
    "requester": "Requester",
    "serverConfig": "InferenceServerConfig",
    "config": "LauncherConfig",
    "node": "Node",
    "launcher": "Launcher",
}
_PATHS = {"hot": "hot (no miss was recorded)", None: "unknown"}


@with_flags(INSPECTING)
@click.command(cls=CommandWithArguments)
@click.argument("subject", metavar="NODE|pod/NAME|isc/NAME")
@output_option
def explain(subject: str, output: str, **values: Any) -> None:
    """Say why a requester is slow or unserved, how a model does, or why a node is as it is."""
    word, _, name = subject.rpartition("/")
    if (kind := _KINDS.get(word.lower().removesuffix(".fma.llm-d.ai"))) is None:
        raise BadInput(f"{show(subject)} is not NODE, node/NAME, pod/NAME or isc/NAME")
    report = asyncio.run(_inquire(values, kind, name))
    printers = {"pod": _print_pod, "node": _print_node, "isc": _print_model}
    (print_json if output == "json" else printers[kind])(report)


async def _inquire(values: dict[str, Any], kind: str, name: str) -> Json:
    async with inspecting(values) as inspector:
        warnings = [inspector.leader.problem, *await lease_warnings(inspector)]
        inspector.decide()
        if kind == "node":
            return node_report(inspector, name, warnings)
        return await (pod_report if kind == "pod" else model_report)(inspector, name, warnings)


def _print_model(report: Json) -> None:
    text = "{name}: launchers of {config}, about {startsPerHour:g} starts an hour"
    print_line(text.format_map(report), "bold")
    print_table(MODEL_HEADERS, list(model_rows(report)))
    print_line()
    print_sizes_and_spares([report], [report["namespace"]])
    if window := report["nextWindow"]:
        text = "Its schedule next asks for preload: {spares} from {opens} until {closes}."
        print_line(text.format_map(window))
    elif not (report["spares"] or report["errors"]):
        print_line(f"It is not preloaded. The annotation {names.PRELOAD} asks for that.")
    if report["starts"]:
        print_line()
        rows = [
            (x["requester"], format_duration(x["seconds"]), _PATHS.get(x["path"], x["path"]))
            for x in report["starts"]
        ]
        print_table(("REQUESTER", "READY AFTER", "START"), rows)
    for header, field, columns in (
        (("WAITING", "WHY", "WHAT TO DO"), "waiting", ("requester", "message", "advice")),
        (("RECENT MISS", "AT", "WHY"), "misses", ("requester", "time", "message")),
    ):
        if report[field]:
            print_line()
            print_table(header, [[row[each] for each in columns] for row in report[field]])
    for error in report["errors"]:
        print_line(f"Error: {error}", "red")
    print_warnings(report["warnings"])


def _print_pod(report: Json) -> None:
    width = max(map(len, _LINKS.values())) + 2
    for field, label in _LINKS.items():
        print_line(f"{label + ':':{width}}{report[field] or 'none'}")
    if (seconds := report["waitingSeconds"]) is not None:
        print_line(f"{'Waiting for:':{width}}{format_duration(seconds)}")
    if report["start"]:
        print_line(f"{'Start:':{width}}{report['start']['message']}")
    _print_configs(report)
    print_line()
    print_warnings(report["warnings"])
    print_line(f"{'Cause' if report['advice'] else 'State'}: {report['message']}", "bold")
    if report["advice"]:
        print_line(f"What to do: {report['advice']}", "bold")


def _print_node(report: Json) -> None:
    policies = sorted(report["policies"], key=lambda row: not row["matches"])
    if policies:
        rows = [
            (_title(report, p, "name"), "yes" if p["matches"] else "no", p["message"])
            for p in policies
        ]
        print_table(("POLICY", "MATCHES", "WHY"), rows)
    else:
        print_line(
            f"There are no policies in {', '.join(report['namespaces']) or 'any namespace'}."
        )
    _print_configs(report)
    if not report["configs"]:
        print_line()
        print_line(f"No policy or requester wants a launcher on {report['node']}.")
    if report["room"]:
        print_line()
        print_room([report["room"]])
    if kept_out := report["sparesKeptOut"]:
        print_line()
        print_table(
            ("MISSING SPARE OF", "WHY NOT HERE"),
            [
                (_title(report, x, "model") + (" (staged)" if x["staged"] else ""), x["why"])
                for x in kept_out
            ],
        )
    print_warnings(report["warnings"])


def _print_configs(report: Json) -> None:
    for row in report["configs"]:
        print_line()
        summary = (
            "{wanted} wanted (policy {policy}, demand {demand}, {waiting} waiting), "
            "{ready} Ready, {bound} bound"
        ).format_map(row)
        print_line(f"{_title(report, row, 'config')}: {summary}", "bold")
        if row["forPreloading"] > max(row["policy"], row["demand"]):
            print_line(
                f"  Preloading asks for {row['forPreloading']}: a launcher for each requester, "
                "sleeper and load, and some empty ones."
            )
        for reason in row["reasons"]:
            print_line(f"  ! {reason['message']}", "yellow")
        for launcher in row["launchers"]:
            _print_launcher(launcher)


def _print_launcher(launcher: Json) -> None:
    text = launcher["state"] + (f": {launcher['cause']}" if launcher["cause"] else "")
    if launcher["loading"]:
        text += f", {describe_load(launcher['loading'])}"
    if launcher["stagedFrom"]:
        text += f", staged from {launcher['stagedFrom']}"
    elif not launcher["upToDate"]:
        text += ", old template"
    if why := launcher["toBeDeleted"]:
        text += f", to be deleted ({why})"
    print_line(f"  {launcher['name']}  {text}")
    for each in launcher["sleepers"] or ():
        gpus = f" on {', '.join(each['gpus'])}" if each["gpus"] else ""
        reach = f"; out of reach, as {each['outOfReach']}" if each["outOfReach"] else ""
        print_line(f"    {each['model']} sleeps{gpus}, last used {each['lastUsed']}{reach}")


def _title(report: Json, row: Json, field: str) -> str:
    return names.title((row["namespace"], row[field]), report["namespaces"])
