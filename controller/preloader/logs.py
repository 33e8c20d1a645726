"""Finds a sleeper's size, or the cause of a failure, in a vLLM instance's log."""

import re
from itertools import takewhile

_BACKED_UP = re.compile(r"\b(\d{1,4}(?:\.\d+)?) GiB is backed up in CPU")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PREFIX = re.compile(r"^(\(\S+ pid=\d+\) )*([A-Z]+ [\d-]+ [\d:]+ \[\S+\] )?")
_ERROR = re.compile(r"[\w.]*(Error|Exception): |\S+: error: ")


def backed_up_mebibytes(log: str) -> int:
    """Returns what a sleep copied from one GPU, or 0 if the log does not say."""
    return round(max(map(float, _BACKED_UP.findall(log)), default=0) * 1024)


def cause_of_failure(log: str) -> str:
    """Returns the last error that does not merely point to another, or else the last line."""
    bare = (_PREFIX.sub("", line).strip() for line in _COLOUR.sub("", log).splitlines())
    lines = [line for line in bare if line]
    for at, line in reversed(list(enumerate(lines))):
        if not _ERROR.match(line) or "root cause" in line:
            continue
        if "validation error" not in line:
            return line
        # Pydantic's line only counts the errors. The first one follows it.
        details = takewhile(lambda each: "For further information" not in each, lines[at + 1 :])
        return " ".join([line.partition(": ")[2] + ":", *details]).partition(" [type=")[0]
    return lines[-1] if lines else "its log is empty"
