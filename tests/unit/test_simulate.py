"""The `simulate` command, and the traces that it reads."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from controller.cli.files import traces
from controller.cli.main import main
from controller.model import names
from controller.model.fields import InvalidError
from controller.sandbox import objects

ROOT = Path(__file__).parents[2]
MODELS = str(ROOT / "manifests/examples/sizing/models.yaml")
CLEAN = "time,model,duration\n2026-03-02T08:00:00Z,chat,90\n2026-03-02T08:05:00Z,code,1.5\n"
AT = 1772438400


def run(*arguments, stdin=None):
    return CliRunner().invoke(main, ["simulate", *map(str, arguments)], stdin)


def figures(*arguments, stdin=None):
    result = run("-f", MODELS, *arguments, "-o", "json", stdin=stdin)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "starts.csv").write_bytes(text.encode(encoding))
    return [(x.time - AT, x.model, x.duration) for x in traces.read_trace(str(path))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "Starts in März,,\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("90\n", "90\ntime,model,duration\n"),
        f'"Duration","Team","MODEL","Time"\n1500ms,"a,b",code,{AT + 300}\n1m30s,,chat,{AT}.0',
        "time,model,duration\n2026-03-02 09:00+01:00,chat,90\n2026-03-02 08:05:00 UTC,code,1.5",
        CLEAN.replace("Z", ""),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [(0, "chat", 90), (300, "code", 1.5)]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2026-03-02T08:05:00Z", "03/02/2026 08:05", "row 3: time.*not ISO 8601"),
        ("2026-03-02T08:05:00Z", f"{AT}000", "row 3: time.*milliseconds"),
        ("2026-03-02T08:05:00Z", "300", "row 3 and row 2 are more than a year apart"),
        ("08:05:00Z", "08:05:00", "row 3: some times have a zone"),
        ("90", '"1,500"', "row 2: duration.*thousands"),
        ("90", "1:30", "row 2: duration"),
        ("90", "-5s", "row 2: duration"),
        ("1.5", "1,5", "row 3: it has more cells"),
        ("chat", "", "row 2: its model is empty"),
        ("chat", '"chat', "row 3: unexpected end"),
        ("duration", "length", "columns time, model and duration"),
        ("duration", "duration,Time", "row 1: the column time appears twice"),
    ],
)
def test_what_is_ambiguous_is_named_with_its_row(tmp_path, old, new, words):
    with pytest.raises(InvalidError, match=words):
        read(tmp_path, CLEAN.replace(old, new))


def test_a_trace_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MOST_STARTS", 1)
    with pytest.raises(InvalidError, match="more than 1 starts"):
        read(tmp_path, CLEAN)


def test_the_same_seed_gives_the_same_answer_and_the_times_decide_the_waits():
    # Few enough starts that none waits for a GPU.
    load = ("--starts=20", "--starts-per-hour=5")
    flags = ("--nodes=2x2,1x4", *load, "--gpu-order=random", "--load-time=50s")
    first, again, other = (figures(*flags, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert first["p95WaitSeconds"] == 69 + 50
    assert sum(each["starts"] for each in first["models"]) == first["starts"] == 20
    assert sum(first["causes"].values()) == round(20 * (first["warm"] + first["cold"]))


def test_the_files_nodes_are_the_fleet_and_its_policies_select_among_them():
    nodes = [objects.node(name, {objects.GPU: 2}, {"pool": name}) for name in ("a", "b")]
    listed = {"apiVersion": "v1", "kind": "List", "items": nodes}
    files = yaml.safe_dump_all([listed, objects.policy("p", {"vllm": 2}, {"pool": "a"})])
    assert figures("-f", "-", "--starts=1", stdin=files)["peakLaunchers"] == 2


def test_the_examples_in_the_docs_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/simulate.md").read_text().replace("\\\n", "")
    result = run(*shlex.split(re.search(r"launcher-populator simulate (.*)", page)[1]))
    assert result.exit_code == 0, result.output
    header, *rows = (re.split(r"\s\s+", each) for each in result.stdout.splitlines()[:4])
    assert all(f"`{each}`" in page for each in header[1:])
    assert [each[0] for each in rows] == ["no steering", "the files as they are", "preload: auto"]
    unsteered, steered, preloaded = (float(each[1][:-1]) for each in rows)
    assert unsteered < steered < preloaded


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--nodes=16x2"),
        (["--nodes=16"], "--nodes"),
        (["--nodes=9999x8"], "up to 5000 nodes"),
        (["--nodes=1x1", "--target-hot=0.95"], "a percentage"),
        (["--nodes=1x1", "--trace=-", "--starts=5"], "does not go with --trace"),
        (["--nodes=1x1", "--trace=-"], 'row 3: model: "Cdoe" is no InferenceServerConfig'),
        (["--nodes=1x1", "--plot=x.txt"], "--plot"),
    ],
)
def test_bad_input_is_named(arguments, words):
    result = run("-f", MODELS, *arguments, stdin=CLEAN.replace("code", "Cdoe"))
    assert (result.exit_code, result.stdout, words in result.stderr) == (2, "", True), result.stderr


@pytest.mark.parametrize("field", ["maxInstances", "port"])
def test_a_number_in_quotes_is_refused_as_by_the_api_server(field):
    quoted = re.sub(rf"{field}: (\d+)", rf'{field}: "\1"', Path(MODELS).read_text())
    result = run("-f", "-", "--nodes=1x1", "--starts=1", stdin=quoted)
    assert result.exit_code == 2 and f"{field}: " in result.stderr


@pytest.mark.parametrize("order", ["random", "dra"])
def test_another_process_gives_the_same_answer(order):
    config = next(yaml.safe_load_all(Path(MODELS).read_text()))
    config["metadata"]["annotations"] = {names.PRELOAD: "auto"}
    policy = objects.policy("p", {"vllm": 4}, annotations={"total": "10"})
    flags = ("--nodes=2x4", "--starts=20", f"--gpu-order={order}", "--rollout-at=5m")
    command = [sys.executable, "-m", "controller", "simulate", "-f", MODELS, "-f", "-", *flags]
    first, second = (
        subprocess.check_output(
            [*command, "-o", "json"],
            input=yaml.safe_dump_all([config, policy]),
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        )
        for seed in "12"
    )
    assert first == second
