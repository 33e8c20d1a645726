"""Arguments for building a preloader's Pod."""

import msgspec


class _Job(msgspec.Struct):
    name: str = "preloader"
    node: str = "n1"
    gpus: int = 2
    expected: tuple = ()


JOB = _Job()
OWNER = {"kind": "InferenceServerConfig", "name": "chat", "uid": "uid"}
RUNS = {"image": "example.test/populator:1", "priorityClassName": "", "imagePullSecrets": ["ours"]}
