"""The `demo` command."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack, nullcontext
from pathlib import Path

import anyio
import click
import msgspec
from rich.live import Live

from controller.cli.demo.story import NAMESPACE, Step, Story
from controller.cli.demo.view import View
from controller.cli.errors import Failure
from controller.cli.inspector import Inspector
from controller.launcher.template import build_template, launcher_pod
from controller.model.accelerators import Accelerators
from controller.model.configs import decode_config
from controller.model.fields import Json
from controller.runtime.telemetry.logs import silence_logs
from controller.sandbox.admin import connect, our_crds, read_manifests
from controller.sandbox.binaries import SandboxError, control_plane_folder
from controller.sandbox.binder import Binder
from controller.sandbox.control_plane import ControlPlane, control_plane
from controller.sandbox.kubelet import Kubelet
from controller.sandbox.metrics_api import MetricsApi
from controller.sandbox.processes import Process, free_port
from controller.sandbox.real_binder import RealBinder
from controller.sandbox.vllm import QWEN_7B

_STEP_SECONDS = 60
_START_SECONDS = 1.5
_READING_SECONDS = 1.5
# For the quickstart, which a user can apply to the sandbox that --keep leaves running.
_CONTROLLERS = ("deployment-controller", "replicaset-controller")
_SIZES = {"chat": QWEN_7B, "code": QWEN_7B}


@click.command()
@click.option("--keep", is_flag=True, help="Then keep running until Ctrl-C, for use with kubectl.")
@click.option(
    "--binder",
    "program",
    type=click.Path(
        exists=True, dir_okay=False, executable=True, resolve_path=True, path_type=Path
    ),
    help="FMA's dual-pods-controller, in place of the stand-in. It listens on all interfaces.",
)
def demo(keep: bool, program: Path | None) -> None:
    """Run the controller on a real local control plane with a simulated GPU fleet."""
    silence_logs()
    try:
        finished = asyncio.run(_run(keep, program))
    except* (SandboxError, Failure) as errors:
        raise Failure(str(_first(errors))) from None
    if not finished:
        raise Failure("interrupted; the sandbox is stopped and removed")


def launcher_for(config: Json, node: str) -> Json:
    """The Pod that FMA's binder would build."""
    template = build_template(decode_config(msgspec.json.encode(config)), Accelerators())
    return launcher_pod(template, node, node)


async def _run(keep: bool, program: Path | None) -> bool:
    await control_plane_folder()
    view, finished = View(), False
    with anyio.CancelScope() as scope:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, scope.cancel)
        print("Starting etcd, the API server, the scheduler and the controller manager", flush=True)
        async with AsyncExitStack() as stack:
            plane = await stack.enter_async_context(control_plane(controllers=_CONTROLLERS))
            admin = await stack.enter_async_context(connect(plane.api.kubeconfig(), NAMESPACE))
            tasks = await stack.enter_async_context(anyio.create_task_group())
            stack.callback(tasks.cancel_scope.cancel)
            kubelet = Kubelet(admin.within(""), requester_seconds=0)
            port, hardware = free_port(), kubelet.hardware
            hardware.sizes |= _SIZES
            binder = (
                RealBinder(admin, program, plane.api.kubeconfig("binder"), hardware=hardware)
                if program
                else Binder(admin, launcher_for, creates=False, serves_http=True, hardware=hardware)
            )
            story = Story(admin, binder.starts)
            await admin.install_crds(read_manifests(our_crds()))
            await story.set_the_scene()
            controller = _start_controller(plane, port)
            stack.callback(controller.kill)

            inspector = Inspector(admin.client, (NAMESPACE,), NAMESPACE, {})
            view.fleet = inspector.cluster
            tasks.start_soon(inspector.caches.run)
            tasks.start_soon(kubelet.run)
            tasks.start_soon(binder.run)
            await _tell(story, view, controller, kubelet)
            finished = True
            if keep:
                await story.free_the_gpus()
                kubelet.start_seconds = 0
                metrics = MetricsApi(hardware).serving(plane, admin.within("kube-system"))
                await stack.enter_async_context(metrics)
                _print_directions(plane, port, controller.log)
                await anyio.sleep_forever()
    if finished:
        print("All checks passed. The sandbox is stopped and removed.")
    return finished


def _start_controller(plane: ControlPlane, port: int) -> Process:
    flags = (
        f"--kubeconfig={plane.api.kubeconfig('populator')}",
        f"--namespace={NAMESPACE}",
        "--metrics-host=127.0.0.1",
        f"--metrics-port={port}",
        "--debug-port=0",
        "--preloader-image=launcher-populator",
        # Minutes by default, which would make for a long story.
        "--demand-grace=1s",
        "--min-ready=1s",
    )
    # With -P, a folder named "controller" or "cache" in the current one cannot shadow ours.
    return Process(
        [sys.executable, "-P", "-m", "controller", *flags], plane.folder / "populator.log"
    )


async def _tell(story: Story, view: View, controller: Process, kubelet: Kubelet) -> None:
    watched = view.console.is_terminal
    # Drawn from the event loop, as the fleet must not be read from another thread.
    with Live(view, console=view.console, auto_refresh=False) if watched else nullcontext() as live:
        async with anyio.create_task_group() as drawing:
            if live:
                drawing.start_soon(_redraw, live)
            for number, step in enumerate(story.steps, start=1):
                view.say(f"{number}. {step.title}", "bold")
                # Launchers boot slowly for a viewer, and for the last step's check of cold starts.
                kubelet.start_seconds = _START_SECONDS if watched or step is story.steps[-1] else 0
                with anyio.move_on_after(_STEP_SECONDS) as waiting:
                    await step.act()
                    while not await story.has_happened(step) and controller.exit_code is None:
                        await anyio.sleep(0.2)
                if waiting.cancelled_caught or controller.exit_code is not None:
                    raise SandboxError(_failure(step, controller))
                await anyio.sleep(0.2)
                view.step_done(step.outcome)
                await anyio.sleep(_READING_SECONDS if watched else 0)
            drawing.cancel_scope.cancel()


async def _redraw(live: Live) -> None:
    while True:
        live.refresh()
        await anyio.sleep(0.1)


def _failure(step: Step, controller: Process) -> str:
    return (
        f"this did not come true: {step.outcome}. The controller's log:\n{controller.last_lines()}"
    )


def _print_directions(plane: ControlPlane, port: int, log: Path) -> None:
    programs = dict.fromkeys((Path(sys.executable).parent, plane.programs))
    print(
        "\nThe sandbox is still running; Ctrl-C stops and removes it. In another terminal:\n\n"
        f"  export KUBECONFIG={plane.api.kubeconfig(namespace=NAMESPACE)}\n"
        f'  export PATH="{":".join(map(str, programs))}:$PATH"\n'
        "  kubectl get lpp,lcfg,pods\n"
        "  launcher-populator explain cpu-1\n"
        "  launcher-populator models\n"
        f"  curl http://127.0.0.1:{port}/metrics\n"
        f"  tail -f {log}\n",
        flush=True,
    )


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
