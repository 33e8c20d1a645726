"""The demo on screen: a live table on a terminal, and plain steps elsewhere."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from controller.cli.demo.story import CONFIG, FLEET, NAMESPACE
from controller.cli.output import console, table
from controller.model.names import Key
from controller.model.pods import Launcher
from controller.state.cluster import Cluster
from controller.state.roles import Role, role_in

_MARKS = {
    "bound": ("◆", "cyan"),
    "Ready": ("●", "green"),
    "staged": ("◇", "magenta"),
    "starting": ("○", "yellow"),
    "leaving": ("·", "red"),
}


class View:
    def __init__(self) -> None:
        self.console = console()
        self.fleet: Cluster | None = None
        self._lines: list[Text] = []

    def say(self, text: str, style: str = "") -> None:
        if self.console.is_terminal:
            self._lines.append(Text(text, style))
        else:
            print(text, flush=True)

    def step_done(self, outcome: str) -> None:
        self.say(f"   ok: {outcome}", "green")
        if not self.console.is_terminal:
            for name, _, policy, demand, _ in self._rows():
                states = [self._state(each) for each in self._launchers(name)]
                summary = ", ".join(f"{states.count(s)} {s}" for s in _MARKS if s in states)
                print(f"      {name:9} policy {policy}  demand {demand}  {summary or 'none'}")

    def __rich__(self) -> RenderableType:
        legend = Text("   ").join(
            Text(f"{m} {state}", style) for state, (m, style) in _MARKS.items()
        )
        return Group(*self._lines, Text(), self._table(), Text(), legend)

    def _table(self) -> Table:
        return table(("NODE", "HARDWARE", "POLICY", "DEMAND", "LAUNCHERS"), self._rows())

    def _rows(self) -> list[tuple[str, str, int, int, Text]]:
        if self.fleet is None:
            return []
        rows = []
        for name, resources in FLEET.items():
            key = Key(NAMESPACE, name, CONFIG)
            hardware = next((f"{r}: {n}" for r, n in resources.items()), "no GPU")
            policy = max((ask.count for ask in self.fleet.desired(key)), default=0)
            states = sorted(map(self._state, self._launchers(name)), key=list(_MARKS).index)
            marks = Text(" ").join(Text(*_MARKS[state]) for state in states)
            rows.append(
                (name, hardware, policy, self.fleet.occupancy.demand(key).requesters, marks)
            )
        return rows

    def _launchers(self, node: str) -> tuple[Launcher, ...]:
        return self.fleet.occupancy.launchers(Key(NAMESPACE, node, CONFIG)) if self.fleet else ()

    def _state(self, launcher: Launcher) -> str:
        if not launcher.live:
            return "leaving"
        if launcher.requester:
            return "bound"
        if not launcher.ready:
            return "starting"
        return "staged" if self.fleet and role_in(self.fleet, launcher) is Role.STAGED else "Ready"
