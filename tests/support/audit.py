"""What the controller did, according to the API server."""

import json
from typing import NamedTuple

WRITES = ("create", "update", "patch", "delete")
POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived", "ResponseStarted"],
    "omitManagedFields": True,
    "rules": [
        {
            "level": "RequestResponse",
            "users": ["populator", "populator-b"],
            "verbs": list(WRITES),
            "resources": [{"resources": ["pods"]}, {"group": "scheduling.run.ai"}],
        },
        {"level": "Metadata", "users": ["populator", "populator-b"]},
        {"level": "Metadata", "userGroups": ["system:serviceaccounts"]},
        {"level": "None"},
    ],
}


class Call(NamedTuple):
    user: str
    verb: str
    resource: str
    namespace: str
    name: str
    code: int
    dry_run: bool
    received: str
    request: dict | None
    response: dict | None

    @property
    def stored(self):
        return self.verb in WRITES and self.code < 300 and not self.dry_run


class AuditLog:
    def __init__(self, path, *, from_now=False):
        self._path, self._calls = path, []
        self._position = path.stat().st_size if from_now else 0

    def calls(self):
        with self._path.open("rb") as file:
            file.seek(self._position)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._position += len(complete + newline)
        for line in complete.splitlines():
            # A killed server can leave half a line, which the next one then continues.
            start = line.rfind(b'{"kind":"Event","apiVersion":"audit.k8s.io/v1"')
            if start >= 0:
                self._calls.append(_call(json.loads(line[start:])))
        return list(self._calls)


def _call(entry):
    target = entry.get("objectRef", {})
    return Call(
        entry["user"]["username"],
        entry["verb"],
        "/".join(filter(None, (target.get("resource"), target.get("subresource")))),
        target.get("namespace", ""),
        target.get("name", ""),
        entry.get("responseStatus", {}).get("code", 0),
        "dryRun=" in entry["requestURI"],
        entry["requestReceivedTimestamp"],
        entry.get("requestObject"),
        entry.get("responseObject"),
    )
