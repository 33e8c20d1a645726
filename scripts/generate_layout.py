"""Prints the field table of Go's Pod types, from checkouts of k8s.io/api and k8s.io/apimachinery.

python scripts/generate_layout.py API [APIMACHINERY] [--write]

With API alone, the few structs that apimachinery defines are kept from the current table.
"""

import argparse
import json
import re
from pathlib import Path

Table = dict[str, list[list[str]]]

CURRENT = Path(__file__).parents[1] / "controller/launcher/pod-layout.json"
ROOTS = ("ObjectMeta", "PodSpec")
# These write their own JSON, or have no fields to list.
LEAVES = {"string", "bool", "int32", "int64", "Quantity", "IntOrString", "Time", "FieldsV1"}

STRUCT = re.compile(r"^type (\w+) struct \{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
ALIAS = re.compile(r"^type (\w+) (?:= )?([\w.*\[\]]+)\s*(?://.*)?$", re.MULTILINE)
FIELD = re.compile(r'^\t(?:\w+ +)?([\w.*\[\]]+) +`[^`]*?json:"([^"]*)"', re.MULTILINE)
WRAPPED = re.compile(r"(\*|\[\]|map\[[\w.]+\])(.+)")


def build_table(source: str, fallback: Table) -> Table:
    bodies = dict(STRUCT.findall(source))
    aliases = {"UID": "string", **dict(ALIAS.findall(source))}
    table: Table = {}

    def resolve(go_type: str) -> str:
        if wrapped := WRAPPED.fullmatch(go_type):
            wrapper = "map[string]" if wrapped[1].startswith("map") else wrapped[1]
            return wrapper + resolve(wrapped[2])
        name = go_type.rpartition(".")[2]
        if name in LEAVES or name in table:
            return name
        if name in aliases:
            return resolve(aliases[name])
        table[name] = []
        table[name] = fields_of(name)
        return name

    def fields_of(struct: str) -> list[list[str]]:
        if struct not in bodies:
            if struct not in fallback:
                raise SystemExit(f"no definition of the Go type {struct} was found")
            return [[name, resolve(go_type), tags] for name, go_type, tags in fallback[struct]]
        fields = []
        for go_type, tag in FIELD.findall(bodies[struct]):
            name, _, tags = tag.partition(",")
            if not name:
                fields += fields_of(go_type.rpartition(".")[2])
            elif name != "-":
                fields.append([name, resolve(go_type), tags])
        return fields

    for root in ROOTS:
        resolve(root)
    return table


def format_table(table: Table) -> str:
    blocks = (
        f' "{name}": [\n' + ",\n".join(f"  {json.dumps(field)}" for field in fields) + "\n ]"
        for name, fields in sorted(table.items())
    )
    return "{\n" + ",\n".join(blocks) + "\n}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("api", type=Path)
    parser.add_argument("apimachinery", type=Path, nargs="?")
    parser.add_argument("--write", action="store_true", help="replace the current table")
    arguments = parser.parse_args()
    paths = [arguments.api / "core/v1/types.go"]
    if arguments.apimachinery:
        paths.insert(0, arguments.apimachinery / "pkg/apis/meta/v1/types.go")
    for path in paths:
        if not path.is_file():
            parser.error(f"{path} does not exist")
    source = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    text = format_table(build_table(source, json.loads(CURRENT.read_bytes())))
    if arguments.write:
        CURRENT.write_text(text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    main()
