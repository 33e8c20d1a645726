"""The settings that the controller shares with the commands that explain it."""

from dataclasses import fields, replace
from typing import Any

from controller.cli import flags
from controller.cli.flags import Flag, Kind, duration, whole
from controller.launcher.versions import AUTO, VERSIONS
from controller.runtime.settings import Settings
from controller.state.options import Options


def setting(name: str, kind: Kind, help: str) -> Flag:
    """Returns the flag for a field of `Options` or `Settings`, with that field's default."""
    field = name.replace("-", "_")
    return Flag(name, kind, help, getattr(Options if hasattr(Options, field) else Settings, field))


CONNECTION = (
    Flag(
        "kubeconfig",
        flags.TEXT,
        "Kubeconfig file. Else $KUBECONFIG, ~/.kube/config, or in-cluster.",
        "",
    ),
    Flag("context", flags.TEXT, "Kubeconfig context, if not the current one.", ""),
    Flag("user", flags.TEXT, "Kubeconfig user, if not the context's.", ""),
    Flag("cluster", flags.TEXT, "Kubeconfig cluster, if not the context's.", ""),
    Flag(
        "namespace",
        flags.NAMESPACES,
        "Namespaces to serve. By default the Pod's, or the context's.",
        short="-n",
    ),
    Flag("all-namespaces", flags.SWITCH, "Serve every namespace.", False, short="-A"),
)
TEMPLATES = (
    Flag("accelerators", flags.ACCELERATORS, "Rows that extend or override the accelerator table."),
    setting("kai-scheduler-name", flags.NAME, "The scheduler that runs gangs."),
    setting(
        "fma-version",
        flags.choice(AUTO, *VERSIONS),
        "The FMA version to assume until its binder creates a launcher. For v0.7, give v0.6.",
    ),
)
DECISIONS = (
    setting(
        "max-launchers-per-node", whole(1, 10_000, 256), "The largest count that a policy may give."
    ),
    setting(
        "stuck-scheduling-threshold",
        duration(0),
        "How long a launcher may be unscheduled before it counts as stuck.",
    ),
    setting(
        "stuck-starting-threshold",
        duration(0),
        "How long a scheduled launcher may be unready before it counts as stuck.",
    ),
    setting("replace-stuck", flags.SWITCH, "Replace stuck launchers, besides reporting them."),
    setting(
        "max-keys",
        whole(1, 10**7, 250_000),
        "The most pairs of node and config that policies may make.",
    ),
    setting("drain-labels", flags.LABELS, "More node labels that act as the drain annotation."),
    setting(
        "idle-memory-budget",
        flags.MEMORY,
        "The most memory that idle launchers may take on a node.",
    ),
    setting(
        "reclaim-across-namespaces",
        flags.SWITCH,
        "Delete idle launchers to make room for other namespaces' requesters too.",
    ),
)
HISTORY = (
    Flag("lease-name", flags.NAME, "The controller's Lease, if several releases run."),
    Flag(
        "lease-namespace", flags.NAMESPACE, "The Lease's namespace. By default it is searched for."
    ),
)
INSPECTING = (
    *CONNECTION,
    *(
        replace(flag, help=f"{flag.help} Unless given, the leader's value is used.")
        for flag in (*TEMPLATES, *DECISIONS)
    ),
    *HISTORY,
)
"""The flags of a command that reads the cluster."""


def options_from(values: dict[str, Any]) -> Options:
    return Options(**given_fields(Options, values))


def given_fields(target: type, values: dict[str, Any]) -> dict[str, Any]:
    names = (field.name for field in fields(target))
    return {name: values[name] for name in names if values.get(name) is not None}
