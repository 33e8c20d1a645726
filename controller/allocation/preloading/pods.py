"""Builds the job of a load, and the Pod and claim of its preloader."""

from typing import NamedTuple

from controller.allocation.preloading.desired import placement_of_model
from controller.allocation.preloading.loads import Load
from controller.launcher.model_specs import model_spec
from controller.launcher.preloader_pod import preloader_claim, preloader_pod
from controller.model.charges import Charge, charge_of
from controller.model.fields import Json
from controller.model.names import NVIDIA_GPU
from controller.model.preload_jobs import HiddenLauncher, Job
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster


class Manifests(NamedTuple):
    pod: Json
    claim: Json | None
    """Under DRA, the ResourceClaim to create for the Pod."""
    gpus: int

    @property
    def charge(self) -> Charge:
        """What the preloader costs a quota."""
        return charge_of(self.pod, self.gpus if self.claim else 0)


def job_of(cluster: Cluster, load: Load, name: str) -> Job:
    desired = load.desired
    spec = model_spec(desired.model, cluster.fma.preload_ports(desired.model))
    assert spec
    launchers = tuple(HiddenLauncher(each.uid, each.address) for each in load.launchers)
    return Job(
        2,
        name,
        load.key.node,
        load.key.config,
        desired.template_hash,
        spec,
        load.gpus,
        desired.profile.gpus,
        launchers,
        load.expected,
        load.skip,
    )


def manifests_of(cluster: Cluster, model: ServerConfig, job: Job) -> Manifests:
    options, node = cluster.options, cluster.types.nodes[job.node]
    claims = bool(job.expected) or not node.allocatable.get(NVIDIA_GPU)
    runs = {
        "image": options.preloader_image,
        "priorityClassName": options.preloader_priority_class,
        "imagePullSecrets": options.preloader_pull_secrets,
    }
    owner = {"kind": "InferenceServerConfig", "name": model.name, "uid": model.uid}
    staging = cluster.templates.staging_of(model.config_ref)
    is_staged = staging and staging.hash == job.template_hash
    revision = staging if is_staged else cluster.revisions.get(model.config_ref)
    pod = preloader_pod(
        job,
        placement_of_model(cluster, model),
        owner,
        runs,
        claims=claims,
        template=revision.template if revision else None,
        node=node,
        limit_ranges=cluster.limit_ranges.get(model.namespace, {}).values(),
    )
    claim = preloader_claim(job, aimed=bool(job.expected)) if claims else None
    return Manifests(pod, claim, job.gpus)
