"""Reads the vLLM options that decide how many GPUs a model takes, and whether it can sleep."""

from contextlib import suppress
from itertools import pairwise
from math import prod
from typing import NamedTuple

DEFAULT_GPU_MEMORY_UTILIZATION = 0.92

_REPLICA_SIZES = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--prefill-context-parallel-size",
)
_REPLICAS, _LOCAL_REPLICAS = "--data-parallel-size", "--data-parallel-size-local"
_RANK, _UTILIZATION = "--data-parallel-rank", "--gpu-memory-utilization"
_SLEEP, _NO_SLEEP, _CONFIG = "--enable-sleep-mode", "--no-enable-sleep-mode", "--config"
# A name comes before the longer ones that start with it.
_LONG = (*_REPLICA_SIZES, _REPLICAS, _LOCAL_REPLICAS, _RANK, _UTILIZATION, _SLEEP, _NO_SLEEP)
_SHORT = dict(zip(("-tp", "-pp", "-pcp", "-dp", "-dpl", "-dpn"), _LONG, strict=False))
_MOST_DIGITS = 4


class VllmOptions(NamedTuple):
    gpus: int
    gpu_memory_utilization: float
    has_sleep_mode: bool


def parse_vllm_options(options: str) -> VllmOptions:
    """Splits the options at white space, as FMA's launcher does. A bad size counts as 1."""
    given: dict[str, str] = {}
    sleeps = None
    for word, following in pairwise([*options.split(), ""]):
        written, equals, value = word.partition("=")
        name = _full_name(written)
        given[name] = value if equals else following
        if name in (_SLEEP, _NO_SLEEP):
            sleeps = name == _SLEEP
    # An instance that is given a rank is one replica, however many the others are.
    replicas = "1" if _RANK in given else given.get(_LOCAL_REPLICAS) or given.get(_REPLICAS, "")
    return VllmOptions(
        _size(replicas) * prod(_size(given.get(name, "")) for name in _REPLICA_SIZES),
        _utilization(given.get(_UTILIZATION, str(DEFAULT_GPU_MEMORY_UTILIZATION))),
        # We cannot read the file, and the command line overrides it.
        _CONFIG in given if sleeps is None else sleeps,
    )


def _full_name(written: str) -> str:
    """Resolves a short name, underscores and an abbreviation, all of which vLLM accepts."""
    if not written.startswith("--") or written == "--":
        return _SHORT.get(written, written)
    name = written.replace("_", "-")
    return next((each for each in _LONG if each.startswith(name)), name)


def _size(text: str) -> int:
    digits = text.removeprefix("+")
    return max(int(digits), 1) if digits.isdecimal() and len(digits) <= _MOST_DIGITS else 1


def _utilization(text: str) -> float:
    """Returns 0 for a value that vLLM refuses, as such a model takes nothing of a GPU."""
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    return 0.0
