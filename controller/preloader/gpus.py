"""Reads the Pod's GPUs and their memory from nvidia-smi."""

from typing import NamedTuple

import anyio

from controller.preloader.errors import NodeFault

_QUERY = "--query-gpu=uuid,memory.total,memory.used", "--format=csv,noheader,nounits"
_TIMEOUT = 30
_SLEEPER_MEBIBYTES = 4096
_LEAST_FREED_MEBIBYTES = 1024


class Memory(NamedTuple):
    """In MiB. A GPU that does not tell, such as one with unified memory, has 0 for both."""

    total: int
    used: int


async def read_gpus() -> dict[str, Memory]:
    """Returns the GPUs by UUID, in the order of nvidia-smi."""
    try:
        with anyio.fail_after(_TIMEOUT):
            done = await anyio.run_process(["nvidia-smi", *_QUERY], check=False)
    except TimeoutError:
        raise NodeFault(f"nvidia-smi did not answer in {_TIMEOUT} s") from None
    except OSError as error:
        raise NodeFault(
            f"nvidia-smi cannot run ({error.strerror}): check the runtime class"
        ) from None
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise NodeFault(f"nvidia-smi exited with {done.returncode}: {output}")
    rows = (line.split(", ") for line in done.stdout.decode(errors="replace").splitlines())
    return {
        row[0]: Memory(*(int(figure) if figure.isdecimal() else 0 for figure in row[1:]))
        for row in rows
        if len(row) == 3
    }


def was_freed(before: int, awake: int, asleep: int) -> bool:
    """Tells from the MiB in use at three moments whether a sleep freed a GPU's memory.

    Other sleepers share the GPU, so it judges the differences. `before` can be too high: after a
    restart it includes the instance itself.
    """
    enough = max((awake - before) / 2, _LEAST_FREED_MEBIBYTES)
    return asleep <= _SLEEPER_MEBIBYTES or awake - asleep >= enough
