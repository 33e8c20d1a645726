"""Which steered DeviceClasses are ours to write."""

from controller.model import names
from controller.model.devices import DeviceClass
from controller.model.fields import show


def writer_name(lease_namespace: str, lease_name: str) -> str:
    """Returns a release's mark on its classes. It starts with the version of this format."""
    return f"v1 {names.title((lease_namespace, lease_name))}"


def why_left_alone(steered: DeviceClass, served: tuple[str, ...], writer: str) -> str:
    """Returns a warning if the release with this mark cannot steer the class."""
    if steered.error:
        return f"DeviceClass {steered.name} is left alone: {steered.error}"
    if steered.writer not in ("", writer):
        return (
            f"DeviceClass {steered.name} is left alone, as the release {show(steered.writer)} "
            f"steers it; remove its annotation {names.WRITER} to take it over"
        )
    if steered.asleep and served != ("",) and steered.asleep[0] not in served:
        return f"DeviceClass {steered.name} is left alone: we do not serve {steered.asleep[0]}"
    return ""
