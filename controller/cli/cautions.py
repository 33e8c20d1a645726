"""What `status` and `plan` warn of, whatever was asked."""

from contextlib import suppress

from cache.errors import ApiError
from cache.protocol import Identity, identify, pages
from cache.resources import PODS
from controller.cli.survey import Survey
from controller.planning.plan import config_missing
from controller.planning.revisions import REFUSED

_GO_POPULATOR = {
    "labelSelector": (
        "app.kubernetes.io/name=fma-controllers,app.kubernetes.io/component=launcher-populator"
    ),
    # Answered from the API server's cache, without another pass over every Pod in etcd.
    "resourceVersion": "0",
}


async def cautions(survey: Survey) -> list[str]:
    return [*_about_the_scope(survey), *_about_the_objects(survey), *await _about_rivals(survey)]


def _about_the_scope(survey: Survey) -> list[str]:
    in_use = {namespace for namespace, _ in (*survey.fleet.policies, *survey.fleet.configs)}
    return [
        f"namespace {namespace} has no LauncherConfig or policy; check -n, or try -A"
        for namespace in survey.namespaces
        if namespace and namespace not in in_use
    ]


def _about_the_objects(survey: Survey) -> list[str]:
    fleet, warnings = survey.fleet, []
    for ref, policy in sorted(fleet.policies.items()):
        named = sorted(policy.configs or ())
        texts = [config_missing(name) for name in named if (ref[0], name) not in fleet.revisions]
        if policy.rule and not fleet.types.count_selected(ref):
            texts.append("it selects no node; `explain NODE` says why")
        warnings += [f"policy {survey.title(*ref)}: {text}" for text in texts]
    for ref, revision in sorted(fleet.revisions.items()):
        texts = [revision.malformed, survey.reported(ref, REFUSED), *revision.warnings]
        warnings += [f"config {survey.title(*ref)}: {text}" for text in texts if text]
    return warnings


async def _about_rivals(survey: Survey) -> list[str]:
    rivals: list[Identity] = []
    for namespace in survey.namespaces:
        with suppress(ApiError):
            async for page in pages(survey.client, PODS.path(namespace), _GO_POPULATOR, 500):
                rivals += map(identify, page.items or ())
    return [
        f"FMA's Go populator runs as Pod {pod.namespace}/{pod.name}; it takes no Lease, so it must "
        "be stopped before launcher-populator serves that namespace"
        for pod in rivals
    ]
