"""How much CPU time a hypervisor withholds, which can differ between a run and its baseline."""

from pathlib import Path


def _ticks():
    """All of them, and the stolen ones."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks), ticks[-1]


class Steal:
    def __init__(self):
        self._all, self._stolen = _ticks()

    def share(self):
        everything, stolen = _ticks()
        return (stolen - self._stolen) / max(everything - self._all, 1)
