"""The `steer` command."""

from typing import Any

import click

from controller.cli import flags
from controller.cli.errors import BadInput, warn
from controller.cli.files.manifests import files_in, files_option, recursive_option
from controller.cli.flags import Flag, whole
from controller.cli.steering.filter import steer_files
from controller.cli.steering.patches import (
    WORKLOAD_KINDS,
    Dra,
    Target,
    component,
    resources_for,
    workload_patch,
)
from controller.cli.yaml_output import as_yaml
from controller.launcher.kai import DEFAULT_SCHEDULER
from controller.model import names
from controller.model.fields import Json, show
from controller.model.names import Ref

_FLAGS = (
    Flag(
        "namespace",
        flags.NAMESPACE,
        "With --dra, the namespace of workloads that name none.",
        "",
        short="-n",
    ),
    Flag(
        "kai-scheduler-name",
        flags.NAME,
        "KAI's scheduler name. --dra refuses its workloads.",
        DEFAULT_SCHEDULER,
    ),
    Flag("gpus", whole(1, 32, 2), "With ISC and --dra, the GPUs of one requester."),
    Flag("container", flags.NAME, "With ISC and --dra, the container that gets the GPUs."),
)


@click.command(params=[flag.option(from_environment=False) for flag in _FLAGS])
@files_option(required=False)
@recursive_option
@click.argument("words", metavar="[ISC[=KIND/NAME]]...", nargs=-1)
@click.option("--dra", is_flag=True, help="Steer to the GPU too. Needs --steer-devices on run.")
@click.option(
    "-o",
    "--output",
    type=click.Choice(["patch", "resources", "kustomize"]),
    help="With ISC: one patch; the DeviceClasses and claim templates; or a kustomize Component.",
)
def steer(
    files: tuple[str, ...], words: tuple[str, ...], output: str | None, dra: bool, **values: Any
) -> None:
    """Print manifests with what sends their requesters to their model's sleepers.

    It needs no cluster. Where the chart's admission policy is installed, only DRA needs it.

    \b
      launcher-populator steer -f models.yaml | kubectl apply -f -

    Given an InferenceServerConfig instead, it prints a patch for `kubectl patch --patch-file`, for
    the Deployment of that name or for KIND/NAME. It cannot see that workload, so prefer -f.
    """
    if bool(files) == bool(words):
        raise BadInput("give either -f FILE, or the names of InferenceServerConfigs")
    if words:
        click.echo(as_yaml(*_by_name(words, output, dra, values)), nl=False)
        return
    if output or values["gpus"] or values["container"]:
        raise BadInput("-o, --gpus and --container do not go with -f, which reads the files")
    found, kai = files_in(files, values["recursive"]), values["kai_scheduler_name"]
    steered = steer_files(found, values["namespace"], dra=dra, kai_scheduler=kai)
    click.echo(steered.encode(), nl=False)  # As bytes, so that no locale changes them.


def _by_name(
    words: tuple[str, ...], output: str | None, dra: bool, values: dict[str, Any]
) -> list[Json]:
    targets = _targets(words, values["namespace"])
    needed = ("namespace", "gpus") if output == "resources" else ("namespace", "gpus", "container")
    if missing := [f"--{name}" for name in needed if dra and not values[name]]:
        raise BadInput(f"--dra needs {' and '.join(missing)}, which -f would read from your files")
    devices = Dra(values["gpus"], values["container"]) if dra else None
    if output == "resources" and not devices:
        raise BadInput("-o resources needs --dra; without it there are only patches")
    if dra and not output:
        raise BadInput("--dra needs -o resources, and then -o patch or -o kustomize; or use -f")
    if devices:
        warn("do not use --dra with KAI or Kueue: one counts its claim as 0 GPUs, one refuses it")
    if devices and output == "resources":
        return resources_for(targets, devices)
    if output != "kustomize" and len(targets) > 1:
        raise BadInput("a patch is for one workload; for several, use -f or -o kustomize")
    warn(
        "this replaces the workload's own preferred podAffinity and podAntiAffinity terms; "
        "-f keeps them"
    )
    is_component = output == "kustomize"
    return [component(targets, devices) if is_component else workload_patch(targets[0], devices)]


def _targets(words: tuple[str, ...], namespace: str) -> list[Target]:
    kinds = {kind.lower(): kind for kind in WORKLOAD_KINDS}
    by_workload: dict[tuple[str, str], Target] = {}
    for word in words:
        model, equals, workload = word.partition("=")
        kind, _, name = workload.partition("/") if equals else ("Deployment", "", model)
        if not names.is_object_name(model):
            raise BadInput(f"{show(model)} is not the name of an InferenceServerConfig")
        if kind.lower() not in kinds or not names.is_object_name(name):
            raise BadInput(
                f"{show(workload)} is not KIND/NAME with a kind of {', '.join(WORKLOAD_KINDS)}; "
                f"for example {model}=Deployment/requesters"
            )
        target = Target(Ref(namespace, model), kinds[kind.lower()], name)
        if (other := by_workload.setdefault((target.kind, name), target)) != target:
            raise BadInput(f"{target.kind} {name} is given for both {other.model.name} and {model}")
    return list(by_workload.values())
