"""The alert rules under promtool, and the dashboard on a real Prometheus."""

import json
import re
import shutil
from functools import partial

import pytest
import yaml

from controller.allocation.reasons import DeleteReason
from controller.reporting.requesters import StrandedBy
from controller.reporting.starts import Miss, Path
from controller.sandbox.binaries import install, program
from controller.sandbox.objects import config, policy, server_config
from controller.sandbox.processes import Process, free_port
from tests.support.chart import CHART, rendered, the
from tests.support.reference import ROOT
from tests.support.replica import fetch
from tests.support.waiting import eventually
from tests.support.world import run_program

RULE_TESTS = ROOT / "tests/api/alerts.test.yaml"
ON = {"enabled": True}


@pytest.fixture
async def programs():
    return await install(("prometheus 2.*",))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
async def test_the_rules_pass_their_promtool_tests_and_each_has_one():
    result = await run_program("promtool", "test", "rules", RULE_TESTS)
    assert result.returncode == 0, result.stdout + result.stderr
    cases = [
        c
        for test in yaml.safe_load(RULE_TESTS.read_text())["tests"]
        for c in test["alert_rule_test"]
    ]
    alerts = set(re.findall(r"- alert: (\w+)", (CHART / "files/alerts.yaml").read_text()))
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts
    assert {case["alertname"] for case in cases if not case["exp_alerts"]} == alerts


def test_the_docs_name_every_alert_and_label_value():
    alerts = re.findall(r"- alert: (\w+)", (CHART / "files/alerts.yaml").read_text())
    values = [each.name.lower() for each in (*DeleteReason, *StrandedBy, *Miss, *Path)]
    named = re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert {*alerts, *values} - set(named) == set()


async def test_every_query_has_data_and_two_replicas_count_once(world, programs, tmp_path):
    items = await rendered("ops", serviceMonitor=ON, alerts=ON, dashboard=ON)
    (endpoint,) = the(items, "ServiceMonitor")["spec"]["endpoints"]
    job, rules = endpoint["relabelings"][0]["replacement"], the(items, "PrometheusRule")["spec"]
    dashboard = json.loads(the(items, "ConfigMap")["data"]["launcher-populator.json"])
    assert endpoint["port"] == the(items, "Service")["spec"]["ports"][0]["name"]

    await world.add_nodes("n1", "n2")
    await world.apply(config("vllm"), policy("bad", {"other": -1}), server_config("chat", "vllm"))
    await world.set_count(3)
    replicas = [world.spawn(user=user) for user in ("populator", "populator-b")]
    await eventually(world.ready, {"n1": 3, "n2": 3})
    await world.set_count(2)

    targets = [f"127.0.0.1:{replica.port}" for replica in replicas]
    scrape = {
        "job_name": job,
        "honor_labels": endpoint["honorLabels"],
        "static_configs": [{"targets": targets}],
    }
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
    }
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    (tmp_path / "config.json").write_text(json.dumps(settings | {"scrape_configs": [scrape]}))
    port = free_port()
    flags = (f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}/data")
    command = [program(programs, "prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
    prometheus = Process(command, tmp_path / "log")

    async def series(expression):
        expression = expression.replace("$job", job).replace("$__rate_interval", "1m")
        status, text = await fetch(port, "/api/v1/query", query=expression)
        assert status in (0, 200, 503), text
        return json.loads(text)["data"]["result"] if status == 200 else []

    async def values(expression):
        return [float(each["value"][1]) for each in await series(expression)]

    queries = {
        panel["title"]: [t["expr"] for t in panel["targets"]] for panel in dashboard["panels"]
    }
    try:
        await eventually(partial(values, "sum(up)"), [2])
        for expression in (each for group in queries.values() for each in group):
            await eventually(partial(series, expression))
        expected = {"Leaders": 1, "Wanted": 4, "Ready": 4, "Short": 0, "Invalid policies": 1}
        for title, value in expected.items():
            await eventually(partial(values, queries[title][0]), [value])
        await eventually(partial(values, "sum(fma_launcher_pod_count)"), [4])
        await eventually(partial(values, "count(ALERTS)"), [1])
        assert (await series("ALERTS"))[0]["metric"]["alertname"] == "LauncherPolicyInvalid"

        exported = {each["metric"]["__name__"] for each in await series('{__name__=~"fma_.+"}')}
        assert set(re.findall(r"fma_\w+", json.dumps(rules))) <= exported
        assert set(re.findall(r"`(fma_\w+)", (ROOT / "docs/monitoring.md").read_text())) == exported
    finally:
        prometheus.kill()
