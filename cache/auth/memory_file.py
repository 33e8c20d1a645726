"""Gives certificates and keys a path, since that is all that the TLS library takes."""

import os
import tempfile
import weakref
from pathlib import Path


class MemoryFile:
    """Lasts as long as this object. Where it can, it needs no folder and touches no disk."""

    def __init__(self, content: bytes) -> None:
        if hasattr(os, "memfd_create"):  # Only on Linux, and not in conda's builds.
            descriptor = os.memfd_create("pem")
            self.path = f"/proc/self/fd/{descriptor}"
        else:
            descriptor, self.path = tempfile.mkstemp()
            weakref.finalize(self, Path(self.path).unlink, missing_ok=True)
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
