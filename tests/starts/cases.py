"""What one run is, and the objects that it is made of."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from controller.cli.files.manifests import KINDS
from controller.model.names import Ref
from controller.sandbox import objects
from controller.simulation.loads import Arrival
from controller.simulation.run import simulate
from controller.simulation.scenario import Scenario, Times
from controller.simulation.summary import summarize
from tests.starts.loads import LOADS
from tests.support.scenarios import BEGAN, ROOMY, in_namespace

CONFIG = "vllm"
MAX_INSTANCES = 4
# FMA's sidecar polls every 2 s, so this is its mean.
SIGNATURE_LAG = 1.0
# The size of Pods decides how many runs an API server can carry.
_SMALL = {"automountServiceAccountToken": False}


class Fleet(NamedTuple):
    description: str
    nodes: int
    gpus: int
    """On each node, with one launcher for each."""
    dra: bool = False
    total: int | None = None

    @property
    def launchers(self):
        return self.total or self.nodes * self.gpus


FLEETS = {
    "random": Fleet("4 nodes of 8 GPUs; the device plugin gives a random one", 4, 8),
    "dra": Fleet("4 nodes of 8 GPUs, with DRA", 4, 8, dra=True),
    "total": Fleet("16 nodes of 2 GPUs, a device plugin, and 16 launchers in all", 16, 2, total=16),
}
STEADY = "steady"
SCENARIOS = {
    STEADY: "launchers boot in 2 s",
    "no-rollout": "launchers boot in 20 s",
    "direct": "as `no-rollout`, and the image is edited halfway",
    "staged": "as `no-rollout`, and a new image is staged, then promoted",
}


MODES = {
    "off": "no steering",
    "on": "steering, as by default",
    "learnt": "steering, and `preload: auto`",
    "declared": "steering, and 2 to 4 spares declared for each model, or 1 without DRA",
}


class Case(NamedTuple):
    scenario: str
    fleet: str
    load: str
    steering: str
    seed: int

    def __str__(self):
        what = f"{self.scenario}, {self.fleet}, {self.load}"
        return f"{what}, steering {self.steering}, seed {self.seed}"

    @property
    def boot_seconds(self):
        return 2 if self.scenario == STEADY else 20

    @property
    def steers_devices(self):
        return self.is_steered and FLEETS[self.fleet].dra

    @property
    def is_steered(self):
        return self.steering != "off"

    @property
    def preloads(self):
        return self.steering in ("learnt", "declared")


class Scene:
    """`name` is its namespace and node pool, and the prefix of all that is cluster-wide."""

    def __init__(self, case, name):
        self.case, self.name = case, name
        self.fleet, self.models = FLEETS[case.fleet], LOADS[case.load].names
        self.node_names = [f"{name}-node-{number}" for number in range(self.fleet.nodes)]
        self._pool = {"pool": name}

    def nodes(self):
        resources = {} if self.fleet.dra else {objects.GPU: self.fleet.gpus}
        return [objects.node(name, resources, self._pool) for name in self.node_names]

    def manifests(self):
        yield self.config()
        total = {"total": str(self.fleet.total)} if self.fleet.total else {}
        yield objects.policy("pool", {CONFIG: self.fleet.gpus}, self._pool, annotations=total)
        for rank, model in enumerate(self.models):
            notes = {"sleep-memory": "8Gi"}
            if self.case.steering == "declared":
                notes["preload"] = str(max(4 - (rank + 1) // 2, 2) if self.fleet.dra else 1)
            options = f"--model {model} {ROOMY}"
            yield objects.server_config(model, CONFIG, 8100 + rank, options, notes)
        if self.fleet.dra:
            yield from self._claims()

    def config(self, image=objects.IMAGE, name=CONFIG):
        notes = {"off": {"steer": "false"}, "learnt": {"preload": "auto"}}.get(
            self.case.steering, {}
        )
        if not self.fleet.dra:
            notes["max-sleepers-per-gpu"] = str(MAX_INSTANCES)
        if self.case.scenario == "staged":
            # At the default of 10% of the nodes at a time, staging would outlast the load.
            notes["max-surge"] = "100%"
        if name != CONFIG:
            notes["next-for"] = CONFIG
        return objects.config(name, image, annotations=notes, max_instances=MAX_INSTANCES, **_SMALL)

    def requester(self, name, model):
        pod = objects.gpu_requester(
            name,
            model,
            claim_template=model if self.fleet.dra else "",
            steered=self.case.is_steered,
            node_labels=self._pool,
        )
        return pod | {"spec": pod["spec"] | _SMALL}

    def simulated(self, visits):
        """The hot share that `simulate` gives, for (seconds, model, seconds held) of each start."""
        fleet, by_kind = self.fleet, defaultdict(list)
        for item in self.manifests():
            by_kind[item["kind"]].append(in_namespace(item))
        if fleet.dra and not self.case.steers_devices:
            return None  # The scheduler then takes the first free device, which is not simulated.
        scenario = Scenario(
            [objects.node(x, {objects.GPU: fleet.gpus}, self._pool) for x in self.node_names],
            *(by_kind[kind] for kind in KINDS),
            "dra" if fleet.dra else "random",
            Times(self.case.boot_seconds, 0, 0, 0.1, SIGNATURE_LAG, preloader=1),
        )
        arrivals = [
            Arrival(BEGAN + at, Ref("ns", model), held) for at, model, held in sorted(visits)
        ]
        runs = (simulate(replace(scenario, seed=seed), arrivals) for seed in range(3))
        return fmean(summarize(each)["hot"] for each in runs)

    def _claims(self):
        any_gpu, uncrowded = f"{self.name}-any", f"{self.name}-uncrowded"
        yield from map(objects.device_class, (any_gpu, objects.GPU_DRIVER))
        if not self.case.is_steered:
            yield from (objects.claim_template(model, [any_gpu]) for model in self.models)
            return
        yield objects.device_class(uncrowded, {"uncrowded": "true"})
        for model in self.models:
            asleep = f"{self.name}-{model}"
            yield objects.device_class(asleep, {"asleep": f"{self.name}/{model}"})
            yield objects.claim_template(model, [asleep, uncrowded, any_gpu])
