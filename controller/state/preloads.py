"""Indexes the preloader Pods by node and by the launchers that they load."""

from collections.abc import Collection

from controller.model.names import Ref
from controller.model.pods import Launcher
from controller.model.preloaders import Preloader
from controller.state.counting import put, put_in


class Preloads:
    def __init__(self) -> None:
        self.pods: dict[Ref, Preloader] = {}
        """Includes the preloaders that we are still creating."""
        self.stopping: dict[Ref, float] = {}
        """When we decided to stop each preloader that must stop.

        Its launchers are deleted first.
        """
        self._by_node: dict[str, dict[str, Preloader]] = {}

    def set(self, pod: Preloader, *, present: bool) -> None:
        put(self.pods, pod.ref, pod if present else None)
        put_in(self._by_node, pod.job.node, "/".join(pod.ref), pod if present else None)
        if not present:
            self.stopping.pop(pod.ref, None)

    def on(self, node: str) -> Collection[Preloader]:
        return self._by_node[node].values() if node in self._by_node else ()

    def of(self, launcher: Launcher) -> Preloader | None:
        """Returns the preloader whose job names the launcher.

        Only the launcher's own namespace counts, as another's Pod could claim anything.
        """
        if launcher.node not in self._by_node:
            return None
        found = [
            pod
            for pod in self.on(launcher.node)
            if pod.namespace == launcher.namespace
            and launcher.preloader in ("", pod.name)
            and pod.loads_into(launcher.uid)
        ]
        return max(found, key=lambda pod: pod.is_active, default=None)
