"""YAML that kubectl reads as it was meant."""

import re

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# kubectl reads more plain scalars as numbers and booleans than PyYAML does, so those are quoted.
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"([-+.0-9][-+.0-9a-fA-FoOxX_]*|[yYnN])$"),
    "-+.0123456789yYnN",
)
_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


def as_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False)
