"""What one run is, and the objects that it is made of."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from controller.cli.files.manifests import KINDS
from controller.model.names import Ref
from controller.model.quantity import GIB
from controller.sandbox import objects, vllm
from controller.sandbox.hardware import H100_MEBIBYTES
from controller.simulation.loads import Arrival
from controller.simulation.run import simulate
from controller.simulation.scenario import Scenario, Times, Traits
from controller.simulation.summary import summarize
from tests.starts.loads import LOADS
from tests.support.scenarios import BEGAN, in_namespace

CONFIG = "vllm"
SLEEPER = vllm.QWEN_7B._replace(host=31)
_OPTIONS = "--enable-sleep-mode --gpu-memory-utilization 0.85"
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
    "random": Fleet("4 nodes of 8 H100s; the device plugin gives a random one", 4, 8),
    "dra": Fleet("4 nodes of 8 H100s, with DRA", 4, 8, dra=True),
    "total": Fleet(
        "16 nodes of 2 H100s, a device plugin, and 16 launchers in all", 16, 2, total=16
    ),
}
STEADY = "steady"
SCENARIOS = {
    STEADY: "launchers boot in 2 s",
    "no-rollout": "launchers boot in 20 s",
    "direct": "as `no-rollout`, and the image is edited halfway",
    "staged": "as `no-rollout`, and a new image is staged, then promoted",
}


MODES = {
    "off": "no steering, with `maxInstances: 4`",
    "on": "steering alone, with `maxInstances: 4`",
    "auto": "`preload: auto`, with `maxInstances: 1`",
    "declared": "2 to 4 spares for each model, or 1 without DRA, with `maxInstances: 1`",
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
        return self.steering in ("auto", "declared")


class Scene:
    """`name` is its namespace and node pool, and the prefix of all that is cluster-wide."""

    def __init__(self, case, name, fleet=None, max_instances=None):
        self.case, self.name = case, name
        self.fleet, self.models = fleet or FLEETS[case.fleet], LOADS[case.load].names
        self._max_instances = max_instances or (1 if case.preloads else 4)
        self.node_names = [f"{name}-node-{number}" for number in range(self.fleet.nodes)]
        self._pool = {"pool": name}

    def nodes(self):
        return self._nodes({} if self.fleet.dra else {objects.GPU: self.fleet.gpus})

    def limit(self, hardware):
        """Makes the stand-ins enforce the memory of the GPUs, launchers and nodes."""
        hardware.gpu_mebibytes |= dict.fromkeys(self.node_names, H100_MEBIBYTES)
        hardware.sizes |= dict.fromkeys(self.models, SLEEPER)

    def manifests(self):
        yield self.config()
        total = {"total": str(self.fleet.total)} if self.fleet.total else {}
        yield objects.policy("pool", {CONFIG: self.fleet.gpus}, self._pool, annotations=total)
        for rank, model in enumerate(self.models):
            notes = {}
            if self.case.steering == "declared":
                notes["preload"] = str(max(4 - (rank + 1) // 2, 2) if self.fleet.dra else 1)
            options = f"--model {model} {_OPTIONS}"
            yield objects.server_config(model, CONFIG, 8100 + rank, options, notes)
        if self.fleet.dra:
            yield from self._claims()

    def config(self, image=objects.IMAGE, name=CONFIG):
        notes = {"off": {"steer": "false"}, "auto": {"preload": "auto"}}.get(self.case.steering, {})
        if self.case.scenario == "staged":
            # At the default of 10% of the nodes at a time, staging would outlast the load.
            notes["max-surge"] = "100%"
        if name != CONFIG:
            notes["next-for"] = CONFIG
        limits = {"memory": f"{(SLEEPER.host + 1) * self._max_instances}Gi"}
        container = {"resources": {"requests": {"memory": "1Gi"}, "limits": limits}}
        return objects.config(
            name, image, container, annotations=notes, max_instances=self._max_instances, **_SMALL
        )

    def requester(self, name, model):
        pod = objects.gpu_requester(
            name,
            model,
            claim_template=model if self.fleet.dra else "",
            steered=self.case.is_steered,
            node_labels=self._pool,
        )
        return pod | {"spec": pod["spec"] | _SMALL}

    def scenario(self):
        """Returns the same objects and times for the simulator."""
        by_kind = defaultdict(list)
        for item in self.manifests():
            by_kind[item["kind"]].append(in_namespace(item))
        return Scenario(
            self._nodes({objects.GPU: self.fleet.gpus}),
            *(by_kind[kind] for kind in KINDS),
            "dra" if self.fleet.dra else "random",
            Times(self.case.boot_seconds, 0, 0, 0.1, SIGNATURE_LAG, preloader=1),
            traits={Ref("ns", model): Traits(SLEEPER.host * GIB) for model in self.models},
        )

    def simulated(self, visits):
        """The hot share that `simulate` gives, for (seconds, model, seconds held) of each start."""
        if self.fleet.dra and not self.case.steers_devices:
            return None  # The scheduler then takes the first free device, which is not simulated.
        arrivals = [
            Arrival(BEGAN + at, Ref("ns", model), held) for at, model, held in sorted(visits)
        ]
        return summarize(simulate(replace(self.scenario(), seed=self.case.seed), arrivals))["hot"]

    def _nodes(self, gpus):
        labels = self._pool | {objects.GPU_MEMORY: str(H100_MEBIBYTES)}
        return [objects.node(name, gpus | {"memory": "1536Gi"}, labels) for name in self.node_names]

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
