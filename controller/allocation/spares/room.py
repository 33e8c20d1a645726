"""Which of a node's launchers can take one more sleeper, and which sleepers must go for it."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import product
from typing import NamedTuple

from controller.allocation.account import budget_of
from controller.allocation.fit import memory_of
from controller.allocation.key_view import Role, role_in
from controller.allocation.sleepers import Sleeper
from controller.launcher.template import Template, memory_limit
from controller.model import names
from controller.model.instances import MOST_INSTANCES
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.model.requests import MEMORY
from controller.model.server_configs import ServerConfig
from controller.state.cluster import Cluster

SLEEPERS_PER_GPU = 2

_NO_LAUNCHER = "no launcher there is idle and Ready, with known contents"
_UNKNOWN_SIZE = f"a model with no {names.SLEEP_MEMORY} shares no launcher, and no launcher is empty"


class Fit(NamedTuple):
    launcher: Launcher
    gpus: tuple[str, ...]
    victims: tuple[Sleeper, ...]
    loss: float
    """What the victims are worth."""


class Room:
    """The launchers of one template on one node. `take` notes a load that is planned."""

    def __init__(
        self, cluster: Cluster, key: Key, template: Template, worth: Callable[[Sleeper], float]
    ) -> None:
        self._cluster, self._worth, self._limit = cluster, worth, memory_limit(template)
        self.node, config = cluster.types.nodes[key.node], cluster.configs[key.config_ref]
        self.max_instances = min(config.max_instances, MOST_INSTANCES)
        self.most_per_gpu = config.options.max_sleepers_per_gpu or SLEEPERS_PER_GPU
        self._on_node = [each for each in cluster.occupancy.launchers_on(key.node) if each.live]
        self._held = {
            x.uid: [Sleeper(x, each) for each in cluster.inventory.sleepers(x) or ()]
            for x in self._on_node
        }
        self.own = [x for x in self._on_node if x.key == key and x.template_hash == template.hash]
        self.open = [
            each
            for each in sorted(self.own, key=lambda each: each.name)
            if each.idle and each.ready and each.address and self._can_take_more(each)
        ]
        # A config's other templates are on their way in or out, and are counted by themselves.
        others = (x for x in self._on_node if x.key != key and role_in(cluster, x) is not Role.OLD)
        self.sleepers = [each for x in (*self.own, *others) for each in self._held[x.uid]]
        self._taken: set[str] = set()
        self._added: Counter[str] = Counter()  # memory, by launcher

    def fit(
        self, model: ServerConfig, gpus: tuple[str, ...], most_loss: float | None, crowd: int = 0
    ) -> Fit | str:
        """Returns the best place, or why there is none. With no `most_loss`, nothing may go.

        `crowd` raises the limit of sleepers on a GPU.
        """
        rivals = [each for each in self._evictable(gpus) if each.instance.digest != model.digest]
        return self._best(model, gpus, self.open, self._losses(rivals, most_loss), most_loss, crowd)

    def fit_paired(
        self, model: ServerConfig, gpu: str, free: Collection[str], most_loss: float | None
    ) -> Fit | str | None:
        """As `fit`, in the GPU's own launcher, and with victims on any `free` GPU.

        Returns None if the model is there already.
        """
        if (launcher := self._pairs.get(gpu)) not in self.open:
            return _NO_LAUNCHER
        assert launcher
        own = [each for each in self.sleepers if each.instance.digest == model.digest]
        if any(each.launcher is launcher and each.instance.gpus == (gpu,) for each in own):
            return None
        # Its copies in the wrong launcher are being replaced.
        near = [
            x for x in self._evictable(free) if x.launcher is launcher or gpu in x.instance.gpus
        ]
        losses = {each: 0.0 for each in near if each in own and most_loss is not None}
        losses |= self._losses([each for each in near if each not in own], most_loss)
        return self._best(model, (gpu,), [launcher], losses, most_loss, 0)

    @cached_property
    def _pairs(self) -> dict[str, Launcher]:
        """A launcher for each GPU. A bind then hides only the sleepers of the GPU that it takes."""
        contents = self._cluster.inventory.contents
        votes = Counter(
            (gpu, each.uid)
            for each in self.own
            if each.uid in contents
            for instance in contents[each.uid].running or ()
            for gpu in instance.gpus
        )
        pairs, unpaired = dict[str, Launcher](), {each.uid: each for each in self.own}
        rest = product(self._cluster.gpus.order(self.node.name), sorted(unpaired))
        for gpu, uid in (*sorted(votes, key=lambda pair: (-votes[pair], pair)), *rest):
            if gpu not in pairs and uid in unpaired:
                pairs[gpu] = unpaired.pop(uid)
        return pairs

    def _evictable(self, held: Collection[str]) -> list[Sleeper]:
        """Only on the preloader's own GPUs can no requester wake a sleeper as it is deleted."""
        on_held = (x for x in self.sleepers if x.instance.gpus and {*x.instance.gpus} <= {*held})
        return [each for each in on_held if each.launcher in self.open]

    def _losses(self, rivals: list[Sleeper], most: float | None) -> dict[Sleeper, float]:
        """Returns the sleepers that may go with their worth, the cheapest first."""
        if most is None:
            return {}
        worths = ((x, self._worth(x)) for x in rivals)
        return {
            x: worth
            for x, worth in sorted(worths, key=lambda each: each[1])
            if worth < math.inf and worth <= most
        }

    def _best(
        self,
        model: ServerConfig,
        gpus: tuple[str, ...],
        launchers: list[Launcher],
        losses: dict[Sleeper, float],
        most_loss: float | None,
        crowd: int,
    ) -> Fit | str:
        fits, why, most = [], _NO_LAUNCHER, max(self.most_per_gpu, crowd)
        on_gpus = [each for each in self.sleepers if not {*gpus}.isdisjoint(each.instance.gpus)]
        for launcher in (each for each in launchers if each.uid not in self._taken):
            victims = self._victims(launcher, model, list(losses), (gpus, on_gpus, most))
            if isinstance(victims, str):
                why = victims
            elif (loss := sum(map(losses.__getitem__, victims))) <= (most_loss or 0):
                fits.append(Fit(launcher, gpus, tuple(victims), loss))
            else:
                why = "the sleepers there are worth more"
        return min(fits, key=self._cost) if fits else why

    def take(self, fit: Fit, model: ServerConfig) -> None:
        self._taken.add(fit.launcher.uid)
        self._added[fit.launcher.uid] += model.preload.sleep_memory or 0
        for victim in fit.victims:
            self._held[victim.launcher.uid].remove(victim)
            self.sleepers.remove(victim)

    def _can_take_more(self, launcher: Launcher) -> bool:
        inventory = self._cluster.inventory
        contents = inventory.contents.get(launcher.uid)
        if launcher.uid in inventory.leaving or (contents and contents.has_stopped):
            return False
        return inventory.sleepers(launcher) is not None

    def _cost(self, fit: Fit) -> tuple[float, int, int, int]:
        """A bind hides all of a launcher's sleepers, so those of one GPU belong together."""
        staying = [x for x in self._held[fit.launcher.uid] if x not in fit.victims]
        together = sum({*each.instance.gpus} == {*fit.gpus} for each in staying)
        return fit.loss, len(fit.victims), len(staying) - together, -together

    def _victims(
        self,
        launcher: Launcher,
        model: ServerConfig,
        cheapest: list[Sleeper],
        crowding: tuple[tuple[str, ...], list[Sleeper], int],
    ) -> list[Sleeper] | str:
        staying, victims = list(self._held[launcher.uid]), list[Sleeper]()

        def evict(candidates: Iterable[Sleeper]) -> bool:
            among = list(candidates)
            victim = next((x for x in cheapest if x in among and x not in victims), None)
            if victim:
                victims.append(victim)
            if victim in staying:
                staying.remove(victim)
            return victim is not None

        size = model.preload.sleep_memory
        for each in list(staying):
            other = self._model_of(each)
            if (other is None or other.port == model.port) and not evict([each]):
                return f"the launchers there have an instance on port {model.port}"
            if each in staying and not (size and self._size(each)) and not evict([each]):
                return _UNKNOWN_SIZE
        while len(staying) >= self.max_instances:
            if not evict(staying):
                return "the launchers there hold maxInstances sleepers, which are worth more"
        while size and size + sum(map(self._size, staying)) > self._limit:
            if not evict(staying):
                return "it would exceed a launcher's memory limit"
        gpus, on_gpus, most = crowding
        for gpu in gpus:
            crowd = [each for each in on_gpus if gpu in each.instance.gpus]
            # The binder knows no such limit. Where it has gone past it, one may replace another.
            if len(crowd) >= most and not any(x in victims for x in crowd) and not evict(crowd):
                return "the GPUs there hold max-sleepers-per-gpu sleepers, which are worth more"
        return self._lack_on_node(launcher, size or 0, victims) or victims

    def _lack_on_node(self, target: Launcher, size: int, victims: list[Sleeper]) -> str:
        """A launcher takes the larger of its request and its sleepers' memory."""
        used = idle = growth = 0
        for each in self._on_node:
            held, request = self._held[each.uid], memory_of(each.requests)
            before = sum(map(self._size, held)) + self._added[each.uid]
            gone = sum(self._size(x) for x in victims if x.launcher is each)
            after = max(before - gone + size * (each is target), request)
            used, idle = used + after, idle + after * each.idle
            growth += after - max(before, request)
        budget = budget_of(self._cluster, self.node)
        if growth > 0 and budget is not None and idle > budget:
            return "it would exceed the node's idle memory budget"
        if growth > 0 and used > self.node.allocatable.get(MEMORY, used):
            return "it would exceed the node's memory"
        return ""

    def _model_of(self, sleeper: Sleeper) -> ServerConfig | None:
        return next(iter(self._cluster.inventory.models_of(*sleeper)), None)

    def _size(self, sleeper: Sleeper) -> int:
        return self._cluster.inventory.memory_of(*sleeper)
