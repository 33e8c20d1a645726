"""Files are read as the real kubectl reads them."""

import json
import subprocess

import pytest

from controller.cli.files.documents import parse
from controller.cli.yaml_output import as_yaml
from controller.sandbox.binaries import control_plane_folder, program

HEAD = "apiVersion: v1\nkind: X\nmetadata: {name: x}\nvalue: "
YAML = f"""
  scalars: [y, Y, n, N, yes, yEs, on, Off, ~, Null, nULL, =, <<, 12:30, 2026-01-31, '1', "y",
    08, 0644, 0o7, 0O7, 0b11, -0b11, 0X1F, 0x_1, 0x, 1__0, 1_, _1, -_1, +1, {"9" * 400},
    1e100, 1e999, 1E3, 1_0.5, .5, +.5, ._5, .5_0, 1., 4.0, 1.2.3, -, 9223372036854775807,
    !!binary aGk=, !mine 1, !!str 1, !!int '1', ! 1, !!float 1, !!set {{a}}]
  keys: {{y: a, 1.5: b, 1e3: c, 0x10: d, '<<': e}}
  repeated: {{a: {{b: 1}}, a: {{c: 2}}}}
  merges: [{{a: 2, <<: {{a: 1}}}}, {{<<: {{a: 1}}, a: 2}}, {{<<: [{{a: 1}}, {{a: 3, b: 4}}]}}]
  anchors: [&a 1, &a 2, *a]
  empty:
  last: |
    no newline"""
JSON = r"""{"apiVersion": "v1", "kind": "X", "metadata": {"name": "x"}, "value": 1,
  "value": [4.0, 1e3, 1e100, "\/", "\ud83d\ude00", "\ud83d", "\\ud83d", "\ude00\ud83d"]}"""


@pytest.mark.parametrize("text", [HEAD + YAML, (HEAD + YAML).replace("\n", "\r\n"), JSON], ids=len)
async def test_what_we_read_and_write_is_what_kubectl_reads(text):
    kubectl = program(await control_plane_folder(), "kubectl")
    (ours,) = (each.value for each in parse(text))
    for given in (text, as_yaml(ours)):
        command = [kubectl, "label", "--local", "-f", "-", "a=b", "-o", "json"]
        done = subprocess.run(command, input=given.encode(), capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        theirs = json.loads(done.stdout)["value"]
        # As text, since Python takes True, 1 and 1.0 for equal.
        assert json.dumps(ours["value"], sort_keys=True) == json.dumps(theirs, sort_keys=True)
