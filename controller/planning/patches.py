"""Plans patches of launchers' metadata: hashes, steering labels, inventory, scale-down marks."""

from collections.abc import Mapping

from msgspec import structs

from controller.launcher.additions import SCALE_DOWN
from controller.model import names
from controller.model.fields import Json
from controller.model.instances import Instance, encode_inventory
from controller.model.pods import Launcher
from controller.planning.actions import Patch
from controller.planning.builder import PlanBuilder

# The saved uses only rank launchers after a restart, so they may be this far behind.
_USAGE_LAG_SECONDS = 60


def patch_launchers(
    builder: PlanBuilder, visibility: Mapping[str, Json], *, is_usable: bool
) -> None:
    """Plans at most one patch for each launcher, as each patch may cost the binder a retry.

    Without a usable config, only the metadata that steers requesters is updated. `visibility` has
    the annotations that hide or reveal a launcher, by UID.
    """
    for launcher in builder.snapshot.launchers:
        if launcher.terminating and launcher.steering_labels and not launcher.requester:
            # The scheduler counts a Pod's labels until the Pod is gone.
            labels: Json = dict.fromkeys(launcher.steering_labels)
            builder.actions.append(Patch(launcher, {"labels": labels}))
        if not launcher.live or launcher.name in builder.leaving:
            continue
        labels, annotations = _steering(launcher, builder)
        if launcher.uid in visibility:
            labels = dict.fromkeys(launcher.steering_labels)
            annotations |= visibility[launcher.uid]
        elif launcher in builder.loading:
            annotations = {}  # The inventory comes with the patch that reveals it.
        elif launcher.idle:
            annotations |= builder.snapshot.hashes.get(launcher.uid, {})
        is_steered = builder.snapshot.steering is not None
        steers = names.CONFIG_HASH in annotations or (is_steered and bool(labels or annotations))
        metadata: Json = {
            "labels": labels,
            "annotations": annotations | (_scale_down(launcher, builder) if is_usable else {}),
        }
        if is_usable and launcher.uncontrolled_owner and builder.options.controller_owner:
            metadata["ownerReferences"] = [{"uid": launcher.uncontrolled_owner, "controller": True}]
        if any(metadata.values()):
            changes = {field: value for field, value in metadata.items() if value}
            builder.actions.append(Patch(launcher, changes, steers))


def _steering(launcher: Launcher, builder: PlanBuilder) -> tuple[Json, Json]:
    """Returns the changes to a launcher's steering labels, and to its inventory annotation."""
    steering = builder.snapshot.steering
    if steering is None:
        keeps = launcher.inventory is None or names.STEER in builder.config_options.errors
        removal = {} if keeps else {names.INVENTORY: None}
        return dict.fromkeys(launcher.steering_labels), removal
    # The requesters' affinity ignores a bound launcher, so a bind needs no patch.
    if (wanted := steering.get(launcher.uid)) is None:
        return {}, {}
    labels: Json = {name: None for name in launcher.steering_labels if name not in wanted.labels}
    labels |= {
        name: "true" for name in sorted(wanted.labels) if name not in launcher.steering_labels
    }
    saved = {each.id: each for each in launcher.inventory or ()}
    # Times are left out, as each replica has its own. An entry that is gone costs no patch.
    unsaved = [each for each in wanted.inventory if _facts(each) != _facts(saved.get(each.id))]
    if (unsaved and labels) or not all(_can_wait(each, saved.get(each.id)) for each in unsaved):
        return labels, {names.INVENTORY: encode_inventory(wanted.inventory)}
    return labels, {}


def _facts(instance: Instance | None) -> Instance | None:
    return instance and structs.replace(instance, model="", last_used=0)


def _can_wait(instance: Instance, saved: Instance | None) -> bool:
    """Whether only the instance's use count changed, and too little to need its own patch."""
    if saved is None or _facts(structs.replace(instance, uses=saved.uses)) != _facts(saved):
        return False
    soon = 0 <= instance.last_used - saved.last_used < _USAGE_LAG_SECONDS
    return soon and saved.uses < instance.uses < 2 * saved.uses


def _scale_down(launcher: Launcher, builder: PlanBuilder) -> Json:
    options = builder.config_options
    # cluster-autoscaler applies no disruption budget to a DaemonSet's Pod. It waits minutes before
    # it removes a node, so the marks can stay until the binder has finished its own updates.
    allows = bool(options.allow_scale_down) and not (launcher.requester and launcher.serving)
    if allows == launcher.allows_scale_down or names.ALLOW_SCALE_DOWN in options.errors:
        return {}
    if allows:
        return dict(SCALE_DOWN)
    written = builder.template.pod["metadata"]["annotations"] if builder.template else {}
    return {name: written.get(name) for name in SCALE_DOWN} | {names.SCALE_DOWN_MARK: None}
