"""What `simulate` makes of exported objects, and what it recommends."""

import base64
import json

import pytest
import yaml
from click.testing import CliRunner

from controller.cli.main import main
from controller.cli.yaml_output import as_yaml
from controller.model import names
from controller.model.nodes import Toleration
from controller.model.placements import Placement
from controller.model.server_configs import decode_server_config
from controller.runtime.leader.history_store import LABELS
from controller.sandbox import objects
from controller.simulation import runner, sizing
from controller.simulation.run import Simulation
from controller.simulation.setups import with_memory_limit
from controller.state import saved
from controller.state.model_facts import ModelFacts
from controller.state.saved_models import _Preloading
from controller.state.usage import Usage
from tests.support import scenarios
from tests.support.scenarios import scenario
from tests.unit import builders

GIB = 2**30
ROOMY = "--enable-sleep-mode --gpu-memory-utilization 0.8"
TAINT = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
TOLERANT = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
IN_TURN = [(1000 * at, name, 60) for at, name in enumerate("abab")]
TOGETHER = [(0, "a", 600), (300, "b", 600)]


def config(instances=2, limit="128Gi", annotations=None, **spec):
    item = objects.config("c", annotations=annotations, max_instances=instances)
    item["spec"]["podTemplate"]["spec"] |= spec
    resources = {"requests": {"memory": "1Gi"}, "limits": {"memory": limit}} if limit else {}
    item["spec"]["podTemplate"]["spec"]["containers"][0]["resources"] = resources
    return item


def model(name, options=ROOMY, annotations=None):
    item = objects.server_config(name, "c", 8000 + ord(name), f"--model {name} {options}")
    item["metadata"]["annotations"] = annotations or {}
    return item


def node(name="n", gpus=1, labels=None, memory="512Gi", **spec):
    return objects.node(name, {objects.GPU: gpus, "memory": memory}, labels) | {"spec": spec}


def workload(name, annotations=None, **spec):
    metadata = {"annotations": {names.SERVER_CONFIG: name, **(annotations or {})}}
    template = {"metadata": metadata, "spec": {"containers": [{"name": "r"}], **spec}}
    header = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
    return header | {"spec": {"template": template}}


def history(facts=(), usage=None, **settings):
    by_digest = {decode_server_config(builders.encoded(x, "ns")).digest: y for x, y in facts}
    entry = saved._Config(usage=usage or {}, preloading=_Preloading(1, by_digest))
    packed, _ = saved.encode(saved.Saved(1, ("ns",), settings, {"ns": {"c": entry}}, {}, []))
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "h", "labels": LABELS}}
    return header | {"binaryData": {"v1.json.gz": base64.b64encode(packed).decode()}}


POOL = objects.policy("p", {"c": 1})
TWO = (config(), POOL, model("a"), model("b"))


@pytest.fixture
def run(tmp_path):
    def run(items, starts, *flags, more=""):
        rows = ["time,model,duration", *(",".join(map(str, each)) for each in starts)]
        (trace := tmp_path / "starts.csv").write_text("\n".join(rows))
        words = ["simulate", "-f", "-", f"--trace={trace}", "--idle-timeout=0s", *flags]
        return CliRunner().invoke(main, words, f"{as_yaml(*items)}---\n{more}")

    return run


@pytest.fixture
def figures(run):
    def figures(*arguments, exit_code=0, **more):
        result = run(*arguments, "-o", "json", **more)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout)

    return figures


def rows(report):
    return {each["name"]: each for each in report["comparison"]}


@pytest.mark.parametrize(
    ("other", "more", "is_used"),
    [
        (node("m"), [], True),
        (node("m", unschedulable=True), [], False),
        (node("m", taints=[TAINT]), [], False),
        (node("m", taints=[TAINT | {"effect": "PreferNoSchedule"}]), [], True),
        (node("m", taints=[TAINT]), [config(**TOLERANT)], True),
        (node("m", taints=[TAINT]), [config(**TOLERANT), workload("a"), workload("b")], False),
        (node("m"), [config(nodeSelector={"pool": "x"})], False),
        (node("m"), [workload(each, nodeSelector={"pool": "x"}) for each in "ab"], False),
    ],
)
def test_taints_cordons_and_selectors_keep_requesters_off_a_node(figures, other, more, is_used):
    report = figures([*TWO, node(labels={"pool": "x"}), other, *more], TOGETHER)
    assert report["waitedForGpu"] == (0 if is_used else 1)


def test_a_requester_is_not_served_where_its_launcher_may_not_run(figures):
    usage = {"a": Usage(placement=Placement(1, tolerations=(Toleration("gpu", "Exists"),)))}
    report = figures([*TWO, node(taints=[TAINT]), history(usage=usage)], TOGETHER[:1])
    assert (report["waitedForGpu"], report["unserved"]) == (0, 1)


@pytest.mark.parametrize(("share", "failed"), [(0.4, 0), (0.8, 1)])
@pytest.mark.parametrize("by_kai", [False, True])
def test_requesters_that_share_a_gpu_share_its_memory(figures, share, failed, by_kai):
    models = [model(x, f"--enable-sleep-mode --gpu-memory-utilization {share}") for x in "ab"]
    halves = [workload(x, {"gpu-fraction": "0.5"}, schedulerName="kai-scheduler") for x in "ab"]
    sliced = node(gpus=2, labels={f"{objects.GPU}.replicas": "2"})
    report = figures([*TWO, *models, *([node(), *halves] if by_kai else [sliced])], TOGETHER)
    assert (report["waitedForGpu"], report["failedStarts"]) == (0, failed)
    assert by_kai or rows(report)["preload: auto"]["preloads"] == 0


@pytest.mark.parametrize(("memory", "fails"), [("80Gi", False), ("12Gi", True)])
def test_resource_slices_give_nodes_their_gpus_and_turn_dra_on(figures, memory, fails):
    devices = objects.resource_slice("n", 1, memory=memory)
    report = figures([*TWO, objects.node("n"), devices], IN_TURN[:2])
    assert (report["gpuOrder"], report["failedStarts"] > 0) == ("dra", fails)


def test_a_model_without_sleep_mode_keeps_its_gpu_until_the_answer_adds_the_option(run, figures):
    files = [*TWO, model("a", "--gpu-memory-utilization 0.8"), node()]
    assert figures(files, IN_TURN[:2])["failedStarts"] == 1
    answer = run(files, IN_TURN[:2], "--target-hot=100%").stdout
    assert "without --enable-sleep-mode, a never frees" in answer
    again = figures(files, IN_TURN[:2], more=answer)
    assert (again["hot"], again["failedStarts"]) == (1, 0)


def test_each_model_has_its_own_size_and_times(run, figures):
    times = {f"simulate.{names.OURS}{x}-time": y for x, y in (("load", "3m"), ("wake", "0s"))}
    declared = {names.SLEEP_MEMORY: "9Gi"}
    models = [model("a", ROOMY, declared | times), *(model(x, ROOMY, declared) for x in "bc")]
    facts = [
        (models[0], ModelFacts(load_seconds=11)),
        (models[1], ModelFacts(measured_mebibytes=20 * 1024, load_seconds=33)),
        (models[2], ModelFacts(backed_up_mebibytes=10 * 1024)),
        (model("d", "--since-edited"), ModelFacts(measured_mebibytes=1, load_seconds=1)),
    ]
    files = [config(4), POOL, *models, model("d"), node(), history(facts)]
    starts = [(1000 * at, name, 60) for at, name in enumerate("abcda")]
    report = figures(files, starts, "--load-time=50s")
    found = [(x["sizeBytes"] / GIB, x["meanWaitSeconds"]) for x in report["models"]]
    assert found == [(9, 180 / 2), (20, 33), (23, 50), (31, 50)]
    assert "31Gi*" in (text := run(files, starts[3:]).stdout) and "9Gi*" not in text


def test_the_controllers_settings_come_from_its_history_unless_a_flag_is_given(figures):
    files = [*TWO, node(), history(steer_devices=True)]
    assert figures(files, IN_TURN[:1])["gpuOrder"] == "dra"
    assert figures(files, IN_TURN[:1], "--gpu-order=random")["gpuOrder"] == "random"


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (node(taints=[TAINT]), "untolerated taint gpu=yes:NoSchedule"),
        (model("a", "-tp 2"), "a needs 2 GPUs, and no node has more than 1"),
        (model("a", ROOMY, {f"simulate.{names.OURS}load-time": "soon"}), "is not a duration"),
        (model("a", ROOMY, {f"simulate.{names.OURS}lode-time": "1s"}), "lode-time"),
        (history() | {"binaryData": {"v1.json.gz": "AAAA"}}, "it is damaged"),
        (workload("a", tolerations="all"), "document 6"),
    ],
)
def test_what_cannot_be_simulated_is_named(run, item, words):
    result = run([*TWO, node(), item], IN_TURN)
    assert (result.exit_code, words in result.stderr) == (2, True), result.output


def test_a_further_change_is_compared_only_where_it_gains(figures):
    greedy = [model(x, "--enable-sleep-mode --gpu-memory-utilization 0.99") for x in "ab"]
    assert len(figures([*TWO, node()], IN_TURN)["comparison"]) == 3
    *_, auto, lower = figures([*TWO, *greedy, node()], IN_TURN)["comparison"]
    assert (auto["name"], lower["name"][:34]) == (sizing.AUTO, "auto, and --gpu-memory-utilization")
    assert (auto["faults"] != [], lower["faults"], lower["hot"]) == (True, [], 1)
    assert "auto, and DRA" in rows(figures([*TWO, node(gpus=8, memory="200Gi")], IN_TURN))


def test_a_fleet_that_is_too_small_reaches_no_target(run):
    files, starts = [*TWO, node()], [(10 * at, "a", 300) for at in range(10)]
    assert "the fleet is too small" in run(files, starts).stdout
    result = run(files, starts, "--target-hot=50%")
    assert (result.exit_code, yaml.safe_load(result.stdout)) == (1, None)
    assert "9 of 10 starts waited for a GPU, and the load alone holds up to 10" in result.stderr


@pytest.mark.parametrize("limit", ["40Gi", None])
def test_the_answer_has_a_memory_limit_that_fits_and_gives_its_figures_again(run, figures, limit):
    text = "yes\n---\n# \u2028 y: {a}\x1b[0m "
    files = [config(limit=limit, annotations={"steer": "false"}), model("a"), model("b"), node()]
    files[0]["metadata"]["annotations"] |= {"note": text, "y": "1e3"}
    report = figures(files, IN_TURN, "--target-hot=50%")
    answer = run(files, IN_TURN, "--target-hot=50%").stdout
    assert list(yaml.safe_load_all(answer)) == report["manifests"]
    printed = report["manifests"][0]
    assert (printed["metadata"]["annotations"]["note"], "namespace" in answer) == (text, False)
    resources = printed["spec"]["podTemplate"]["spec"]["containers"][0]["resources"]
    assert (resources["limits"]["memory"], "memory" in resources["requests"]) == ("69Gi", True)
    again = rows(figures(files, IN_TURN, more=answer))[sizing.AS_GIVEN]
    assert (again["faults"], again["hot"] >= 0.5) == ([], True)
    assert (again["hot"], again["launchers"]) == (report["hot"], report["launchers"])


def test_models_are_edited_where_a_pool_and_auto_do_not_suffice(figures):
    greedy = model("a", "--gpu_memory_utilization=0.99 --enable-sleep-mode")
    files = [config(), POOL, greedy, node(), node("m")]
    report = figures(files, [(0, "a", 60), (1, "a", 60)], "--target-hot=100%")
    launcher, _, edited = report["manifests"]
    assert (launcher["spec"]["maxInstances"], report["hot"]) == (1, 1)
    assert edited["metadata"]["annotations"] == {names.PRELOAD: "2"}
    options = edited["spec"]["modelServerConfig"]["options"]
    assert options == "--model a --enable-sleep-mode --gpu-memory-utilization 0.96"


def test_a_set_up_that_overfills_a_node_is_never_recommended(run):
    result = run([*TWO, node(memory="24Gi")], [IN_TURN[0], IN_TURN[2]], "--target-hot=1%")
    assert (result.exit_code, yaml.safe_load(result.stdout)) == (1, None)
    assert "ran out of memory" in result.stderr


def test_a_target_out_of_reach_gives_the_best_set_up_and_its_limit(run, tmp_path):
    files = [*TWO, node(gpus=2, labels={f"{objects.GPU}.replicas": "2"})]
    result = run(files, IN_TURN, "--target-hot=90%", "--plot", tmp_path / "sizes.png")
    assert (result.exit_code, "the best has 50.0%" in result.stderr) == (1, True), result.output
    assert next(yaml.safe_load_all(result.stdout))["kind"] == "LauncherConfig"
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "fault",
    [{"failedStarts": 1}, {"outOfMemory": 1}, {"overfullNodes": 1}, {"unserved": 1}],
)
def test_the_search_finds_a_lone_good_total_and_passes_over_faults(monkeypatch, figures, fault):
    files = [*TWO, node(gpus=8)]
    real = figures(files, IN_TURN[:1])

    def play(scenario, *_):
        total = int(scenario.policies[0]["metadata"]["annotations"].get(names.TOTAL, 99))
        is_faulty = total == 5 or (total == 7 and scenario.seed == 3)
        found = {"hot": 1.0 if total in (5, 7, 13) else 0.5, "launchers": total}
        return real | found | (fault if is_faulty else {})

    monkeypatch.setattr(runner, "_play", play)
    assert figures(files, IN_TURN, "--target-hot=95%")["launchers"] == 13


def test_a_run_takes_no_more_steps_for_lasting_longer():
    def steps(seconds):
        simulation, calls = Simulation(scenarios.scenario(1, 2, 2, spares=1), scenarios.BEGAN), []
        simulation.on_progress = calls.append
        assert simulation.play(scenarios.arrivals("zipf", 2, 5, 0.01, seconds)).visits[-1].wait
        return len(calls)

    assert steps(8000 * 3600) < 1.5 * steps(8 * 3600)


def test_workers_give_the_same_answer_as_one_process(monkeypatch, figures):
    alone = figures([*TWO, node()], IN_TURN[:2], "--target-hot=90%")
    monkeypatch.setattr(runner, "_SMALL_RUN", 0)
    monkeypatch.setattr(runner.os, "cpu_count", lambda: 2)
    assert figures([*TWO, node()], IN_TURN[:2], "--target-hot=90%") == alone


def test_a_rollout_gives_an_image_to_a_template_that_has_none(run):
    item = config()
    del item["spec"]["podTemplate"]["spec"]["containers"][0]["image"]
    result = run([item, *TWO[1:], node()], IN_TURN, "--rollout-at=10m", "-o", "json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["afterRollout"]["editedAfterSeconds"] >= 600


@pytest.mark.parametrize(("pool", "limit"), [(None, "18Gi"), ([8100, 8101, 8102], "53Gi")])
def test_under_a_port_pool_the_limit_fits_models_that_name_one_port(pool, limit):
    given = scenario(1, 1, 3, instances=3)
    given.configs[0]["spec"]["inferencePorts"] = pool
    for each in given.models:
        each["spec"]["modelServerConfig"]["port"] = 8005
    (edited,) = with_memory_limit(given).configs
    server = edited["spec"]["podTemplate"]["spec"]["containers"][0]
    assert server["resources"]["limits"]["memory"] == limit
