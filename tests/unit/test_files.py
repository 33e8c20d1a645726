"""`render` and `plan` read files as people save them."""

import json

import pytest
import yaml
from click.testing import CliRunner

from controller.cli.files.documents import read_value
from controller.cli.files.manifests import KINDS, read_manifests
from controller.cli.main import main
from controller.sandbox import objects
from tests.unit.test_vectors import PODS

CONFIG = PODS[1]["config"]
YAML = yaml.safe_dump(CONFIG, allow_unicode=True)
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: unrelated}\n"


def invoke(tmp_path, content, *arguments):
    file = tmp_path / "in.yaml"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return CliRunner().invoke(main, [*arguments, "-f", str(file)], catch_exceptions=False)


def render(tmp_path, content, *flags):
    return invoke(tmp_path, content, "render", "--node=gpu-node-1", *flags)


def pods(result):
    assert result.exit_code == 0, result.output
    return [
        {part: pod[part] for part in ("metadata", "spec", "status")}
        for pod in read_value(result.stdout)["items"]
    ]


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("utf-16-be"),
        YAML.replace("\n", "\r\n"),
        f"# a comment\n---\n---\n{OTHER}---\n{YAML}---\n# the end\n",
        f"{OTHER}\ufeff---\n{YAML}",
        json.dumps(CONFIG, indent="\t"),
        json.dumps(yaml.safe_load(OTHER)) + json.dumps(CONFIG),
        json.dumps([CONFIG]),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [CONFIG | {"status": {}}]}),
        json.dumps(
            {
                "apiVersion": CONFIG["apiVersion"],
                "kind": "LauncherConfigList",
                "items": [{part: CONFIG[part] for part in ("metadata", "spec")}],
            }
        ),
    ],
    ids=range(12),
)
def test_every_way_of_saving_a_config_gives_the_same_pod(tmp_path, content):
    assert pods(render(tmp_path, content)) == [PODS[1]["pod"]]


@pytest.mark.parametrize("output", ["yaml", "json"])
@pytest.mark.parametrize("dump", [json.dumps, lambda item: json.dumps(item, ensure_ascii=False)])
def test_render_prints_every_vector_in_order(tmp_path, dump, output):
    rows = [row for row in PODS if "pod" in row]
    listing = dump({"kind": "List", "items": [row["config"] for row in rows]})
    assert pods(render(tmp_path, listing, "-o", output)) == [row["pod"] for row in rows]


def test_render_reads_standard_input():
    result = CliRunner().invoke(main, ["render", "-f", "-", "--node", "gpu-node-1"], input=YAML)
    assert pods(result) == [PODS[1]["pod"]]


def test_plain_scalars_are_read_as_kubectl_reads_them():
    text = "[2026-01-31, 12:30, 1e3, 0644, 0o644, 1.5, yes, =, ~, 1_000, {<<: {a: 1}, a: 2}]"
    assert read_value(text) == [
        "2026-01-31",
        "12:30",
        1000,
        420,
        420,
        1.5,
        True,
        "=",
        None,
        1000,
        {"a": 2},
    ]


def test_the_last_of_a_repeated_key_counts_and_is_named(tmp_path):
    result = render(tmp_path, f"kind: Other\n{YAML}")
    assert pods(result) == [PODS[1]["pod"]]
    assert 'line 3: the key "kind" appears twice; as with kubectl' in result.stderr


def test_an_annotation_with_no_value_is_an_empty_one(tmp_path):
    config = objects.config("c")
    config["metadata"]["annotations"] = {"note": None}
    config["spec"]["podTemplate"]["metadata"] = {"annotations": {"note": None}}
    assert len(pods(render(tmp_path, yaml.safe_dump(config)))) == 1
    assert read_manifests([str(tmp_path / "in.yaml")], KINDS)[0].annotations == {"note": ""}


def test_render_warns_when_its_hash_would_not_be_the_live_one(tmp_path):
    config = objects.config("c", container={"ports": [{"containerPort": 1}], "imagee": "x"})
    assert "no metadata.uid" in render(tmp_path, json.dumps(config)).stderr
    config["metadata"]["uid"] = "uid"
    warnings = render(tmp_path, json.dumps(config)).stderr
    assert "see --as-stored" in warnings
    assert "containers[0].imagee is not a Pod field" in warnings
    (stored,) = pods(render(tmp_path, json.dumps(config), "--as-stored"))
    assert stored["spec"]["containers"][0]["ports"] == [{"containerPort": 1, "protocol": "TCP"}]


def test_as_stored_drops_null_values_as_the_server_does(tmp_path):
    config = objects.config("c", container={"resources": {"limits": {"cpu": None}}})
    config["spec"]["podTemplate"]["metadata"] = {"labels": {"team": None}}
    (pod,) = pods(render(tmp_path, json.dumps(config), "--as-stored"))
    assert "team" not in pod["metadata"]["labels"]
    assert "cpu" not in pod["spec"]["containers"][0]["resources"]["limits"]


def test_render_warns_of_a_template_that_the_controller_would_refuse(tmp_path):
    result = render(tmp_path, json.dumps(objects.config("c", nodeName="other")))
    assert "would create no launcher from it: spec.podTemplate.spec.nodeName" in result.stderr


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
FAULTS = [
    ("", "there is no LauncherConfig"),
    (f"{OTHER}---\na: [b", "document 2: line 6"),
    ("a:\n\tb: c", 'in "\\tb: c"'),
    ('{"kind": "List",\n "items": [}', "line 2, column 12"),
    (f"{OTHER}---\njust words", 'document 2: the document: "just words" is not'),
    ("a: {{ .Values.name }}", "unrendered template"),
    ("a: &a 1\nkind: A\n---\nb: *a", 'document 2: line 4: the alias "a" has no anchor'),
    ("a: {<<: 1}", "<< merges maps"),
    ("a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 999)), "100 levels"),
    (YAML.replace("kind: LauncherConfig", "kind: LauncherConfg"), 'kind: "LauncherConfg" is not'),
    (YAML.replace("v1alpha1", "v1"), 'apiVersion: "fma.llm-d.ai/v1" is not'),
    (
        OTHER + "---\n" + yaml.safe_dump(objects.config("c", container={"args": [8001]})),
        "document 2 (LauncherConfig c): spec.podTemplate.spec.containers[0].args[0]: 8001 is not",
    ),
    ("# caf\xe9\n".encode("latin-1") + YAML.encode(), "line 1 is not UTF-8"),
    (b"\x7fELF\x02\x01\x01", "control character"),
    (b"#" * (16 * 2**20 + 1), "larger than 16 MiB"),
    ("a: " + "[" * 10**6, "nested more than 100"),
    ("[" * 10**6, "nested more than 100"),
    (BOMB, "aliases expand"),
    ("a: &a [*a]", "alias contains itself"),
    ('{"a": ' + "9" * 5000 + "}", "is not a value that"),
    ('{"a": NaN}', '"NaN" is not a value'),
    ("a: .inf", "not a value that Kubernetes accepts"),
    ("a: !!binary a", "not base64"),
]


@pytest.mark.parametrize("command", [("render", "--node=n1"), ("plan",)])
@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_names_its_place_and_exits_2(tmp_path, command, content, message):
    result = invoke(tmp_path, content, *command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "in.yaml" in result.stderr
    assert message in result.stderr


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path):
    hostile = objects.config("c", container={"resources": {"limits": {"\x1b]0;hi\x07": "x"}}})
    assert "\\x1b]0;hi\\x07" in render(tmp_path, json.dumps(hostile)).stderr


def test_subfolders_are_read_with_recursive_and_named_without(tmp_path):
    (tmp_path / "team.yaml/deep").mkdir(parents=True)
    (tmp_path / "team.yaml/loop").symlink_to(tmp_path)
    (tmp_path / "top.yaml").write_text(YAML)
    (tmp_path / "team.yaml/deep/low.yaml").write_text(YAML)
    arguments = ["render", "--node=n1", "-f", str(tmp_path)]
    flat, deep = (CliRunner().invoke(main, arguments + flags) for flags in ([], ["-R"]))
    assert (len(pods(flat)), len(pods(deep))) == (1, 2)
    assert f"skipping the subfolders {tmp_path / 'team.yaml'}; -R" in flat.stderr
    assert "skipping" not in deep.stderr
