"""Finds the admission policies that the chart has installed."""

from typing import Literal

import msgspec
from msgspec import Struct, field

from cache.client import Client
from cache.errors import ApiError
from cache.resources import Resource
from controller.model.label_selector import LabelSelector
from controller.model.wire import Metadata


class _Constraints(Struct, rename="camel"):
    namespace_selector: LabelSelector = field(default_factory=LabelSelector)


class _Spec(Struct, rename="camel"):
    match_constraints: _Constraints = field(default_factory=_Constraints)


class AdmissionPolicy(Struct):
    metadata: Metadata
    spec: _Spec

    def covers(self, namespace: str) -> bool:
        selector = self.spec.match_constraints.namespace_selector
        return selector.matches({"kubernetes.io/metadata.name": namespace})


class _List(Struct):
    items: list[AdmissionPolicy]


async def admission_policies(
    client: Client, kind: Literal["validating", "mutating"], prefix: str
) -> list[AdmissionPolicy] | None:
    """Returns those whose name has the prefix, or None if the cluster lacks the API."""
    for version in ("v1", "v1beta1"):
        resource = Resource(
            f"admissionregistration.k8s.io/{version}", f"{kind}admissionpolicies", namespaced=False
        )
        try:
            listed = msgspec.json.decode(await client.request("GET", resource.path()), type=_List)
        except ApiError as error:
            if error.status != 404:
                return []
        else:
            return [each for each in listed.items if each.metadata.name.startswith(prefix)]
    return None
