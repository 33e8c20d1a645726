"""Drives an engine in the simulator's in-memory cluster, where the test does all by hand."""

from collections import Counter
from cProfile import Profile

from msgspec import structs

from controller.engine.changes import Lead, Listed
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.engine.writes import PatchStatus
from controller.model import names
from controller.model.devices import decode_slice
from controller.model.instances import Binding
from controller.model.names import Key
from controller.model.occupants import Occupant
from controller.model.pods import Launcher, Models
from controller.model.quantity import UNIT
from controller.model.requesters import Requester
from controller.model.server_configs import decode_server_config
from controller.planning.actions import Delete
from controller.sandbox import objects
from controller.sandbox.instances import signature
from controller.simulation.api import Api
from controller.simulation.scheduler import refusal
from controller.simulation.store import Store
from controller.simulation.store import identity as identity
from controller.simulation.virtual_clock import VirtualClock
from controller.state import saved
from controller.state.options import Options
from tests.unit import builders
from tests.unit.builders import NOW, encoded

STEERED = {names.STEER: "true"}
ALL_LISTED = Listed({"": (0, 0)})
UNANSWERED = object()
GIB = 2**30 * UNIT


def instance_id(model, gpu):
    return f"I{model}-{gpu}i"


def forwarded(part, name):
    """A property that reads and sets an attribute of one of the pool's parts."""
    return property(
        lambda self: getattr(getattr(self, part), name),
        lambda self, value: setattr(getattr(self, part), name, value),
    )


class Pool:
    """The `set_*` methods are for config `c` and policy `p`, unless they are told otherwise.

    A new launcher is Ready at once, and nothing else acts. `ModelledPool` has the other actors.
    """

    engine, now = forwarded("clock", "engine"), forwarded("clock", "now")
    records, launchers = forwarded("store", "records"), forwarded("store", "launchers")
    other_pods, pods_on = forwarded("store", "other_pods"), forwarded("store", "pods_on")
    may_list, outcome_of = forwarded("api", "may_list"), forwarded("api", "outcome_of")
    admit = forwarded("api", "admit")
    """Returns a Failure for the create or the dry run of a Pod, or UNANSWERED."""

    def __init__(self, *records, **options):
        store = Store(VirtualClock(Engine(Options(**options)), NOW))
        self._attach(store, Api(store))
        self.api.mutate = self._started
        self.boot = lambda launcher: launcher
        """What a new launcher turns into. It is given one that is Ready."""
        self.schedules = False
        """Whether a new launcher stays pending while its node lacks room for it."""
        store.watchers.append(self._reschedule)
        self.put(*records)

    def _attach(self, store, api):
        self.store, self.clock, self.api = store, store.clock, api
        self.done, self.statuses = Counter(), {}
        self.events, self.deleted, self.unanswered = [], [], []
        self._versions = iter(self.clock.number, None)
        carry_out = api.outcome_of
        api.outcome_of = lambda write: self._noted(carry_out(write))

    @property
    def cluster(self):
        return self.engine.cluster

    # Acting

    def put(self, *records):
        stored = [self.store.put(record) for record in records]
        return stored[-1] if stored else None

    def remove(self, *records):
        for record in records:
            self.store.remove(record)

    def set_node(self, name, labels=None, *, gpus=0, resources=None, drained=False, **spec):
        node = builders.node(name, resources, labels, **spec)
        self.put(structs.replace(node, draining=drained))
        if gpus:
            self.put(decode_slice(encoded(objects.resource_slice(name, gpus))))

    def set_config(self, annotations=None, **given):
        self.put(builders.config(annotations=annotations, **given))

    def set_policy(self, launchers, **annotations):
        notes = {name.replace("_", "-"): str(value) for name, value in annotations.items()}
        self.put(builders.policy("p", {"c": launchers}, annotations=notes))

    def set_model(self, name, options=None, config="c", namespace="ns"):
        item = objects.server_config(name, config, options=options or f"--model {name}")
        return self.put(decode_server_config(encoded(item, namespace)))

    def add_launcher(self, node, template_of="c", **fields):
        """One that we did not create, with a sleeper of unknown name."""
        revision = self.cluster.revisions[fields.get("namespace", "ns"), template_of]
        given = {"config": revision.template.config, "models": Models.SOME}
        given |= {"requests": revision.dry_run.requests}
        return self.put(builders.launcher(revision.hash, node=node, **given | fields))

    def change(self, name, **fields):
        return self.put(structs.replace(self.launchers[name], **fields))

    def request(self, name, node, model, namespace="ns"):
        """As in FMA, the requester shows no GPUs before its bind."""
        return self.put(Requester(namespace, node, name, name, model, self.now))

    def bind(self, launcher, requester, gpu, *, serving=True):
        namespace = self.launchers[launcher].namespace
        model = self.records["Pod", namespace, requester].server_config
        options = self.records["ServerConfig", namespace, model].options
        binding = Binding(instance_id(model, gpu), model, (gpu,), options)
        self.change(
            launcher, requester=f"{requester} {requester}", binding=binding, serving=serving
        )

    def sign(self, launcher, ids):
        self.change(launcher, models=Models.SOME, signature=signature(ids))

    def unbind(self, launcher):
        bound = self.launchers[launcher]
        self.remove(self.records["Pod", bound.namespace, bound.requester_uid])
        self.change(launcher, requester="", binding=None, serving=False)

    def add_other_pod(self, node, gibibytes):
        """One that is no launcher, so that only a list of the node's Pods shows it."""
        requests = (("memory", gibibytes * GIB),)
        pod = Occupant(f"other{next(self._versions)}", "batch", requests, created=self.now)
        self.other_pods.setdefault(node, []).append(pod)

    def schedule(self, node):
        for name in self.on(node):
            pod = self.launchers[name]
            if pod.unschedulable and not refusal(self.store, pod):
                self.change(name, unschedulable="", scheduled_at=self.now, ready_since=self.now)

    # Driving

    def start(self, history=None, *, writing=True):
        self.engine.apply(ALL_LISTED, self.now)
        self.engine.apply(Lead({"": history} if history else {}), self.now)
        self.settle(writing=writing)
        return self

    def history(self):
        """As another replica would read it."""
        return saved.decode(saved.encode(self.engine.leader_loop.history(self.now))[0])

    def crash(self):
        """Leaves a new engine that has listed everything, and does not lead."""
        self.unanswered = []
        self.store.replace_engine()

    def restart(self, *, with_history=True):
        history = self.history() if with_history else None
        self.crash()
        self.start(history)

    def settle(self, *, writing=True):
        """Without `writing`, it only plans."""
        self.events += run_until_idle(self.engine, self.now, self.send if writing else None)

    def after(self, seconds):
        """Lets the time pass, from one timer to the next."""
        end = self.now + seconds
        self.settle()
        while self.now < end:
            self.events += self.clock.advance(self.send, end)

    def calls_for(self, event):
        """Counts the function calls that an event and all that follows from it take."""
        with Profile() as profile:
            event()
            self.settle()
        return sum(entry.callcount for entry in profile.getstats())

    # Looking

    def counts(self, config=None):
        return Counter(x.node for x in self.launchers.values() if config in (None, x.config))

    def on(self, node):
        return [name for name, each in self.launchers.items() if each.node == node]

    def ready(self, config=None):
        chosen = (x for x in self.launchers.values() if config in (None, x.config))
        return Counter(each.node for each in chosen if each.ready)

    def decision(self, node, config="c", namespace="ns"):
        return self.engine.leader_loop.launchers.decision(Key(namespace, node, config), self.now)

    def reasons(self, *key):
        return [reason.code for reason in self.decision(*key).plan.reasons]

    # The other side

    def send(self, write):
        try:
            self.api.send(write)
        except _NoAnswerError:
            self.unanswered.append(write)

    def _noted(self, outcome):
        write, request = outcome.write, outcome.write.request
        if outcome.failure is UNANSWERED:
            raise _NoAnswerError
        if outcome.failure and not outcome.failure.lacks_permission:
            return outcome
        self.done[type(request)] += 1
        if isinstance(request, Delete):
            assert not request.launcher.requester
            self.deleted.append((request.launcher, request.why))
        if isinstance(request, PatchStatus):
            self.statuses[request.kind, write.name] = outcome.status
        return outcome

    def _started(self, pod):
        fields = {"models": Models.NONE, "scheduled_at": self.now, "ready_since": self.now}
        if self.schedules and (why := refusal(self.store, pod)):
            fields |= {"scheduled_at": None, "ready_since": None, "unschedulable": why}
        return self.boot(structs.replace(pod, **fields))

    def _reschedule(self, old, new):
        if self.schedules and isinstance(old, Launcher) and new is None:
            self.schedule(old.node)


class _NoAnswerError(Exception):
    pass
