"""Applies files to an inspector, as `kubectl apply` would apply them to the cluster."""

import json
from contextlib import suppress
from dataclasses import replace

from controller.cli.errors import BadInput
from controller.cli.files.manifests import CONFIG, POLICY, Manifest, blaming
from controller.cli.inspector import Inspector
from controller.engine.changes import AssumedDryRun, Changed
from controller.launcher.template import tolerations_of
from controller.model.configs import Config, decode_config
from controller.model.fields import InvalidError
from controller.model.names import Ref
from controller.model.nodes import Toleration
from controller.model.population_policies import Policy, decode_policy
from controller.model.server_configs import decode_server_config
from controller.state.options import Options
from controller.state.revisions import DryRun, DryRunResult, Revision, revise

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def check(manifest: Manifest, options: Options) -> None:
    """Raises BadInput for an object that the controller would not use. It needs no cluster."""
    with blaming(manifest):
        if manifest.kind == POLICY:
            errors = _policy(manifest, options).errors
        elif manifest.kind == CONFIG:
            errors = (revise(decode_config(manifest.encoded()), None, options).error,)
        else:
            errors = decode_server_config(manifest.encoded()).preload.errors
        if any(errors):
            raise InvalidError("; ".join(errors))


def in_namespace(inspector: Inspector, manifest: Manifest) -> Manifest:
    """Gives an object the namespace that it would go to. Raises BadInput if that was not read."""
    manifest = replace(manifest, namespace=manifest.namespace or inspector.home)
    if not inspector.shows(manifest.namespace):
        raise BadInput(
            f'{manifest}: metadata.namespace: "{manifest.namespace}" is not among those given '
            "with --namespace"
        )
    return manifest


def apply(inspector: Inspector, manifest: Manifest) -> None:
    cluster, manifest = inspector.cluster, in_namespace(inspector, manifest)
    ref = Ref(manifest.namespace, manifest.name)
    if manifest.kind == POLICY:
        old_policy = cluster.policies.get(ref)
        inspector.apply(Changed(old_policy, _policy(_over(old_policy, manifest), cluster.options)))
    elif manifest.kind == CONFIG:
        old_config = cluster.configs.get(ref)
        stored = replace(_over(old_config, manifest), spec=manifest.stored_spec())
        before = dict(cluster.revisions)
        inspector.apply(Changed(old_config, decode_config(stored.encoded())))
        for config, revision in list(cluster.revisions.items()):
            if revision.untried:
                written = revision.dry_run
                added = _added_by_admission(before.get(cluster.templates.live_of(config)))
                tolerations = (*written.tolerations, *added)
                accepted = DryRun(DryRunResult.ACCEPTED, "", tolerations, (), written.requests)
                inspector.apply(AssumedDryRun(config, accepted))
    else:
        old_model = cluster.inventory.server_configs.get(ref)
        inspector.apply(Changed(old_model, decode_server_config(manifest.encoded())))


def _added_by_admission(live: Revision | None) -> list[Toleration]:
    """Returns the tolerations that admission added, which a new template would get too."""
    if live is None or live.template is None:
        return []
    written = tolerations_of(live.template.pod)
    return [each for each in live.dry_run.tolerations if each not in written]


def _policy(manifest: Manifest, options: Options) -> Policy:
    return decode_policy(manifest.encoded(), options.accelerators, options.max_launchers_per_node)


def _over(live: Policy | Config | None, manifest: Manifest) -> Manifest:
    """Merges a manifest over the live object, keeping its UID and annotations set by others."""
    if live is None:
        return replace(manifest, uid="")
    applied = {}
    with suppress(KeyError, TypeError, ValueError):
        applied = dict(json.loads(live.meta.annotations[LAST_APPLIED])["metadata"]["annotations"])
    kept = {name: value for name, value in live.meta.annotations.items() if name not in applied}
    return replace(manifest, uid=live.meta.uid, annotations=kept | manifest.annotations)
