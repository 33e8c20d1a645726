"""Where a kind of object lives in the API."""

from typing import NamedTuple


class Resource(NamedTuple):
    api_version: str
    plural: str
    namespaced: bool = True

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        """With no namespace, the path spans all of them."""
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"namespaces/{namespace}" if namespace and self.namespaced else ""
        parts = (root, self.api_version, scope, self.plural, name, subresource)
        return "/".join(filter(None, parts))

    def __str__(self) -> str:
        group = self.api_version.rpartition("/")[0]
        return f"{self.plural}.{group}" if group else self.plural


NODES = Resource("v1", "nodes", namespaced=False)
PODS = Resource("v1", "pods")
EVENTS = Resource("v1", "events")
LEASES = Resource("coordination.k8s.io/v1", "leases")
