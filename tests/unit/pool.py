"""An Engine whose writes take effect on plain records, for tests of the loop's pure logic."""

from collections import Counter
from cProfile import Profile
from itertools import count

from msgspec import structs

from controller.engine.changes import Changed, Lead, Listed
from controller.engine.driver import run_until_idle
from controller.engine.engine import Engine
from controller.engine.writes import (
    Failure,
    FailureKind,
    ListPods,
    Outcome,
    PatchStatus,
    PutBudget,
    ReadColumns,
    TryPod,
)
from controller.launcher.template import tolerations_of
from controller.model import names
from controller.model.devices import decode_slice
from controller.model.disruption_budgets import decode_budget
from controller.model.instances import Binding, decode_saved
from controller.model.names import Key
from controller.model.occupants import Occupant, decode_occupant
from controller.model.pod_groups import PodGroup
from controller.model.pods import Launcher, Models, decode_pod
from controller.model.quantity import UNIT
from controller.model.requesters import Requester
from controller.model.server_configs import decode_server_config
from controller.planning.actions import (
    Create,
    Delete,
    DeleteGroup,
    MarkStuck,
    Patch,
    PutGroup,
    Verify,
)
from controller.sandbox import objects
from controller.sandbox.instances import signature
from controller.state import saved
from controller.state.options import Options
from controller.state.revisions import DryRun, DryRunResult
from tests.unit import builders
from tests.unit.builders import NOW, encoded

STEERED = {names.STEER: "true"}
ALL_LISTED = Listed({"": (0, 0)})
UNANSWERED = object()


def instance_id(model, gpu):
    return f"I{model}-{gpu}i"


def identity(record):
    """Pods of all kinds share their names."""
    named = getattr(record, "meta", record)
    kind = "Pod" if isinstance(record, Launcher | Requester) else type(record).__name__
    return kind, getattr(getattr(record, "key", named), "namespace", ""), named.name


class Pool:
    """The `set_*` methods are for config `c` and policy `p`, unless they are told otherwise."""

    def __init__(self, *records, **options):
        self.engine, self.now = Engine(Options(**options)), NOW
        self.records, self.launchers, self.statuses = {}, {}, {}
        self.done, self.events, self.deleted = Counter(), [], []
        self.boot = lambda launcher: launcher
        """What a new launcher turns into. It is given one that is Ready."""
        self.admit = lambda write: None
        """Returns a Failure for a create or a dry run, or UNANSWERED."""
        self.unanswered = []
        self.schedules = False
        """Whether a new launcher stays pending while its node lacks room for it."""
        self.other_pods, self.may_list = {}, True
        self._occupants = {}
        self._versions = count(1)
        self.put(*records)

    @property
    def cluster(self):
        return self.engine.cluster

    # Acting

    def put(self, *records):
        for record in records:
            if isinstance(record, Launcher):
                record = structs.replace(record, version=next(self._versions))
                self.launchers[record.name] = record
            old, self.records[identity(record)] = self.records.get(identity(record)), record
            self.engine.apply(Changed(old, record), self.now)
        return record if records else None

    def remove(self, *records):
        for record in records:
            old = self.records.pop(identity(record))
            if isinstance(old, Launcher):
                del self.launchers[old.name]
            self.engine.apply(Changed(old, None), self.now)
            if self.schedules and isinstance(old, Launcher):
                self.schedule(old.node)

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
        requests = (("memory", gibibytes * 2**30 * UNIT),)
        pod = Occupant(f"other{next(self._versions)}", "batch", requests)
        self.other_pods.setdefault(node, []).append(pod)

    def schedule(self, node):
        for name in self.on(node):
            pod = self.launchers[name]
            if pod.unschedulable and not self._lack(pod):
                self.change(name, unschedulable="", scheduled_at=self.now, ready_since=self.now)

    # Driving

    def start(self, history=None, *, writing=True):
        self.engine.apply(ALL_LISTED, self.now)
        self.engine.apply(Lead({"": history} if history else {}), self.now)
        self.settle(writing=writing)
        return self

    def history(self):
        """As another replica would read it."""
        return saved.decode(saved.encode(self.engine.term.history(self.now))[0])

    def crash(self):
        """Leaves a new engine that has listed everything, and does not lead."""
        self.engine, self.unanswered = Engine(self.cluster.options), []
        for record in self.records.values():
            self.engine.apply(Changed(None, record), self.now)

    def restart(self, *, with_history=True):
        history = self.history() if with_history else None
        self.crash()
        self.start(history)

    def settle(self, *, writing=True):
        """Without `writing`, it only plans."""
        self.events += run_until_idle(self.engine, self.now, self.send if writing else None)

    def after(self, seconds):
        """Lets the time pass, from one timer of the engine to the next."""
        end = self.now + seconds
        self.settle()
        while self.now < end:
            self.now = min(self.engine.next_wake() or end, end)
            self.settle()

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

    def pods_on(self, node):
        placed = (x for x in self.launchers.values() if x.node == node and x.scheduled_at)
        return (*map(self._occupant, placed), *self.other_pods.get(node, ()))

    def decision(self, node, config="c", namespace="ns"):
        return self.engine.term.launchers.decision(Key(namespace, node, config), self.now)

    def reasons(self, *key):
        return [reason.code for reason in self.decision(*key).plan.reasons]

    # The other side

    def send(self, write):
        request = write.request
        failure = self.admit(write) if isinstance(request, Create | TryPod) else None
        if failure is UNANSWERED:
            self.unanswered.append(write)
        elif failure:
            self.engine.record(Outcome(write, failure), self.now)
        else:
            self.carry_out(write)

    def carry_out(self, write):
        self.done[type(write.request)] += 1
        self.engine.record(self.outcome_of(write), self.now)

    def outcome_of(self, write):
        match write.request:
            case Create() | TryPod():
                return self._create(write)
            case Delete(launcher, why):
                assert not self.launchers[launcher.name].requester
                self.deleted.append((self.launchers[launcher.name], why))
                self.remove(launcher)
            case Patch(launcher, metadata):
                return Outcome(write, seen=True, pod=self._patch(launcher, metadata))
            case MarkStuck(launcher, explanation):
                pod = self.change(launcher.name, labelled_stuck=bool(explanation))
                return Outcome(write, seen=True, pod=pod)
            case Verify(name):
                return Outcome(write, seen=True, pod=self.launchers.get(name))
            case PutGroup(existing, members):
                name, version = existing.name if existing else write.name, next(self._versions)
                return Outcome(
                    write, group=self.put(PodGroup(write.key, name, "", version, members))
                )
            case DeleteGroup(group):
                self.remove(group)
            case ListPods() if self.may_list:
                return Outcome(write, occupants=self.pods_on(write.name))
            case ListPods():
                return Outcome(write, Failure(FailureKind.DENIED, "no", lacks_permission=True))
            case PutBudget(existing) if write.body is None:
                self.remove(existing)
            case PutBudget():
                version = str(next(self._versions))
                body = encoded(write.body, write.scope.namespace, resourceVersion=version)
                self.put(decode_budget(body))
            case ReadColumns():
                return Outcome(write, columns=("Wanted",))
            case PatchStatus(kind):
                status = self.statuses[kind, write.name] = write.body["status"]
                return Outcome(write, status=status, version=next(self._versions))
        return Outcome(write)

    def _create(self, write):
        pod = decode_pod(encoded(write.body, uid=write.name))
        tolerations = tolerations_of(write.body)
        admitted = DryRun(DryRunResult.ACCEPTED, "", tolerations, (), pod.requests)
        if isinstance(write.request, Create):
            times = dict.fromkeys(("created", "scheduled_at", "ready_since"), self.now)
            fields = {"models": Models.NONE, "uncontrolled_owner": ""} | times
            self._occupants[pod.uid] = decode_occupant(encoded(write.body, uid=write.name))
            if self.schedules and (lack := self._lack(pod)):
                fields |= {"scheduled_at": None, "ready_since": None, "unschedulable": lack}
            pod = self.put(self.boot(structs.replace(pod, **fields)))
        return Outcome(write, seen=True, pod=pod, admitted=admitted)

    def _occupant(self, pod):
        return self._occupants.get(pod.uid) or Occupant(pod.uid, pod.namespace, pod.requests)

    def _lack(self, pod):
        """Returns what kube-scheduler would say, if the Pod does not fit."""
        present, new = self.pods_on(pod.node), self._occupant(pod)
        allocatable = self.records["Node", "", pod.node].allocatable
        for resource, amount in pod.requests:
            used = sum(dict(each.requests).get(resource, 0) for each in present)
            if resource not in allocatable and used:
                return "1 node(s) didn't have free ports for the requested pod ports."
            if used + amount > allocatable.get(resource, amount):
                return f"1 Insufficient {resource}."
        if any(new.repels(each) or each.repels(new) for each in present):
            return "1 node(s) didn't match pod anti-affinity rules."
        return ""

    def _patch(self, launcher, metadata):
        labels = dict.fromkeys(launcher.steering_labels, "true") | metadata.get("labels", {})
        fields = {"steering_labels": tuple(sorted(filter(labels.get, labels)))}
        for text in metadata.get("annotations", {}).values():
            fields["inventory"] = text and decode_saved(text).instances
            fields["gpu_order"] = decode_saved(text).order if text else ()
        return self.change(launcher.name, **fields)
