"""The `rollout status` and `rollout promote` commands."""

import asyncio
import time
from collections.abc import Callable
from difflib import unified_diff
from typing import Any

import anyio
import click

from controller.cli import promotion
from controller.cli.errors import Failure, warn
from controller.cli.flags import CommandWithArguments, Flag, duration, with_flags
from controller.cli.inspector import Inspector, inspecting
from controller.cli.output import counted, output_option, print_json, print_line, print_table
from controller.cli.shared_flags import INSPECTING
from controller.cli.yaml_output import as_yaml
from controller.model.duration import format_duration
from controller.model.fields import Json
from controller.model.names import Ref
from controller.planning.plans import Progress
from controller.reporting.rollouts import NODE_STATES, by_hardware

_TIMEOUT = Flag("timeout", duration(0), "How long --wait waits.", 1800.0)
_MOST_TELLING_FIRST = (Progress.HALTED, Progress.WAITING, Progress.BOOTING)


@click.group()
def rollout() -> None:
    """Follow a staging or rollout, or promote a staged template."""


@with_flags(INSPECTING)
@rollout.command(cls=CommandWithArguments, params=[_TIMEOUT.option(from_environment=False)])
@click.argument("config")
@click.option(
    "--wait", is_flag=True, help="Exit 0 once the rollout is complete, and 1 on a timeout."
)
@output_option
def status(config: str, wait: bool, timeout: float, output: str, **values: Any) -> None:
    """Show a staging or rollout by kind of hardware. Exit 1 if it is halted.

    CONFIG is the live LauncherConfig or its next one.
    """
    on_change = _print if output == "table" else lambda _: None
    report = asyncio.run(_follow(config, values, timeout if wait else 0, on_change))
    if output == "json":
        print_json(report)
    what = f"the {'staging' if report['staged'] else 'rollout'} of {report['config']}"
    if report["problems"]:
        raise Failure(f"{what} is halted: " + "\n".join(report["problems"]))
    if wait and not report["complete"]:
        why = f": {report['loading']}" if report["loading"] else ""
        raise Failure(f"{what} is not complete after {format_duration(timeout)}{why}")


@with_flags(INSPECTING)
@rollout.command(cls=CommandWithArguments)
@click.argument("config")
@click.option("--force", is_flag=True, help="Promote even if the staging is incomplete or halted.")
@click.option("--dry-run", is_flag=True, help="Show the edit, and have the API server check it.")
def promote(config: str, force: bool, dry_run: bool, **values: Any) -> None:
    """Copy the next config's template to the live one. This is the only command that writes.

    CONFIG is the live LauncherConfig or its next one.
    """
    asyncio.run(_promote(config, values, force=force, dry_run=dry_run))


def _live_config(inspector: Inspector, name: str) -> Ref:
    cluster = inspector.cluster
    named = inspector.find("LauncherConfig", name, cluster.revisions)
    live = cluster.templates.live_of(named)
    if live not in cluster.revisions or cluster.configs[live].options.is_next:
        raise Failure(f"{name} stages nothing: {cluster.revisions[named].error}")
    return live


async def _follow(
    name: str, values: dict[str, Any], patience: float, on_change: Callable[[Json], None]
) -> Json:
    async with inspecting(values) as inspector:
        live = _live_config(inspector, name)
        if inspector.leader.problem:
            warn(inspector.leader.problem)
        first = report = _report(inspector, live)
        on_change(report)
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.deadline = anyio.current_time() + patience
            if patience:
                tasks.start_soon(inspector.caches.run)
            spent = 0.0
            while not (report["complete"] or report["problems"]):
                # Most of the time goes to the watches, however large the cluster.
                await anyio.sleep(max(0.5, 3 * spent))
                started = time.monotonic()
                await inspector.reread_leader()
                await inspector.start()
                if not inspector.is_whole():
                    continue
                if live not in inspector.cluster.revisions:
                    report = report | {"phase": "Halted", "problems": ["the config was deleted"]}
                else:
                    earlier, report = report, _unless_abandoned(first, _report(inspector, live))
                    if report != earlier:
                        on_change(report)
                spent = time.monotonic() - started
            tasks.cancel_scope.cancel()
    for informer in inspector.caches.required:
        if informer.problem:
            warn(informer.problem.advice(informer.scope.resource))
    return report


def _unless_abandoned(first: Json, report: Json) -> Json:
    """Reports a staging that was withdrawn as halted, so that `--wait` does not succeed."""
    if first["staged"] and not report["staged"] and first["hash"] != report["hash"]:
        why = report["problems"] or [f"{first['template']} no longer stages its template"]
        return report | {"phase": "Halted", "complete": False, "staged": True, "problems": why}
    return report


def _report(inspector: Inspector, live: Ref) -> Json:
    cluster, decisions = inspector.cluster, inspector.decide()
    state = promotion.gate_state(inspector, live)
    kinds = by_hardware(cluster, live, decisions, staged=state.staged)
    return {
        "namespace": live[0],
        "config": live[1],
        "template": state.config[1],
        "hash": cluster.revisions[state.config].hash,
        "staged": state.staged,
        "complete": state.complete,
        **state.counts(),
        "hardware": [
            {"kind": name, "wanted": kind.wanted, "ready": kind.ready}
            | {f"{each}Nodes": kind.nodes[each] for each in NODE_STATES}
            | {"reason": next(filter(None, map(kind.reasons.get, _MOST_TELLING_FIRST)), "")}
            for name, kind in kinds.items()
        ],
        "problems": state.problems,
        "loading": state.loading,
    }


def _print(report: Json) -> None:
    launchers = counted(report["wanted"], "launcher")
    print_line(
        f"{report['phase']}: {report['ready']} of {launchers} of {report['template']} Ready.",
        "bold",
    )
    if report["hardware"]:
        print_table(
            ("HARDWARE", *(f"{each.upper()} NODES" for each in NODE_STATES), "LAUNCHERS", "WHY"),
            [
                (
                    kind["kind"],
                    *(kind[f"{each}Nodes"] for each in NODE_STATES),
                    f"{kind['ready']}/{kind['wanted']}",
                    kind["reason"],
                )
                for kind in report["hardware"]
            ],
        )
    if report["loading"]:
        print_line(f"Waiting for the staged spares: {report['loading']}.")
    print_line()


async def _promote(name: str, values: dict[str, Any], *, force: bool, dry_run: bool) -> None:
    async with inspecting(values) as inspector:
        prepared = promotion.prepare(inspector, _live_config(inspector, name), force=force)
        live, source = (inspector.title(*x.meta.ref) for x in (prepared.live, prepared.next))
        if prepared.is_done:
            print_line(f"{live} has the template of {source} already.")
            return
        warnings = await promotion.promote(inspector.client, prepared, dry_run=dry_run)
    for warning in (*prepared.warnings, *warnings):
        warn(warning)
    if dry_run:
        old, new = (as_yaml(x.pod_template).splitlines() for x in (prepared.live, prepared.next))
        for line in unified_diff(old, new, live, source, lineterm=""):
            print_line(line)
        print_line(f"{live} would get the template of {source} (dry run).")
    else:
        print_line(f"{live} now has the template of {source}, which can be deleted.")
