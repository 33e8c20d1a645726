"""The affinity terms that lead a requester to its model's sleepers.

The chart's admission policy writes the same ones in CEL, and a test compares the two.
"""

from controller.model import names
from controller.model.fields import Json

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def weights(model: str) -> dict[str, int]:
    """Returns what each label of an idle launcher adds to its node's score."""
    return {
        names.asleep_label(model, names.NEXT_PREFIX): 100,
        names.asleep_label(model): 10,
        names.WARM: 1,
        names.asleep_label(model, names.FAILED_PREFIX): -100,
    }


def steering_terms(model: str) -> dict[str, list[Json]]:
    """Returns the preferred terms, by the field of a Pod's affinity that they belong in."""
    terms: dict[str, list[Json]] = {"podAffinity": [], "podAntiAffinity": []}
    idle = {"key": names.DUAL, "operator": "DoesNotExist"}
    for label, weight in weights(model).items():
        selector = {"matchLabels": {label: "true"}, "matchExpressions": [idle]}
        term = {"topologyKey": names.HOSTNAME, "labelSelector": selector}
        field = "podAffinity" if weight > 0 else "podAntiAffinity"
        terms[field].append({"weight": abs(weight), "podAffinityTerm": term})
    return terms
