"""Reads version 1 of a preloader's job and report, so that an upgrade in mid-load loses nothing."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from controller.model import preload_jobs
from controller.model.preload_jobs import HiddenLauncher, Status
from controller.model.preloads import MOST_LOADS, Gpus, ModelSpec

_NO_MODEL = ModelSpec("", "", "", "", 0)


class Load(Struct, frozen=True):
    model: ModelSpec
    launcher: str
    address: str
    gpus: Gpus


class Job(Struct, frozen=True):
    version: Literal[1]
    name: str
    node: str
    config: str
    gpus: Annotated[int, Meta(ge=0, le=1024)]
    loads: Annotated[tuple[Load, ...], Meta(max_length=MOST_LOADS)] = ()
    template_hash: str = ""
    expected: Gpus = ()

    def upgraded(self) -> preload_jobs.Job:
        """Returns the job as version 2. One without loads has no launchers, and gets stopped."""
        return preload_jobs.Job(
            2,
            self.name,
            self.node,
            self.config,
            self.template_hash,
            self.loads[0].model if self.loads else _NO_MODEL,
            self.gpus,
            max([1, *(len(each.gpus) for each in self.loads)]),
            tuple(HiddenLauncher(each.launcher, each.address) for each in self.loads),
            self.expected,
        )


class Report(Struct, frozen=True):
    version: Literal[1]
    gpus: Gpus = ()
    results: tuple[tuple[Literal["loaded", "skipped", "failed"], str], ...] = ()
    """The status `left` said that an instance may be awake. Such a report counts as none."""
    error: str = ""

    def upgraded(self) -> preload_jobs.Report:
        results = (preload_jobs.Result(Status(status), text) for status, text in self.results)
        return preload_jobs.Report(2, self.gpus, tuple(results), self.error)
