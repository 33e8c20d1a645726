"""Does a preloader's job: loads a model into all of its launchers at once, and reports."""

import asyncio

import aiohttp
import anyio
import msgspec
from msgspec.structs import replace

from controller.model.preload_jobs import Job, Report, Result, Status
from controller.preloader.errors import NodeFault
from controller.preloader.gpus import Memory, read_gpus
from controller.preloader.launchers import Launcher
from controller.preloader.loading import Loading, Timeouts

_REPORT_BYTES = 4096
_MESSAGE_BYTES = 400
_TIMEOUTS = Timeouts()


async def run(job: Job, stop: asyncio.Event, timeouts: Timeouts = _TIMEOUTS) -> Report:
    """Once `stop` is set, it abandons its calls, deletes its unfinished instances and returns."""
    gpus: dict[str, Memory] = {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        launchers = (Launcher(session, each.address, job.model.port) for each in job.launchers)
        loads = [Loading(job, launcher, timeouts) for launcher in launchers]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_at, stop, tasks.cancel_scope)
            try:
                gpus = await _held_gpus(job)
            except NodeFault as error:
                for load in loads:
                    load.result, load.node_fault = Result(Status.FAILED), str(error)
            else:
                await _load_all(job, loads, gpus)
            tasks.cancel_scope.cancel()
        await asyncio.gather(*(load.delete_unfinished() for load in loads))
    return _report(gpus, loads)


async def _cancel_at(stop: asyncio.Event, scope: anyio.CancelScope) -> None:
    await stop.wait()
    scope.cancel()


async def _held_gpus(job: Job) -> dict[str, Memory]:
    if len(gpus := await read_gpus()) != job.gpus:
        raise NodeFault(
            f"the preloader asked for {job.gpus} GPUs, and nvidia-smi lists {len(gpus)}"
        )
    return gpus


async def _load_all(job: Job, loads: list[Loading], gpus: dict[str, Memory]) -> None:
    async with anyio.create_task_group() as tasks:
        for load, assigned in zip(loads, job.assign(list(gpus)), strict=True):
            tasks.start_soon(load.run, {gpu: gpus[gpu] for gpu in assigned})


def _report(gpus: dict[str, Memory], loads: list[Loading]) -> Report:
    """Builds the report. Its messages share what the rest leaves of a termination message."""
    fault = next((load.node_fault for load in loads if load.node_fault), "")
    bare = Report(
        2,
        gpus=tuple(gpus),
        results=tuple(Result(load.result.status) for load in loads),
        node_fault=_plain(fault, _MESSAGE_BYTES),
        gpu_mebibytes=min((each.total for each in gpus.values()), default=0),
        backed_up_mebibytes=max(load.backed_up_mebibytes for load in loads),
        seconds=round(max(load.seconds for load in loads), 1),
    )
    room = max(_REPORT_BYTES - len(msgspec.json.encode(bare)), 0)
    most = min(room // len(loads), _MESSAGE_BYTES)
    results = (Result(load.result.status, _plain(load.result.message, most)) for load in loads)
    return replace(bare, results=tuple(results))


def _plain(text: str, most: int) -> str:
    """Returns one line of printable ASCII, in which each character is one byte of JSON."""
    escaped = " ".join(text.split()).encode("unicode_escape").decode()
    return escaped.replace('"', "'").replace("\\", "/")[:most]
