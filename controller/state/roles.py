"""Classifies a launcher by what it can be used for. Every rule reads this one classification."""

from collections.abc import Container
from enum import IntEnum, auto

from controller.launcher.hashing import config_hash
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.revisions import Revision


class Role(IntEnum):
    BOUND = auto()
    CURRENT = auto()
    """Idle, and the binder would take it."""
    OLD = auto()
    STAGED = auto()
    """Made from the next template. Includes finished ones, which show why staging halted."""
    FINISHED = auto()
    ENDING = auto()
    """Terminating, or finished while it is bound."""
    LOADING = auto()
    """Hidden from the binder, while a preloader loads a model into it."""


def current_hash(revision: Revision | None, node: str) -> str | None:
    """Returns the hash that the binder looks for on the node."""
    return config_hash(revision.template.hash, node) if revision and revision.template else None


def role_of(launcher: Launcher, current: str | None, staged_hashes: Container[str]) -> Role:
    if launcher.terminating or (launcher.requester and launcher.finished):
        return Role.ENDING
    if launcher.requester:
        return Role.BOUND
    if launcher.preloader:
        return Role.LOADING
    if launcher.template_hash in staged_hashes:
        return Role.STAGED
    if launcher.finished:
        return Role.FINISHED
    return Role.CURRENT if launcher.config_hash == current else Role.OLD


def role_in(cluster: Cluster, launcher: Launcher) -> Role:
    config = launcher.config_ref
    current = current_hash(cluster.revisions.get(config), launcher.node)
    return role_of(launcher, current, cluster.history.staged.get(config, ()))
