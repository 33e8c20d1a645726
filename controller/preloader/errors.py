"""The ways in which a load can fail."""


class LauncherError(Exception):
    """A call to a launcher or its instance failed. Another try may succeed."""


class NoAnswer(LauncherError):
    """The port is shut, or the process behind it has ended or is busy."""


class Dropped(NoAnswer):
    """The connection was neither accepted nor refused, as under a network policy."""


class LoadFailed(Exception):
    """The model cannot be preloaded."""


class NodeFault(Exception):
    """No model could be preloaded on this node."""
