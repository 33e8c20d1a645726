"""The `preload` command, which a preloader Pod runs."""

import asyncio
import os
import signal
from pathlib import Path

import click
import msgspec

from controller.cli.errors import BadInput
from controller.model.preload_jobs import Job, Report
from controller.model.preloads import JOB_VARIABLE
from controller.preloader.program import run


@click.command()
@click.option(
    "--report",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The Pod's termination message.",
)
def preload(report: Path) -> None:
    """Do the job in $PRELOAD_JOB. The controller starts this in a Pod that holds the GPUs."""
    try:
        job = msgspec.json.decode(os.environ.get(JOB_VARIABLE, ""), type=Job)
    except msgspec.DecodeError as error:
        raise BadInput(f"{JOB_VARIABLE} is not a job of this release: {error}") from None
    # It exits with 0 whatever became of the loads. Only after a crash must it run again.
    report.write_bytes(text := msgspec.json.encode(asyncio.run(_run_until_signal(job))))
    click.echo(text)


async def _run_until_signal(job: Job) -> Report:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return await run(job, stop)
