"""Tracks the work that an error in our own code has halted, so that other work goes on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import product
from typing import NamedTuple

from controller.model.names import Key, title
from controller.model.server_configs import ServerConfig
from controller.state.counting import index
from controller.state.timers import Timers, earliest

RETRY_SECONDS = 10.0
EVERYWHERE = Key("", "", "")


class Stage(StrEnum):
    """The kind of work that failed."""

    INDEX = "index"
    """Indexing a change. The indexes may be half updated, and only a restart rebuilds them."""
    ALLOCATE = "allocate"
    PRELOAD = "preload"
    RECONCILE = "reconcile"
    REPORT = "report"


class Halt(NamedTuple):
    stage: Stage
    what: str
    """Names the object or the work, for messages."""
    place: Key = EVERYWHERE
    """The keys that it concerns. An empty field matches any value."""

    @classmethod
    def of_model(cls, stage: Stage, model: ServerConfig) -> "Halt":
        return cls(stage, f"model {title(model.ref)}", Key(model.namespace, "", model.config))

    @property
    def bars_deletes(self) -> bool:
        return self.stage in (Stage.INDEX, Stage.ALLOCATE)

    @property
    def bars_creates(self) -> bool:
        """Whether a key's own Pods may be miscounted, so that creates might never end."""
        return self.stage is Stage.INDEX and all(self.place)

    @property
    def text(self) -> str:
        text = f"an internal error (see the log) keeps us from handling {self.what}"
        if self.stage is Stage.INDEX:
            done = "created or deleted" if self.bars_creates else "deleted"
            return f"{text}; no launcher that it concerns is {done} until the controller restarts"
        if self.bars_deletes:
            return f"{text}; no launcher that it concerns is deleted until a retry succeeds"
        return f"{text}; it is retried"


class Halts:
    """The halts in force. One ends once its work was retried and has not failed for a while."""

    def __init__(self) -> None:
        self.by_place: dict[Key, set[Halt]] = {}
        self.errors: Counter[Stage] = Counter()
        self.unlogged: dict[Halt, Exception] = {}
        self._retries: Timers[Halt, None] = Timers()
        self._ends: Timers[Halt, None] = Timers()

    def __iter__(self) -> Iterator[Halt]:
        return (halt for halts in self.by_place.values() for halt in sorted(halts))

    @property
    def wake_at(self) -> float | None:
        return earliest((self._retries.first(), self._ends.first()))

    def of(self, key: Key) -> list[Halt]:
        if not self.by_place:
            return []
        places = dict.fromkeys(product((key.namespace, ""), (key.node, ""), (key.config, "")))
        return sorted(halt for place in places for halt in self.by_place.get(Key(*place), ()))

    def is_paused(self, halt: Halt) -> bool:
        """Whether the work has failed, and its retry is not due yet."""
        return halt in self._retries

    def note(self, halt: Halt, error: Exception, now: float) -> None:
        """Starts or prolongs a halt. Only the error that starts it is logged."""
        self.errors[halt.stage] += 1
        if halt not in self.by_place.get(halt.place, ()):
            index(self.by_place, halt.place, halt, True)
            self.unlogged[halt] = error
        if halt.stage is not Stage.INDEX and not self.is_paused(halt):
            self._ends.cancel(halt)
            self._retries.set(halt, now + RETRY_SECONDS, None)

    @contextmanager
    def containing(self, halt: Halt, now: float) -> Iterator[None]:
        """Turns an error in the block into a halt."""
        try:
            yield
        except Exception as error:
            self.note(halt, error, now)

    def due(self, now: float) -> list[Halt]:
        """Returns the halts that end now, and those whose work is to be retried."""
        ended = [halt for halt, _ in self._ends.due(now)]
        for halt in ended:
            index(self.by_place, halt.place, halt, False)
        retried = [halt for halt, _ in self._retries.due(now)]
        for halt in retried:
            self._ends.set(halt, now + RETRY_SECONDS, None)
        return ended + retried
