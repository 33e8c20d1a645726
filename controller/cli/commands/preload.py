"""The `preload` command, which a preloader Pod runs."""

import os
import signal
from pathlib import Path
from threading import Event

import click
import msgspec

from controller.cli.errors import BadInput
from controller.model.preloads import JOB_VARIABLE, Job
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
    stop = Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    try:
        job = msgspec.json.decode(os.environ.get(JOB_VARIABLE, ""), type=Job)
    except msgspec.DecodeError as error:
        raise BadInput(f"{JOB_VARIABLE} is not a job of this release: {error}") from None
    # It exits with 0 whatever became of the loads. Only after a crash must it run again.
    report.write_bytes(text := msgspec.json.encode(run(job, stop)))
    click.echo(text)
