"""The `render` command."""

import json
from dataclasses import replace
from typing import Any

import click

from controller.cli.errors import BadInput, warn
from controller.cli.files.manifests import (
    CONFIG,
    Manifest,
    blaming,
    files_option,
    read_manifests,
    recursive_option,
)
from controller.cli.flags import with_flags
from controller.cli.shared_flags import TEMPLATES, options_from
from controller.cli.yaml_output import as_yaml
from controller.launcher.template import Template, build_template, launcher_pod, with_gpu_limit
from controller.launcher.versions import version_named
from controller.model.configs import decode_config
from controller.model.fields import show
from controller.model.names import is_label_value, is_object_name
from controller.state.options import Options
from controller.state.revisions import revise


@with_flags(TEMPLATES)
@click.command()
@files_option(required=True)
@recursive_option
@click.option("--node", required=True, metavar="NAME", help="The node that the Pods are for.")
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml")
@click.option(
    "-n", "--namespace", default="default", help="The namespace of configs that name none."
)
@click.option("--as-stored", is_flag=True, help="First fill in the API server's defaults.")
def render(
    files: tuple[str, ...],
    node: str,
    output: str,
    namespace: str,
    as_stored: bool,
    recursive: bool,
    **values: Any,
) -> None:
    """Print the launcher Pod of each LauncherConfig in a file. Needs no cluster."""
    if not is_object_name(node):
        raise BadInput(f"--node: {show(node)} is not a node's name; for example --node=gpu-node-1")
    options, pods = options_from(values), []
    version = version_named(options.fma_version)
    for given in read_manifests(files, (CONFIG,), recursive=recursive):
        manifest = replace(given, namespace=given.namespace or namespace)
        stored = _template(replace(manifest, spec=manifest.stored_spec()), options)
        template = stored if as_stored else _template(manifest, options)
        for warning in with_gpu_limit(template).warnings:
            warn(f"{manifest}: {warning}")
        if error := revise(decode_config(manifest.encoded()), None, options).error:
            warn(f"{manifest}: the controller would create no launcher from it: {error}")
        if not manifest.uid:
            warn(f"{manifest}: it has no metadata.uid, so its hashes differ from a stored config's")
        elif template.hash != stored.hash:
            warn(f"{manifest}: the API server's defaults will change its hashes; see --as-stored")
        hostname = node if is_label_value(node) else None
        pods.append(launcher_pod(template, node, hostname, version=version))
    listing = {"apiVersion": "v1", "kind": "List", "items": pods}
    if output == "json":
        click.echo(json.dumps(listing, indent=2))
    else:
        click.echo(as_yaml(listing), nl=False)


def _template(manifest: Manifest, options: Options) -> Template:
    with blaming(manifest):
        config = decode_config(manifest.encoded())
        return build_template(config, options.accelerators, options.kai_scheduler_name)
