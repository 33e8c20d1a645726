"""Reads a reply that holds one of our Pods, as admission left it."""

import msgspec
from msgspec import Struct

from cache.protocol import read_reply
from controller.engine.writes import Outcome, Write
from controller.launcher.fixed_parts import VISIBLE_DEVICES
from controller.model import names
from controller.model.nodes import Toleration
from controller.model.pods import Launcher, decode_as_launcher, decode_pod
from controller.model.requests import Requests
from controller.state.revisions import DryRun, DryRunResult


class _Variable(Struct, gc=False):
    name: str = ""
    value: str = ""


class _Container(Struct, gc=False):
    name: str = ""
    env: tuple[_Variable, ...] = ()


class _Spec(Struct, gc=False):
    containers: tuple[_Container, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class _Admitted(Struct, gc=False):
    spec: _Spec


_ADMITTED = msgspec.json.Decoder(_Admitted)


def outcome_showing(write: Write, reply: bytes, seconds: float = 0.0) -> Outcome:
    """Raises ApiError if the reply is unreadable."""
    pod, key = read_reply(decode_pod, reply), write.key
    intact = isinstance(pod, Launcher) and pod.key == key
    if not (intact and isinstance(pod, Launcher)):
        pod = read_reply(lambda encoded: decode_as_launcher(encoded, key), reply)
    admitted = admitted_in(reply, pod.requests)
    return Outcome(write, None, seconds, seen=True, pod=pod, intact=intact, admitted=admitted)


def admitted_in(reply: bytes, requests: Requests) -> DryRun:
    """Returns what admission made of a Pod with these requests."""
    spec = read_reply(_ADMITTED.decode, reply).spec
    servers = (each for each in spec.containers if each.name == names.INFERENCE_CONTAINER)
    visible = [x.value for each in servers for x in each.env if x.name == VISIBLE_DEVICES]
    warning = f"admission changes {VISIBLE_DEVICES}, so launchers may not see every GPU of a node"
    warnings = () if visible[-1:] == ["all"] else (warning,)
    return DryRun(DryRunResult.ACCEPTED, "", spec.tolerations, warnings, requests)
