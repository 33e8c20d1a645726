"""Users' workloads, and what `steer` makes of them."""

from click.testing import CliRunner

from controller.cli.main import main
from controller.sandbox import objects

OWN_TERM = {
    "weight": 5,
    "podAffinityTerm": {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "cache"}}},
}


def steer(*arguments, stdin=None):
    result = CliRunner().invoke(main, ["steer", *arguments], stdin)
    assert result.exit_code == 0, result.output
    return result.stdout


def workload(name, model, kind="Deployment"):
    pod, labels = objects.gpu_requester(name, model), {"app": name}
    metadata = {"labels": labels, "annotations": pod["metadata"]["annotations"]}
    template = {"metadata": metadata, "spec": pod["spec"]}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
