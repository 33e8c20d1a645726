"""A large modelled fleet under `auto`, whose models are asleep already, as after a restart."""

import math
from contextlib import contextmanager
from cProfile import Profile
from itertools import cycle
from types import MethodType

from controller.engine.changes import Resign
from controller.engine.context import Setup
from controller.engine.engine import Engine
from controller.model import names
from controller.model.instances import Instance
from controller.model.pods import Models
from controller.planning.actions import Create, Delete
from controller.sandbox.instances import signature
from controller.sandbox.objects import gpu_uuid
from tests.unit.fleets import Fleet
from tests.unit.pool import GIB, instance_id

GPUS = 8


class SleepingFleet(Fleet):
    """Each node has 8 GPUs under DRA, `sleepers` launchers with one model each, and 2 empty ones.

    Its engine does not lead until `take_over`. The modelled binder does not know these sleepers.
    """

    def __init__(self, nodes, models, sleepers=6):
        super().__init__(0, memory="2Ti", notes={"preload": "auto"})
        self.engine.apply(Resign(), self.now)
        # Nodes' Pods are listed again at a fixed rate, which is no part of any event's cost.
        self.engine.setup = Setup(release="test", node_pods_interval=math.inf)
        in_turn = cycle([self.set_model(f"m{number}") for number in range(models)])
        for node in (f"n{number}" for number in range(nodes)):
            self.set_node(node, gpus=GPUS, resources={"memory": "2Ti"})
            for number in range(sleepers):
                self._add_sleeper(node, next(in_turn), gpu_uuid(node, number % GPUS))
            for number, labels in enumerate(((names.WARM,), ())):
                name = f"{node}-empty{number}"
                self.add_launcher(
                    node, name=name, address=name, models=Models.NONE, steering_labels=labels
                )

    def take_over(self):
        """Leads, until every node is listed and every sleeper measured."""
        self.start()
        self.after(150)
        assert not self.done[Create] + self.done[Delete]

    def wake(self, node):
        """Binds one of the node's sleepers to a new requester, and returns its launcher's name."""
        launcher = next(x for x in self.store.launchers_on(node) if x.inventory and x.idle)
        (held,) = launcher.inventory
        requester = self.request(f"for-{launcher.name}", node, held.model)
        self.bind(launcher.name, requester.name, *held.gpus)
        self.after(30)
        return launcher.name

    def put_to_sleep(self, launcher):
        self.unbind(launcher)
        self.after(2)
        assert any(
            x.startswith(names.ASLEEP_PREFIX) for x in self.launchers[launcher].steering_labels
        )

    def begin_load(self, model):
        """Adds a model, and lets time pass until its preloader is about to report."""
        self.set_model(model)
        self.until(lambda: any(x.running for x in self.preloaders()))
        times = self.world.hardware.times
        self.after(times.preloader + times.load + times.sleep - 2)
        assert not self.available(model)

    def end_load(self, model):
        self.after(10)
        assert self.available(model) and not self.preloaders()

    def engine_calls_for(self, event):
        """Counts the function calls of the engine, and not those of the modelled cluster."""
        profile = Profile()

        @contextmanager
        def profiling():
            with profile:
                yield

        self.around_engine(profiling)
        event()
        return sum(entry.callcount for entry in profile.getstats())

    def around_engine(self, context):
        """Has the engine's calls run in `context()`, a `contextmanager`."""
        for name in ("apply", "step", "record", "next_wake"):
            plain = MethodType(getattr(Engine, name), self.engine)
            setattr(self.engine, name, context()(plain))

    def _add_sleeper(self, node, model, gpu):
        held = Instance(instance_id(model.name, gpu), model.name, model.digest, (gpu,), 1, 1)
        name = self.add_launcher(
            node,
            signature=signature([held.id]),
            inventory=(held,),
            steering_labels=(names.asleep_label(model.name),),
        ).name
        self.world.launchers.by_name[name].pinned[held.id] = 31 * GIB
