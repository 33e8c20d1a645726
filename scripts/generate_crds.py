"""Writes manifests/crds. The Pod template's schema comes from the table that the hashes use."""

from pathlib import Path

import yaml

from controller.launcher.layout import LIST, MAP, POINTER, structs
from controller.launcher.stored import DEFAULTS, PRUNED
from controller.model.fields import Json
from controller.model.names import API_VERSION
from controller.model.preloads import LAUNCHER_PORT
from controller.reporting.rollouts import NODE_STATES

FOLDER = Path(__file__).parents[1] / "manifests/crds"
GROUP, VERSION = API_VERSION.split("/")

NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
INT_OR_STRING: Json = {
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "x-kubernetes-int-or-string": True,
}
SCALARS: dict[str, Json] = {
    "string": {"type": "string"},
    "bool": {"type": "boolean"},
    "int32": {"type": "integer", "format": "int32"},
    "int64": {"type": "integer", "format": "int64"},
    "Time": {"type": "string", "format": "date-time"},
    "IntOrString": INT_OR_STRING,
    "Quantity": INT_OR_STRING
    | {"pattern": rf"^[-+]?{NUMBER}([KMGTPE]i|[numkMGTPE]|[eE][-+]?{NUMBER})?$"},
    PRUNED: {"type": "object"},
}
# Server-side apply cannot empty a map that it merges, and an empty selector has a meaning.
ATOMIC = {"x-kubernetes-map-type": "atomic"}
# A later FMA may add fields, which a swap to these CRDs must not drop from stored objects.
KEEPS_UNKNOWN = {"x-kubernetes-preserve-unknown-fields": True}
COUNTS = {
    "nodes": ("Nodes", "Nodes that it applies to."),
    "wanted": ("Wanted", "Launchers that it calls for."),
    "ready": ("Ready", "Launchers that are Ready, and either bound or up to date."),
    "bound": ("Bound", "Launchers that serve a requester."),
    "upToDate": ("Up-to-date", "Launchers of the current template."),
}


def go(go_type: str, description: str = "", **rules: object) -> Json:
    """Typed throughout, as one wrongly typed field would stop FMA's binder reading any config."""
    go_type = go_type.removeprefix(POINTER)
    if go_type in SCALARS:
        schema = SCALARS[go_type]
    elif go_type.startswith(LIST):
        schema = {"type": "array", "items": go(go_type.removeprefix(LIST))}
    elif go_type.startswith(MAP):
        schema = {"type": "object", "additionalProperties": go(go_type.removeprefix(MAP))}
    else:
        fields = {field.name: go(field.type) for field in structs()[go_type]}
        for name, default in DEFAULTS.get(go_type, {}).items():
            fields[name]["default"] = default
        schema = {"type": "object", "properties": fields}
        if go_type in ("LabelSelector", "NodeSelector"):
            schema |= ATOMIC
        if go_type == "PodSpec":
            fields["nodeSelector"] |= ATOMIC
    return ({"description": description} if description else {}) | schema | rules


def record(description: str, *required: str, **properties: Json) -> Json:
    schema: Json = {"description": description, "type": "object", "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def rule(expression: str, message: str) -> Json:
    return {"x-kubernetes-validations": [{"rule": expression, "message": message}]}


def status(*, counted: bool, rolls_out: bool) -> Json:
    fields = {
        "observedGeneration": go("int64", "The generation that this status describes."),
        "errors": go("[]string", "What is wrong, if anything."),
    }
    if counted:
        condition = record(
            "Ready comes first. While it is False, either Reconciling or Stalled is True.",
            "type",
            "status",
            **{name: go("string") for name in ("type", "status", "reason", "message")},
            observedGeneration=go("int64"),
            lastTransitionTime=go("Time"),
        )
        fields["warnings"] = go("[]string", "What works, but perhaps not as intended.")
        fields["observedOptions"] = go("[]string", "The annotations that this status reflects.")
        fields["conditions"] = {"type": "array", "items": condition}
        fields |= {name: go("int64", text) for name, (_, text) in COUNTS.items()}
    if rolls_out:
        nodes = {f"{state}Nodes": go("int64") for state in NODE_STATES}
        fields["rollout"] = record(
            "The staging or rollout that is under way, if any.",
            phase=go("string", "Staging, Staged, RollingOut, Complete or Halted."),
            wanted=go("int64", "Launchers of the new template that it calls for."),
            ready=go("int64", "Those of them that are Ready."),
            **nodes,
        )
    return record("Written by the controller.", **fields)


POLICY = record(
    "Which nodes, and how many launchers on each.",
    "enhancedNodeSelector",
    "countForLauncher",
    enhancedNodeSelector=record(
        "A node is selected if its labels match and every range holds.",
        "labelSelector",
        labelSelector=go("LabelSelector", "Empty selects every node."),
        allocatableResources={
            "description": "By resource name, or accelerator.fma.llm-d.ai/<class>.",
            "type": "object",
            "additionalProperties": record(
                "An inclusive range. The node must have the resource.",
                min=go("Quantity"),
                max=go("Quantity"),
            ),
        },
    ),
    countForLauncher={
        "description": "Where entries or policies overlap, the largest count wins.",
        "type": "array",
        "items": record(
            "The launchers of one config.",
            "launcherConfigName",
            "launcherCount",
            launcherConfigName=go("string", "A LauncherConfig in this namespace."),
            launcherCount=go("int32", "Launchers on each selected node."),
        ),
    },
)
CONFIG = record(
    "What a launcher looks like.",
    "maxInstances",
    maxInstances=go("int32", "The most model instances that one launcher holds.", minimum=1),
    inferencePorts=go(
        "[]int32",
        "The ports for its models. FMA v0.8.0 and later take them from here.",
        items=go("int32", minimum=1, maximum=65535),
    )
    | {"x-kubernetes-list-type": "set"}
    | rule(f"!({LAUNCHER_PORT} in self)", f"port {LAUNCHER_PORT} is the launcher's own"),
    podTemplate=record(
        "Any edit here replaces the idle launchers.",
        metadata=record(
            "Copied to each launcher.",
            labels=go("map[string]string"),
            annotations=go("map[string]string"),
        ),
        spec=go("PodSpec", "A Pod spec with a container named inference-server."),
    ),
) | rule(
    "!has(self.inferencePorts) || size(self.inferencePorts) >= self.maxInstances",
    "inferencePorts must have at least maxInstances ports",
)
SERVER_CONFIG = record(
    "A model server, and the kind of launcher that runs it.",
    "launcherConfigName",
    "modelServerConfig",
    launcherConfigName=go("string", "The LauncherConfig that its requesters need."),
    modelServerConfig=record(
        "How the model is served. Any edit here makes FMA delete its sleepers.",
        port=go("int32", "The port that the server listens on.", minimum=1, maximum=65535),
        options=go("string", "The server's command-line options."),
        env_vars=go("map[string]string"),
        labels=go("map[string]string"),
        annotations=go("map[string]string"),
    )
    | KEEPS_UNKNOWN,
)


def definition(kind: str, plural: str, short: str, spec: Json, *, counted: bool = True) -> Json:
    schema = record(
        spec["description"],
        *(() if spec is POLICY else ("spec",)),
        apiVersion=go("string"),
        kind=go("string"),
        metadata={"type": "object"},
        spec=spec | KEEPS_UNKNOWN,
        status=status(counted=counted, rolls_out=spec is CONFIG),
    )
    columns: list[Json] = [
        {"name": title, "type": "integer", "jsonPath": f".status.{field}"}
        for field, (title, _) in (COUNTS if counted else {}).items()
    ]
    columns.append({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})
    if counted:
        error = {"name": "Error", "type": "string", "jsonPath": ".status.errors[0]", "priority": 1}
        columns.append(error)
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind, "plural": plural, "singular": kind.lower(), "shortNames": [short]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def files() -> dict[str, str]:
    definitions = (
        definition("LauncherPopulationPolicy", "launcherpopulationpolicies", "lpp", POLICY),
        definition("LauncherConfig", "launcherconfigs", "lcfg", CONFIG),
        definition(
            "InferenceServerConfig", "inferenceserverconfigs", "isc", SERVER_CONFIG, counted=False
        ),
    )
    return {
        f"{each['spec']['names']['plural']}.yaml": "# Written by scripts/generate_crds.py.\n"
        + yaml.dump(each, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
        for each in definitions
    }


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
