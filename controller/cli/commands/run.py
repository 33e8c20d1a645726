"""The `run` command. Its flags are part of `--help`, so the controller itself is imported late."""

from typing import Any

import click

from controller.cli import flags
from controller.cli.errors import BadInput
from controller.cli.flags import Flag, choice, duration, whole, with_flags
from controller.cli.shared_flags import CONNECTION, DECISIONS, TEMPLATES, setting
from controller.model.duration import format_duration
from controller.runtime.settings import DEBUG_VERBOSITY

_MOMENT = duration(0.01)

TIMING = (
    setting(
        "node-grace",
        duration(0),
        "How long Ready launchers stay after a change of their node lowers its count.",
    ),
    setting(
        "demand-grace",
        duration(0),
        "How long launchers with sleepers stay after their requesters leave.",
    ),
    setting(
        "policy-grace",
        duration(0),
        "How long Ready launchers stay once their policy is gone, and staged ones their config.",
    ),
    setting(
        "suspect-grace",
        duration(0),
        "How long Ready launchers stay after a policy edit that looks like a typo.",
    ),
    setting(
        "min-ready",
        duration(0),
        "How long a staged canary must stay Ready before other nodes follow.",
    ),
    setting(
        "replace-backoff",
        _MOMENT,
        "The delay before replacing a launcher that failed again. It doubles each time.",
    ),
    setting(
        "replace-backoff-max", _MOMENT, "The longest delay before replacing a failed launcher."
    ),
    setting(
        "replace-backoff-reset",
        _MOMENT,
        "How long a launcher must be Ready to reset the replacement delay.",
    ),
    setting("refusal-backoff-max", _MOMENT, "The longest wait between tries of a refused create."),
    setting(
        "expectation-timeout",
        _MOMENT,
        "How long to wait for the watch to show our write before reading the Pod.",
    ),
)
FEATURES = (
    setting(
        "steer-devices",
        flags.SWITCH,
        "Point annotated DeviceClasses at the GPUs of a model's sleepers.",
    ),
    setting(
        "preloader-image",
        flags.TEXT,
        "The image of preloader Pods, which is this program's. Without it, nothing is preloaded.",
    ),
    setting(
        "preloader-priority-class",
        flags.NAME,
        "The PriorityClass of preloaders. It should be below the requesters', and never preempt.",
    ),
    setting(
        "preloader-pull-secrets",
        flags.NAMES,
        "Pull secrets for the preloader image, which each served namespace must have.",
    ),
    setting(
        "controller-owner", flags.SWITCH, "Set `controller: true` in launchers' owner reference."
    ),
    setting("bound-launcher-budget", flags.SWITCH, "Keep drains from evicting bound launchers."),
)
TRAFFIC = (
    setting("qps", flags.RATE, "Writes a second; 0 for no limit."),
    setting("burst", whole(1, 10**6, 400), "Writes allowed at once after a pause."),
    setting("max-in-flight", whole(1, 1000, 16), "Writes under way at one time."),
    setting("status-interval", _MOMENT, "The least time between status writes of one object."),
    setting("request-timeout", _MOMENT, "The longest wait for a reply."),
    setting(
        "watch-timeout",
        duration(1),
        "How long each watch runs. A silent one is replaced after 1.25 times this.",
    ),
    setting("page-size", whole(1, 100_000, 500), "Objects in each page of a list."),
)
LEADERSHIP = (
    setting("leader-elect", flags.SWITCH, "Write only while holding the Lease."),
    setting("lease-name", flags.NAME, "The Lease's name."),
    Flag(
        "lease-namespace",
        flags.NAMESPACE,
        "The Lease's namespace. By default the Pod's, the first served, or the context's.",
    ),
    setting("lease-duration", duration(1), "How long a standby waits for a silent leader."),
    setting("renew-deadline", duration(0.1), "How long a leader writes after its last renewal."),
)
OBSERVING = (
    setting(
        "metrics-host", flags.TEXT, "The address to serve metrics on. By default all interfaces."
    ),
    setting(
        "metrics-port", whole(0, 65535, 8002), "Serves /metrics, /healthz and /readyz; 0 for none."
    ),
    setting("debug-port", whole(0, 65535, 8003), "Serves /debug on loopback; 0 for none."),
    Flag(
        "log-format",
        choice("auto", "json", "text"),
        "With auto, text on a terminal and JSON elsewhere.",
        "auto",
    ),
    Flag(
        "v",
        whole(0, 100, 4),
        f"Verbosity; {DEBUG_VERBOSITY} or more adds debug lines.",
        0,
        short="-v",
    ),
)
_FLAGS = (
    *CONNECTION,
    *TEMPLATES,
    *DECISIONS,
    *FEATURES,
    *TIMING,
    *TRAFFIC,
    *LEADERSHIP,
    *OBSERVING,
)


_MAIN = (
    "namespace",
    "all-namespaces",
    "kubeconfig",
    "context",
    "idle-memory-budget",
    "steer-devices",
    "preloader-image",
    "replace-stuck",
)
MAIN_FLAGS = tuple(flag for name in _MAIN for flag in _FLAGS if flag.name == name)
TUNING_FLAGS = tuple(flag for flag in _FLAGS if flag.name not in _MAIN)
ALL_FLAGS = (*MAIN_FLAGS, *TUNING_FLAGS)


class _Run(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in (("Options of run", MAIN_FLAGS), ("Tuning of run", TUNING_FLAGS)):
            with formatter.section(title):
                formatter.write_dl([row for x in group if (row := x.option().get_help_record(ctx))])


@with_flags(ALL_FLAGS)
@click.command(
    cls=_Run, epilog="Each flag is also a variable: --metrics-port is POPULATOR_METRICS_PORT."
)
def run(**values: Any) -> None:
    """Run the controller. This is the default command."""
    if values["renew_deadline"] >= values["lease_duration"]:
        raise BadInput(
            f"--renew-deadline: {format_duration(values['renew_deadline'])} is not shorter than "
            f"--lease-duration, {format_duration(values['lease_duration'])}; for example "
            "--renew-deadline=10s --lease-duration=15s"
        )
    from controller.cli.serving import serve

    serve(values)
