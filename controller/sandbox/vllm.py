"""What a simulated vLLM instance takes, and what it logs. Memory is in GiB."""

import re
from typing import NamedTuple

from controller.sandbox.instances import Instance

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory"
BAD_OPTION = """\
(APIServer pid=7) pydantic_core.ValidationError: 1 validation error for ModelConfig
(APIServer pid=7)   Value error, max_model_len is too large [type=value_error, input_value=()]
(APIServer pid=7)     For further information visit https://errors.pydantic.dev/2.12/v/value_error
"""
_OVERHEAD = 1.3
_BEFORE_FIRST_SLEEP = 3.0


class Size(NamedTuple):
    backed_up: float = 0.0
    """What a sleep copies from each GPU. With 0, the log has no figures."""
    host: float = 0.0
    """The host memory of one instance, from its first sleep on."""
    gpu_asleep: float = 1.9


QWEN_7B = Size(backed_up=14.94, host=30.7)
"""As measured on an H100."""


def utilization(instance: Instance) -> float:
    given = re.findall(r"--gpu[-_]memory[-_]utilization[= ]+(\d*\.?\d+)", instance.options)
    return float(given[-1]) if given else 0.92


def gpu_memory(instance: Instance, size: Size, total: float) -> float:
    """Returns what it uses of each of its GPUs. Without sleep mode, a sleep frees nothing."""
    if instance.state == "stopped":
        return 0.0
    if instance.state == "asleep" and re.search(r"--enable[-_]sleep[-_]mode", instance.options):
        return size.gpu_asleep
    return total * utilization(instance) + _OVERHEAD


def host_memory(instance: Instance, size: Size) -> float:
    if instance.state == "stopped":
        return 0.0
    if instance.has_slept:
        return size.host
    return min(size.host, _BEFORE_FIRST_SLEEP * len(instance.gpus))


def refusal(instance: Instance, total: float, free: float) -> str:
    """Returns the error with which it fails to load or wake in `free` GiB, if it does."""
    share = total * utilization(instance)
    if instance.state == "loading" and free < share:
        return (
            f"ValueError: Free memory on device cuda:0 ({free:.2f}/{total:.2f} GiB) on startup is "
            f"less than desired GPU memory utilization ({utilization(instance)}, {share:.2f} GiB)."
        )
    return OUT_OF_MEMORY if free < share + _OVERHEAD else ""


def load_log(size: Size) -> str:
    if not size.backed_up:
        return ""
    return _engine("INFO", f"Model loading took {size.backed_up:.2f} GiB memory and 9.1 seconds")


def sleep_log(size: Size, still_used: float) -> str:
    if not size.backed_up:
        return ""
    copied = f"CuMemAllocator: {size.backed_up:.2f} GiB is backed up in CPU"
    return _engine("INFO", copied) + _engine("INFO", f"{still_used:.2f} GiB memory is still in use")


def failure_log(cause: str) -> str:
    """Returns the log of an engine's failure, whose last line only points to the cause."""
    last = "RuntimeError: Engine core initialization failed. See root cause above."
    return f"{_engine('ERROR', cause)}(APIServer pid=7) {last}\n"


def _engine(level: str, text: str) -> str:
    return f"(EngineCore pid=9) {level} 01-01 00:00:00 [core.py:1] {text}\n"
