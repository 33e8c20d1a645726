"""The program in a preloader Pod, against the stand-in launchers on loopback."""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack
from uuid import uuid4

import msgspec
import pytest

from controller.model.preload_jobs import HiddenLauncher, Job, Report, Status
from controller.model.preloads import JOB_VARIABLE, ModelSpec
from controller.preloader.gpus import was_freed
from controller.preloader.loading import Timeouts
from controller.preloader.logs import backed_up_mebibytes, cause_of_failure
from controller.preloader.program import run
from controller.sandbox import objects, vllm
from controller.sandbox.instances import Instance
from controller.sandbox.kubelet import started_status
from controller.sandbox.launchers import Launchers
from controller.sandbox.nvidia_smi import NvidiaSmi
from controller.sandbox.processes import Process
from tests.support.waiting import background, eventually

FOREVER = 3600
PORT = 8005
SLEEPS = "--enable-sleep-mode"
PATIENT = Timeouts(network=30, errors=30, load=30)


class Node(Launchers):
    """The launchers of one node, with no API server."""

    def __init__(self, folder):
        super().__init__(None, serves_http=True)
        self.folder, self.stop = folder, asyncio.Event()
        self.hardware.gpu_mebibytes["n1"] = 81559
        self.hardware.sizes["chat"] = vllm.QWEN_7B

    def launcher(self, limit="48Gi"):
        server = {"name": objects.SERVER, "image": objects.IMAGE}
        server["resources"] = {"limits": {"memory": limit}}
        uid = str(uuid4())
        labels = {objects.FMA + "launcher-config-name": "vllm"}
        pod = {"metadata": {"name": uid, "uid": uid, "labels": labels}}
        pod["spec"] = {"nodeName": "n1", "containers": [server]}
        self.pods[uid] = pod | {"status": started_status(pod)}
        self.notice(None, self.pods[uid])
        return HiddenLauncher(uid, self.pods[uid]["status"]["podIP"])

    def job(self, launchers=1, *, gpus=1, each=1, options=SLEEPS, env=None, limit="48Gi", skip=()):
        self.gpus = [objects.gpu_uuid("n1", index) for index in range(gpus)]
        NvidiaSmi(self.folder, self.hardware, "n1", self.gpus)
        model = ModelSpec("chat", "d", "port: 8005\n", f"{options} --port {PORT}", PORT, env or {})
        hidden = tuple(self.launcher(limit) for _ in range(launchers))
        skipped = tuple(self.gpus[index] for index in skip)
        return Job(2, "preloader-1", "n1", "vllm", "h", model, gpus, each, hidden, skip=skipped)

    def start(self, job, **timeouts):
        return asyncio.create_task(run(job, self.stop, PATIENT._replace(**timeouts)))

    def add_sleeper(self, uid):
        options = f"{SLEEPS} --gpu-memory-utilization 0.1"
        self.load(
            uid, Instance("other", 8006, model="other", gpus=(self.gpus[0],), options=options)
        )
        self.sleep(uid, "other")

    def states(self):
        return [each.state for held in self.instances.values() for each in held]


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    node = Node(tmp_path)
    async with background(node.api.run()):
        yield node


def statuses(report):
    return [each.status for each in report.results]


def failure(report):
    assert (statuses(report), report.node_fault) == ([Status.FAILED], "")
    return report.results[0].message


async def test_it_loads_into_all_launchers_together_and_reports_the_figures(node):
    node.load_seconds = FOREVER
    job = node.job(3, gpus=5, each=2, skip=[1])
    running = node.start(job)
    await eventually(node.states, ["loading", "loading"])
    for uid, instance in node.awake():
        node.set_state(uid, instance.id, "awake")
    report = await running
    assert statuses(report) == [Status.LOADED, Status.LOADED, Status.SKIPPED]
    first, _, *others = node.gpus
    expected = [[(first, others[0])], [tuple(others[1:])], []]
    assert [[x.gpus for x in node.instances[each.uid]] for each in job.launchers] == expected
    assert all(each.id == job.model.instance_id(each.gpus) for each in node.api.created)
    assert node.states() == ["asleep", "asleep"]
    assert (report.gpus, report.gpu_mebibytes) == (tuple(node.gpus), 81559)
    assert report.backed_up_mebibytes == round(14.94 * 1024)
    assert report.seconds > 0


async def test_it_leaves_a_launcher_that_holds_a_strangers_instance(node):
    job = node.job()
    node.add_sleeper(job.launchers[0].uid)
    assert statuses(await node.start(job)) == [Status.SKIPPED]
    assert (node.api.created, node.states()) == ([], ["asleep"])


@pytest.mark.parametrize("state", ["awake", "asleep"])
@pytest.mark.parametrize(("options", "status"), [(SLEEPS, Status.LOADED), ("", Status.FAILED)])
async def test_it_goes_on_with_its_instance_after_a_crash(node, state, options, status):
    job = node.job(options=f"{options} --gpu-memory-utilization 0.5")
    for _ in range(3):
        node.add_sleeper(node.launcher().uid)
    node.load_seconds = FOREVER
    async with background(run(job, node.stop)):
        ((uid, instance),) = await eventually(node.awake)
    node.set_state(uid, instance.id, state)
    report = await node.start(job)
    assert (statuses(report), len(node.api.created), report.seconds) == ([status], 1, 0)


async def test_a_stop_just_after_a_crash_still_deletes_the_instance(node):
    node.load_seconds = FOREVER
    job = node.job()
    async with background(run(job, node.stop)):
        await eventually(node.awake)
    node.stop.set()
    assert (statuses(await node.start(job)), node.states()) == ([Status.SKIPPED], [])


async def test_sigterm_deletes_the_instance_without_waiting_for_its_sleep(node, tmp_path):
    node.sleep_seconds = FOREVER
    job, report = node.job(), tmp_path / "report"
    # A call to sleep an instance that its launcher is bound for is the one that leaves a record.
    notes = {objects.FMA + "instance-id": job.model.instance_id(node.gpus)}
    node.pods[job.launchers[0].uid]["metadata"]["annotations"] = notes
    command = [sys.executable, "-m", "controller", "preload", f"--report={report}"]
    process = Process(command, tmp_path / "log", {JOB_VARIABLE: msgspec.json.encode(job).decode()})
    try:
        await eventually(lambda: node.api.harmed)
        process.signal(signal.SIGTERM)
        await eventually(lambda: process.exit_code, 0)
    finally:
        process.kill()
    assert statuses(msgspec.json.decode(report.read_bytes(), type=Report)) == [Status.SKIPPED]
    assert node.states() == []


async def test_a_stop_keeps_finished_sleepers_and_takes_a_deleted_launcher_for_gone(node):
    node.load_seconds = FOREVER
    running = node.start(node.job(2, gpus=2), errors=FOREVER)
    await eventually(node.states, ["loading", "loading"])
    (first, instance), (second, _) = node.awake()
    node.set_state(first, instance.id, "awake")
    await eventually(node.states, ["asleep", "loading"])
    # Nothing outside shows when a load has its result, but its task ends then.
    await eventually(lambda: sum("Loading.run" in repr(x) for x in asyncio.all_tasks()), 1)
    node.notice(node.pods.pop(second), None)
    node.stop.set()
    assert statuses(await running) == [Status.LOADED, Status.SKIPPED]
    assert node.states() == ["asleep"]


async def test_it_waits_for_a_late_network_and_names_one_that_never_comes(node):
    node.api.set_reachable(False)
    job = node.job()
    patient = node.start(job)
    report = await node.start(job, network=0.3)
    assert statuses(report) == [Status.FAILED]
    assert "out of reach" in report.node_fault
    node.api.set_reachable(True)
    assert statuses(await patient) == [Status.LOADED]


async def test_a_models_port_that_drops_connections_is_named(node, monkeypatch):
    monkeypatch.setattr("controller.preloader.launchers._CONNECT_TIMEOUT", 0.5)
    node.load_seconds = FOREVER
    job = node.job()
    address = job.launchers[0].address, PORT
    with ExitStack() as stack:
        # Linux drops new connections to a socket whose backlog is full.
        stack.enter_context(socket.create_server(address, backlog=0))
        stack.enter_context(socket.create_connection(address))
        assert "network policies" in failure(await node.start(job, errors=0.1))


@pytest.mark.parametrize(("options", "status"), [(SLEEPS, Status.LOADED), ("", Status.FAILED)])
async def test_a_sleep_must_free_the_gpu_that_other_sleepers_share(node, options, status):
    job = node.job(options=f"{options} --gpu-memory-utilization 0.1")
    for _ in range(25):
        node.add_sleeper(node.launcher().uid)
    (result,) = (await node.start(job)).results
    assert result.status is status
    assert (SLEEPS in result.message) == (status is Status.FAILED)
    assert len(node.instances[job.launchers[0].uid]) == (status is Status.LOADED)


@pytest.mark.parametrize(
    ("before", "awake", "asleep", "expected"),
    [
        (0, 75875, 1921, True),
        (0, 75875, 73000, False),
        (75875, 75875, 75875, False),
        (75875, 75875, 9000, True),
        (0, 0, 0, True),
    ],
)
def test_what_counts_as_freed(before, awake, asleep, expected):
    assert was_freed(before, awake, asleep) is expected


async def test_a_server_without_the_sleep_api_fails_at_once(node):
    report = await node.start(node.job(env={"VLLM_SERVER_DEV_MODE": "0"}), errors=FOREVER)
    assert "VLLM_SERVER_DEV_MODE" in failure(report)
    assert node.states() == []


@pytest.mark.parametrize(
    ("fault", "words"), [("hidden_gpus", "runtime class"), ("broken_nvidia_smi", "NVML")]
)
async def test_a_fault_of_the_node_is_not_the_models(node, fault, words):
    getattr(node.hardware, fault).add("n1")
    report = await node.start(node.job())
    assert statuses(report) == [Status.FAILED]
    assert words in report.node_fault


async def test_a_missing_nvidia_smi_or_gpu_is_a_fault_of_the_node(node):
    job = node.job()
    assert "lists 1" in (await node.start(msgspec.structs.replace(job, gpus=2))).node_fault
    os.remove(node.folder / "nvidia-smi")
    assert "nvidia-smi cannot run" in (await node.start(job)).node_fault


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crashing", "torch.OutOfMemoryError: CUDA out of memory"),
        (
            "misconfigured",
            "1 validation error for ModelConfig: Value error, max_model_len is too large",
        ),
    ],
)
async def test_a_failure_of_vllm_is_reported_by_its_cause(node, fault, cause):
    getattr(node, fault).add("chat")
    assert failure(await node.start(node.job())) == f"vLLM stopped: {cause}"
    assert node.states() == []


async def test_a_launcher_that_runs_out_of_memory_fails_the_load_and_not_the_node(node):
    began = time.monotonic()
    report = await node.start(node.job(limit="16Gi"), errors=1)
    assert time.monotonic() - began >= 1, "the kubelet's status needs time to arrive first"
    assert "out of memory" in failure(report)
    assert [each.kind for each in node.hardware.failures] == ["OOMKilled"]


async def test_a_load_that_hangs_is_given_up_and_deleted(node):
    node.load_seconds = FOREVER
    assert "did not load" in failure(await node.start(node.job(), load=0.5))
    assert node.states() == []


async def test_the_size_is_found_at_the_end_of_a_long_log(node):
    node.load_seconds = FOREVER
    running = node.start(node.job())
    ((uid, instance),) = await eventually(node.awake)
    node.set_state(uid, instance.id, "awake", "Loading a shard\n" * 200_000)
    assert (await running).backed_up_mebibytes == round(14.94 * 1024)


async def test_a_log_in_another_form_costs_only_the_figure(node):
    node.hardware.sizes.clear()
    report = await node.start(node.job())
    assert (statuses(report), report.backed_up_mebibytes) == ([Status.LOADED], 0)
    assert backed_up_mebibytes("9" * 400 + " GiB is backed up in CPU") == 0


async def test_the_largest_report_fits_a_termination_message(node):
    node.load_seconds = FOREVER
    running = node.start(node.job(16, gpus=64, each=4))
    await eventually(node.states, ["loading"] * 16)
    for uid, instance in node.awake():
        node.set_state(uid, instance.id, "stopped", vllm.failure_log('OSError: "é\\\x07' * 300))
    report = await running
    assert len(msgspec.json.encode(report)) <= 4096
    assert all("OSError" in each.message for each in report.results)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("", "its log is empty"),
        ("Loading\nKilled\n", "Killed"),
        ("launcher.py: error: unrecognized arguments: --x\nbye", "launcher.py: error: unrec"),
        (
            "ImportError: harmless\n\x1b[0;36m(Worker pid=3)\x1b[0;0m OSError: full\nbye",
            "OSError: full",
        ),
    ],
)
def test_the_cause_in_other_logs(log, cause):
    assert cause_of_failure(log).startswith(cause)
