"""Detects the FMA version of each namespace's binder, from the launchers that it creates.

A template has one hash for each version, and we identify it by its v0.6 hash. Launchers enter the
engine with their hashes translated to that one, so no other rule or index sees a switch.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from controller.launcher.hashing import Hashes, config_hash
from controller.launcher.versions import AUTO, V0_6, FmaVersion, version_named
from controller.model import names
from controller.model.fields import Json
from controller.model.names import Key, Ref
from controller.model.pods import Launcher
from controller.model.server_configs import ServerConfig
from controller.model.sharing import intern
from controller.state.history import History, VersionChoice
from controller.state.occupancy import Occupancy
from controller.state.options import Options
from controller.state.templates import Templates

# While the binder is upgraded, two versions may create launchers. An odd limit makes the last
# switch go to the new version.
MOST_SWITCHES, SWITCH_SECONDS = 3, 600.0
# The live template, the staged one, and the last one, whose creates may still be under way.
_RECENT_TEMPLATES = 3


class Switch(NamedTuple):
    launcher: Launcher
    """The launcher that showed the new version."""
    at: float


class FmaVersions:
    def __init__(
        self, options: Options, history: History, templates: Templates, occupancy: Occupancy
    ) -> None:
        self.switched: dict[str, Switch] = {}
        """The latest switch by namespace, until a leader has planned its launchers again."""
        self._setting, self._history = options.fma_version, history
        self._templates, self._occupancy = templates, occupancy

    def of(self, namespace: str) -> FmaVersion:
        """Returns the version that is followed in the namespace."""
        choice = self._history.fma_versions.get(namespace)
        return version_named(choice.version if choice else self._setting)

    def identified(self, launcher: Launcher) -> Launcher:
        """Returns the launcher with its v0.6 hashes, if it has another version's."""
        if not (hashes := self._hashes_of(launcher)):
            return launcher
        identity, node = hashes[V0_6.name], launcher.node
        if launcher.template_hash != identity:
            launcher = structs.replace(launcher, template_hash=identity)
        if launcher.config_hash == (own := config_hash(identity, node)):
            return launcher
        for version, digest in hashes.items():
            if launcher.config_hash == config_hash(digest, node):
                return structs.replace(launcher, config_hash=intern(own), fma_version=version)
        return launcher

    def add_hashes(self, config: Ref, newest: Iterable[Hashes]) -> bool:
        """Remembers the hashes of a live config's templates. Returns whether any are new."""
        before = self._history.template_hashes.get(config, ())
        by_identity: dict[str, Hashes] = {}
        for each in (*newest, *before):
            by_identity.setdefault(each[V0_6.name], each)
        kept = tuple(
            hashes
            for age, hashes in enumerate(by_identity.values())
            if age < _RECENT_TEMPLATES
            or any(self._occupancy.nodes_with(config, each) for each in hashes.values())
        )
        if kept != before:
            self._history.template_hashes[config] = kept
        return any(each not in before for each in kept)

    def launchers_of(self, config: Ref) -> Iterator[Launcher]:
        for node in sorted(self._occupancy.nodes_of(config)):
            yield from self._occupancy.launchers(Key(config.namespace, node, config.name))

    def is_other(self, launcher: Launcher) -> bool:
        """Whether the launcher has the hashes of a known version that is not followed."""
        is_followed = launcher.fma_version == self.of(launcher.namespace).name
        return not is_followed and self._is_known(launcher)

    def annotations(self, launcher: Launcher) -> Json:
        """Returns the two hashes that the launcher needs for the binder to find it."""
        hashes, version = self._hashes_of(launcher), self.of(launcher.namespace)
        digest = hashes.get(version.name, launcher.template_hash)
        return {names.TEMPLATE_HASH: digest, names.CONFIG_HASH: config_hash(digest, launcher.node)}

    def follow(self, launcher: Launcher, now: float) -> None:
        """Switches to the launcher's version, unless its namespace has switched too often."""
        choice = self._history.fma_versions.get(launcher.namespace)
        recent = [at for at in choice.switches if now < at + SWITCH_SECONDS] if choice else []
        if len(recent) < MOST_SWITCHES:
            choice = VersionChoice(launcher.fma_version, self._setting, (*recent, now))
            self._history.fma_versions[launcher.namespace] = choice
            self._history.touch()
            self.switched[launcher.namespace] = Switch(launcher, now)

    def restore(self, namespace: str, saved: VersionChoice, now: float) -> None:
        """Takes over a saved choice, unless the setting has changed or we saw a later switch."""
        own = self._history.fma_versions.get(namespace)
        switches = tuple(min(at, now) for at in saved.switches[-MOST_SWITCHES:])
        saved = structs.replace(saved, switches=switches)
        is_outdated = own and own.version != saved.version and own.since > saved.since
        if saved.setting == self._setting and not is_outdated:
            self._history.fma_versions[namespace] = saved
            self.switched.pop(namespace, None)

    def infer(self, served: str, now: float) -> None:
        """Switches each namespace to its newest launcher's version, in case no switch was saved.

        Idle launchers are preferred, as one that serves is not patched until it is released.
        """
        candidates: dict[str, list[Launcher]] = {}
        for config in self._history.template_hashes:
            choice = self._history.fma_versions.get(config.namespace)
            if served in ("", config.namespace) and (choice or self._setting == AUTO):
                since = choice.since if choice else 0.0
                candidates.setdefault(config.namespace, []).extend(
                    each for each in self.launchers_of(config) if each.live and each.created > since
                )
        # Checking a hash is slow, so it is done only where some launcher has another version.
        for launchers in (each for each in candidates.values() if any(map(self.is_other, each))):
            known = filter(self._is_known, launchers)
            newest = max(known, key=lambda each: (not each.serving, each.created))
            if self.is_other(newest):
                self.follow(newest, now)

    def preload_ports(self, model: ServerConfig) -> tuple[int, ...]:
        """Returns the pool from which a preloader takes the model's port. Empty for its own port.

        A binder before v0.8 ignores the port pool, and looks for the sleeper on the model's own
        port.
        """
        config = self._templates.configs.get(model.config_ref)
        pool, version = config.ports if config else (), self.of(model.namespace)
        uses_pool = self._history.uses_pool.get(model.config_ref, version.uses_port_pool)
        return pool if uses_pool or not model.port else ()

    def _hashes_of(self, launcher: Launcher) -> Hashes:
        """Returns the hashes of the launcher's template, or none if we never saw the template."""
        for hashes in self._history.template_hashes.get(launcher.config_ref, ()):
            if launcher.template_hash in hashes.values():
                return hashes
        return {}

    def _is_known(self, launcher: Launcher) -> bool:
        """Whether its config hash is that of a known version, so that `fma_version` is true."""
        expected = config_hash(launcher.template_hash, launcher.node)
        return launcher.config_hash == expected and bool(self._hashes_of(launcher))
