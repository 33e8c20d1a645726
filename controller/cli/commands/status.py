"""The `status` command."""

import asyncio
from collections.abc import Sequence
from typing import Any

import click

from controller.cli.errors import Failure
from controller.cli.flags import Flag, duration, with_flags
from controller.cli.model_tables import gibibytes, print_room, print_sizes_and_spares
from controller.cli.output import (
    counted,
    output_option,
    print_json,
    print_line,
    print_table,
    print_warnings,
    some,
)
from controller.cli.reports.pool import COUNTS
from controller.cli.shared_flags import INSPECTING
from controller.cli.waiting import await_pool
from controller.model.duration import format_duration
from controller.model.fields import Json
from controller.model.names import title
from controller.reporting.rollouts import NODE_STATES

_TIMEOUT = Flag("timeout", duration(0), "How long --wait waits.", 300.0)
_HEADERS = ("NODES", "WANTED", "READY", "BOUND", "UP-TO-DATE", "DEMAND", "SHORT")


@with_flags(INSPECTING)
@click.command(params=[_TIMEOUT.option(from_environment=False)])
@click.option("--wait", is_flag=True, help="Exit 0 once the launchers and the spares are there.")
@output_option
def status(wait: bool, timeout: float, output: str, **values: Any) -> None:
    """Show the pool, what is short, and which requesters wait and why."""
    report, failure = asyncio.run(await_pool(values, timeout if wait else 0))
    (print_json if output == "json" else _print)(report)
    if wait and failure:
        raise Failure(failure)


def _print(report: Json) -> None:
    def name(row: Json, field: str = "config") -> str:
        return title((row["namespace"], row[field]), report["namespaces"])

    pools = sorted(report["pools"], key=lambda row: not row["short"])
    _section(
        ("CONFIG", *_HEADERS, "NODE TYPE"),
        [(name(row), *(row[count] for count in COUNTS), row["nodeType"]) for row in pools],
    )
    for header, field in (("SHORT", "shortages"), ("HELD BACK", "heldBack")):
        rows = [(name(row), some(row["nodes"]), row["message"]) for row in report[field]]
        _section((header, "ON", "WHY"), rows)
    _section(
        ("ROLLOUT", "PHASE", "READY", "NODES", "WHY"),
        [_rollout(name(row), row) for row in report["rollouts"]],
    )
    if report["room"]:
        print_room(report["room"])
        print_line()
    if report["models"]:
        print_sizes_and_spares(report["models"], report["namespaces"])
        print_line()
    _section(
        ("WAITING", "FOR", "ON", "WHY", "WHAT TO DO"),
        [
            (
                name(x, "requester"),
                format_duration(x["waitingSeconds"]),
                x["node"] or "-",
                x["message"],
                x["advice"],
            )
            for x in report["waiting"]
        ],
    )
    for error in report["errors"]:
        print_line(f"Error: {error}", "red")
    print_warnings(report["warnings"])
    if suspect := [name(row, "policy") for row in report["suspect"]]:
        print_line(f"Suspect policies, which have a count but yield no launcher: {some(suspect)}")
    for version in sorted({row["version"] for row in report["fmaVersions"]}):
        namespaces = [x["namespace"] for x in report["fmaVersions"] if x["version"] == version]
        print_line(f"Launchers in {some(namespaces)} get the hashes of FMA {version}.")
    print_line(_summary(report))


def _section(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_table(headers, rows)
        print_line()


def _rollout(config: str, row: Json) -> tuple[str, ...]:
    nodes = (f"{row[f'{x}Nodes']} {x}" for x in NODE_STATES if row[f"{x}Nodes"])
    return (
        f"{config} (from {row['nextConfig']})" if row["nextConfig"] else config,
        row["phase"],
        f"{row['ready']}/{row['wanted']}",
        ", ".join(nodes),
        "; ".join(row["problems"]) or row["loading"],
    )


def _summary(report: Json) -> str:
    wanted, short, cordoned, preloading = (
        sum(row[count] for row in report["pools"])
        for count in ("wanted", "short", "shortOnCordoned", "preloading")
    )
    if wanted:
        text = f"{wanted - short - preloading} of {counted(wanted, 'wanted launcher')} Ready."
    else:
        text = f"No launchers are wanted in {', '.join(report['namespaces']) or 'any namespace'}."
    if preloading:
        text += f" {preloading} more are being loaded, or are starting for preloading."
    if unplaced := sum(row["unplaced"] for row in report["totalsNotPlaced"]):
        text += f" No node has room for {unplaced} more, which a total asks for."
    if cordoned:
        text += f" Cordoned nodes lack {cordoned}, which --wait does not wait for."
    if spares := report["spares"]:
        available, asked = (sum(each[count] for each in spares) for count in ("held", "wanted"))
        text += f" {available} of {counted(asked, 'spare')} available."
    if gpus := report["preloaderGpus"]:
        text += f" Preloaders use {counted(gpus, 'GPU')}."
    if asleep := sum(row["sleepMemoryBytes"] for row in report["pools"]):
        text += f" Sleepers take {gibibytes(asleep)} of host memory."
    if stranded := sum(row["reason"] == "LauncherStranded" for row in report["waiting"]):
        text += f" {counted(stranded, 'launcher')} stranded, and of no use."
    if waiting := len(report["waiting"]) - stranded:
        text += f" {counted(waiting, 'requester')} waiting; `explain pod/NAME` says more."
    return text
