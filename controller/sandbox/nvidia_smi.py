"""Stands in for nvidia-smi, with a shell script that prints a table which we keep current."""

from collections.abc import Sequence
from pathlib import Path

from controller.sandbox.hardware import H100_MEBIBYTES, Hardware

_SCRIPT = """#!/bin/sh
while read -r uuid total used; do
  case "$uuid $*" in
    broken*) echo "Failed to initialize NVML: Unknown Error"; exit 255;;
    *" --query-gpu=uuid --format=csv,noheader") echo "$uuid";;
    *" --query-gpu=uuid,memory.total,memory.used --format=csv,noheader,nounits")
      echo "$uuid, $total, $used";;
    *) echo "The stand-in does not know this query."; exit 2;;
  esac
done < "${0%/*}/gpus"
"""


class NvidiaSmi:
    def __init__(self, folder: Path, hardware: Hardware, node: str, gpus: Sequence[str]) -> None:
        """Puts the program into `folder`. It lists only `gpus`, as in a container."""
        self._folder, self._hardware, self._node, self._gpus = folder, hardware, node, gpus
        (folder / "nvidia-smi").touch(0o755)
        (folder / "nvidia-smi").write_text(_SCRIPT)
        self._write_table()
        hardware.watchers.append(self._write_table)

    def close(self) -> None:
        self._hardware.watchers.remove(self._write_table)

    def _write_table(self) -> None:
        hardware, node = self._hardware, self._node
        total = hardware.gpu_mebibytes.get(node, H100_MEBIBYTES)
        rows = [f"{gpu} {total} {hardware.gpu_used(node, gpu) * 1024:.0f}\n" for gpu in self._gpus]
        draft = self._folder / "gpus.draft"
        draft.write_text("broken\n" if node in hardware.broken_nvidia_smi else "".join(rows))
        draft.replace(self._folder / "gpus")
