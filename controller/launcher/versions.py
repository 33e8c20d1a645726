"""The ways in which FMA's releases differ, as far as a launcher shows them."""

from typing import NamedTuple


class FmaVersion(NamedTuple):
    name: str
    """The first release that behaves this way."""
    controlling_owner: bool
    """The `controller` flag of the owner reference, which is part of what is hashed."""
    uses_port_pool: bool
    """Whether a config's `inferencePorts` override its models' ports."""


V0_6 = FmaVersion("v0.6", controlling_owner=False, uses_port_pool=False)
"""Its hash of a template identifies that template to us, whichever version runs."""
V0_8 = FmaVersion("v0.8", controlling_owner=True, uses_port_pool=True)
"""Inferred from release notes. No such binder has been run."""

VERSIONS = {each.name: each for each in (V0_6, V0_8)}
AUTO = "auto"


def version_named(name: str) -> FmaVersion:
    """Returns v0.6 for `auto`, and for a version that only a later release of ours knows."""
    return VERSIONS.get(name, V0_6)
