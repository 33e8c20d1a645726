"""Finds the Pod templates of requesters in any kind of workload, and steers them in place."""

from collections.abc import Iterator, Mapping
from typing import Any

from controller.cli.steering import claims
from controller.model import names
from controller.model.affinity import PREFERRED, steering_terms
from controller.model.devices import NVIDIA_DRIVER
from controller.model.fields import InvalidError, Json, as_list, as_map, as_text, invalid, show
from controller.model.names import Ref
from controller.model.placements import KAI_QUEUE, KUEUE_QUEUE
from controller.model.quantity import UNIT, parse_quantity

_KSERVE = "serving.kserve.io/"


def requester_templates(item: Json) -> list[tuple[str, Json]]:
    """Returns each Pod or Pod template that names a model and does not opt out, with the model."""
    is_kserve = str(item.get("apiVersion")).startswith(_KSERVE)
    found = []
    for template in _kserve_templates(item) if is_kserve else _maps_in(item):
        notes = _at(template, "metadata", "annotations")
        if _wants_steering(notes) and "containers" in _at(template, "spec"):
            model = as_text(notes[names.SERVER_CONFIG], names.SERVER_CONFIG)
            if not names.is_object_name(model):
                raise invalid(names.SERVER_CONFIG, model, "is not the name of an object")
            found.append((model, template))
    return found


def models_named(item: Json) -> set[str]:
    """Returns the models that an annotation asks for, whether it is a Pod template's or not."""
    notes = (_at(each, "annotations") for each in _maps_in(item))
    return {str(each[names.SERVER_CONFIG]) for each in notes if _wants_steering(each)}


def _wants_steering(notes: Json) -> bool:
    return bool(notes.get(names.SERVER_CONFIG)) and str(notes.get(names.STEER)).lower() != "false"


def _maps_in(value: Json | list[Any]) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, dict | list):
            yield from _maps_in(each)


def _kserve_templates(item: Json) -> Iterator[Json]:
    """Pairs each Pod spec with the labels and annotations that KServe keeps beside it."""
    spec = _at(item, "spec")
    if item["kind"] == "InferenceService":
        for part in (_at(spec, each) for each in ("predictor", "transformer", "explainer")):
            notes = _at(item, "metadata", "annotations") | _at(part, "annotations")
            yield {"metadata": {"labels": part.get("labels"), "annotations": notes}, "spec": part}
    else:  # An LLMInferenceService, or a config of one.
        for part in (spec, _at(spec, "prefill")):
            yield from ({"metadata": part, "spec": part.get(x)} for x in ("template", "worker"))


def add_affinity(template: Json, model: str) -> None:
    """Adds the model's steering terms. Keeps the template's own, and replaces our old ones."""
    affinity = template["spec"]["affinity"] = as_map(template["spec"].get("affinity"), "affinity")
    for field, ours in steering_terms(model).items():
        part = affinity[field] = as_map(affinity.get(field), f"affinity.{field}")
        terms = as_list(part.get(PREFERRED), f"affinity.{field}.{PREFERRED}")
        if [each for each in terms if _is_ours(each)] != ours:
            part[PREFERRED] = [*(each for each in terms if not _is_ours(each)), *ours]


def add_claim(
    workload: Json, template: Json, model: Ref, known: Mapping[str, Json], kai_scheduler: str
) -> list[Json]:
    """Gives the template a steered claim for its GPUs, and returns the objects that this needs.

    `known` has the claim templates of its namespace that are in the files, by name.
    """
    _refuse_queued(workload, template, kai_scheduler)
    spec = template["spec"]
    containers = [as_map(each, "containers") for each in as_list(spec["containers"], "containers")]
    asking = [each for each in containers if _gpus_of(each)]
    entries = [as_map(x, "resourceClaims") for x in as_list(spec.get("resourceClaims"), "claims")]
    if len(asking) > 1:
        raise InvalidError(f"several containers ask for {names.NVIDIA_GPU}; --dra steers one")
    if asking:
        if any(each.get("name") == claims.CLAIM for each in entries):
            raise InvalidError(f'it asks for {names.NVIDIA_GPU}, and has a claim "gpu" as well')
        devices, entry = claims.plain_devices(_gpus_of(asking[0])), {"name": claims.CLAIM}
        resources = asking[0]["resources"]
        for side in ("limits", "requests"):
            _at(resources, side).pop(names.NVIDIA_GPU, None)
        resources["claims"] = [*as_list(resources.get("claims"), "claims"), dict(entry)]
        spec["resourceClaims"] = [*entries, entry]
    else:
        entry, devices = _own_claim(entries, known)
    objects = claims.dra_resources(model, devices)
    entry["resourceClaimTemplateName"] = objects[-1]["metadata"]["name"]
    return objects


def _own_claim(entries: list[Json], known: Mapping[str, Json]) -> tuple[Json, Json]:
    named = [(each, str(each.get("resourceClaimTemplateName", ""))) for each in entries]
    for entry, name in named:
        if steered := claims.STEERED_NAME.search(name):
            is_known = name in known and steered[2]
            own = claims.own_devices(known[name]) if is_known else None
            return entry, own or claims.plain_devices(int(steered[1]))
    for_gpus = [x for x in named if x[1] not in known or NVIDIA_DRIVER in str(known[x[1]])]
    if len(for_gpus) != 1:
        raise InvalidError(
            f"no container asks for {names.NVIDIA_GPU}, and the Pod has {len(for_gpus)} claims "
            "that may be for GPUs, so --dra cannot tell how many it needs"
        )
    ((entry, name),) = for_gpus
    if name not in known:
        raise InvalidError(
            f"its claim {show(entry.get('name'))} is not from a {claims.TEMPLATE} in these files, "
            "so --dra cannot tell how many GPUs it needs"
        )
    return entry, claims.own_devices(known[name])


def _refuse_queued(workload: Json, template: Json, kai_scheduler: str) -> None:
    labels = {**_at(workload, "metadata", "labels"), **_at(template, "metadata", "labels")}
    if KAI_QUEUE in labels or template["spec"].get("schedulerName") == kai_scheduler:
        raise InvalidError(
            "KAI counts a claim with several choices as 0 GPUs, so --dra would take this workload "
            "out of its queue's quota; steer it without --dra"
        )
    if KUEUE_QUEUE in labels:
        raise InvalidError(
            "Kueue admits no workload whose claim has several choices; steer it without --dra"
        )


def _gpus_of(container: Json) -> int:
    amounts = _at(container, "resources", "requests") | _at(container, "resources", "limits")
    return parse_quantity(amounts.get(names.NVIDIA_GPU, 0), names.NVIDIA_GPU).nanos // UNIT


def _is_ours(term: Any) -> bool:
    labels = _at(term, "podAffinityTerm", "labelSelector", "matchLabels")
    return any(map(names.is_steering_label, labels))


def _at(value: Any, *path: str) -> Json:
    """Returns the map at the path, or an empty one. Any document may be passing through."""
    for field in path:
        value = value.get(field) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
