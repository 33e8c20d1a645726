"""DRA's DeviceClasses and claim templates, which lead a requester to its sleeper's GPUs."""

import hashlib
import re

import msgspec

from controller.model import names
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import InvalidError, Json, as_integer, as_list, as_map
from controller.model.names import Ref

_VERSION = "resource.k8s.io/v1"
TEMPLATE = "ResourceClaimTemplate"
CLAIM = "gpu"
STEERED_NAME = re.compile(r"-steered-(\d{1,2})(-[0-9a-f]{6})?$")
_ATTRIBUTES = f'device.attributes["{NVIDIA_DRIVER}"]'
# A selector that raises an error stops the allocation, so each lookup is guarded.
_WHOLE_GPU = (
    f'device.driver == "{NVIDIA_DRIVER}" && "type" in {_ATTRIBUTES} && {_ATTRIBUTES}.type == "gpu"'
)


def plain_devices(gpus: int) -> Json:
    """Returns the `devices` of a claim that asks for what the device plugin's resource does."""
    request = {"deviceClassName": NVIDIA_DRIVER, "count": gpus}
    return {"requests": [{"name": CLAIM, "exactly": request}]}


def own_devices(template: Json) -> Json:
    """Returns the `devices` of a claim template, as they were before it was steered."""
    spec = as_map(as_map(template.get("spec"), "spec").get("spec"), "spec.spec")
    devices = as_map(spec.get("devices"), "spec.spec.devices")
    requests = [as_map(each, "requests") for each in as_list(devices.get("requests"), "requests")]
    name, request = template["metadata"]["name"], requests[0] if len(requests) == 1 else {}
    own = as_map(request.get("exactly"), "exactly")
    if STEERED_NAME.search(name) and (choices := as_list(request.get("firstAvailable"), "choices")):
        own = {k: value for k, value in as_map(choices[-1], "choices").items() if k != "name"}
    is_plain = own.get("allocationMode", "ExactCount") == "ExactCount" and not own.get(
        "adminAccess"
    )
    if own.get("deviceClassName") != NVIDIA_DRIVER or not is_plain:
        raise InvalidError(
            f"{TEMPLATE} {name} is not one request of {_VERSION} for an exact number of "
            f"{NVIDIA_DRIVER} devices, so --dra cannot steer it"
        )
    as_integer(own.get("count", 1), "count")
    as_list(own.get("selectors"), "selectors")
    return devices | {"requests": [{"name": request.get("name"), "exactly": own}]}


def dra_resources(model: Ref, devices: Json) -> list[Json]:
    """Returns two classes and then the claim template. Its last choice is the plain request.

    No class is shared with another namespace, which could prune it.
    """
    asleep = _object_name(f"asleep.{model.namespace}.{model.name}")
    uncrowded = f"uncrowded.{model.namespace}"
    (request,) = devices["requests"]
    own = request["exactly"]
    # A class matches every device of every driver until it has its selector.
    selectors = [{"cel": {"expression": _WHOLE_GPU}}, *(own.get("selectors") or ())]
    choices = [
        {"name": "asleep", **own, "deviceClassName": asleep, "selectors": selectors},
        {"name": "uncrowded", **own, "deviceClassName": uncrowded, "selectors": selectors},
        {"name": "any", **own},
    ]
    steered = devices | {"requests": [{"name": request["name"], "firstAvailable": choices}]}
    # A claim template cannot be edited, so another request needs another name.
    digest = hashlib.sha256(msgspec.json.encode(steered, order="sorted")).hexdigest()[:6]
    name = f"{model.name[:200].rstrip('-.')}-steered-{own.get('count', 1)}-{digest}"
    metadata = {"name": name, "namespace": model.namespace}
    return [
        _device_class(uncrowded, {names.UNCROWDED: "true"}),
        _device_class(asleep, {names.ASLEEP: "/".join(model)}),
        _object(TEMPLATE, metadata, {"spec": {"devices": steered}}),
    ]


def identity(item: Json) -> tuple[str, str, str]:
    metadata = item.get("metadata")
    given = metadata if isinstance(metadata, dict) else {}
    return item["kind"], str(given.get("namespace") or ""), str(given.get("name"))


def _device_class(name: str, annotations: Json) -> Json:
    """Returns a class with no selector, so that applying it again keeps the controller's."""
    return _object("DeviceClass", {"name": name, "annotations": annotations}, {})


def _object_name(text: str) -> str:
    return text if names.is_object_name(text) else names.shortened(text, text)


def _object(kind: str, metadata: Json, spec: Json) -> Json:
    return {"apiVersion": _VERSION, "kind": kind, "metadata": metadata, "spec": spec}
