"""The `status` command."""

import asyncio
import time
from collections import defaultdict
from typing import Any

import anyio
import click

from controller.cli.cautions import cautions
from controller.cli.errors import Failure
from controller.cli.flags import Flag, duration, with_flags
from controller.cli.output import counted, output_option, print_json, print_line, print_table, some
from controller.cli.shared_flags import CONNECTION, DECISIONS, TEMPLATES
from controller.cli.survey import Survey, surveying
from controller.model.duration import format_duration
from controller.model.fields import Json
from controller.planning.totals import Total

_TIMEOUT = Flag("timeout", duration(0), "How long --wait waits.", 300.0)
_COUNTS = ("nodes", "wanted", "ready", "bound", "upToDate", "demand", "short")


@with_flags(CONNECTION, TEMPLATES, DECISIONS)
@click.command(params=[_TIMEOUT.option(from_environment=False)])
@click.option("--wait", is_flag=True, help="Exit 0 once all wanted launchers are Ready.")
@output_option
def status(wait: bool, timeout: float, output: str, **values: Any) -> None:
    """Show the pool by config and node type, and what is short and why."""
    report = asyncio.run(_inquire(values, timeout if wait else 0))
    (print_json if output == "json" else _print)(report)
    if wait and not report["ready"]:
        raise Failure(f"the pool is not ready after {format_duration(timeout)}")


async def _inquire(values: dict[str, Any], patience: float) -> Json:
    async with surveying(values) as survey:
        if patience > 0:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(survey.caches.run)
                with anyio.move_on_after(patience):
                    await _until_ready(survey)
                tasks.cancel_scope.cancel()
            await survey.infer_trials()
        warnings = [await survey.read_holds(), *await cautions(survey)]
    stale = [i.problem.advice(i.scope.resource) for i in survey.caches.required if i.problem]
    return _report(survey, sorted(set(stale)), list(filter(None, warnings)))


async def _until_ready(survey: Survey) -> None:
    while True:
        started = time.monotonic()
        if all(map(survey.caches.usable, survey.namespaces)) and _report(survey, [], [])["ready"]:
            return
        # Most of the time goes to the watches, however large the fleet.
        await anyio.sleep(max(0.2, 3 * (time.monotonic() - started)))


def _report(survey: Survey, problems: list[str], warnings: list[str]) -> Json:
    fleet = survey.fleet
    pools: dict[tuple[str, str, str], Total] = defaultdict(Total)
    shortages: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for key in sorted(fleet.keys()):
        _, outcome = survey.assess(key)
        tally = outcome.tally
        pools[key.namespace, key.config, fleet.types.describe(key.node)].add(tally)
        if tally.ready < tally.wanted:
            for reason in outcome.reasons:
                shortages[key.namespace, key.config, reason.code, reason.text].append(key.node)

    errors = [*survey.policy_errors(), *problems]
    return {
        "ready": not errors and not any(total.short for total in pools.values()),
        "namespaces": [name for name in survey.namespaces if name],
        "pools": [
            {"namespace": namespace, "config": config, "nodeType": node_type}
            | dict(zip(_COUNTS, _counts(total), strict=True))
            for (namespace, config, node_type), total in sorted(pools.items())
        ],
        "shortages": [
            {"namespace": namespace, "config": config, "reason": code, "message": text, "nodes": on}
            for (namespace, config, code, text), on in sorted(shortages.items())
        ],
        "errors": errors,
        "warnings": warnings,
    }


def _counts(t: Total) -> tuple[int, ...]:
    return t.nodes, t.wanted, t.ready, t.bound, t.up_to_date, t.demand, t.short


def _print(report: Json) -> None:
    def config(row: Json) -> str:
        alone = len(report["namespaces"]) == 1
        return str(row["config"]) if alone else f"{row['namespace']}/{row['config']}"

    pools = sorted(report["pools"], key=lambda row: not row["short"])
    if pools:
        print_table(
            (
                "CONFIG",
                "NODES",
                "WANTED",
                "READY",
                "BOUND",
                "UP-TO-DATE",
                "DEMAND",
                "SHORT",
                "NODE TYPE",
            ),
            [(config(row), *(row[count] for count in _COUNTS), row["nodeType"]) for row in pools],
        )
        print_line()
    if shortages := report["shortages"]:
        rows = [(config(row), some(row["nodes"]), row["message"]) for row in shortages]
        print_table(("SHORT", "ON", "WHY"), rows)
        print_line()
    for error in report["errors"]:
        print_line(f"Error: {error}", "red")
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}", "yellow")
    wanted, short = (sum(row[count] for row in pools) for count in ("wanted", "short"))
    if wanted:
        print_line(f"{wanted - short} of {counted(wanted, 'wanted launcher')} Ready.")
    else:
        print_line(
            f"No launchers are wanted in {', '.join(report['namespaces']) or 'any namespace'}."
        )
