"""Rewrites the tables in docs/settings.md from the flags."""

from pathlib import Path

from controller.cli.commands.run import MAIN_FLAGS, TUNING_FLAGS
from controller.cli.flags import Flag

PAGE = Path(__file__).parents[1] / "docs/settings.md"
HEADER = "| Flag | Value | Default | Meaning |\n|---|---|---|---|\n"


TUNING = "\n## Tuning\n\nThe defaults suit most fleets.\n\n"


def page() -> str:
    """The tables end the page. The text before them is written by hand."""
    return (
        PAGE.read_text().partition(HEADER)[0] + _table(MAIN_FLAGS) + TUNING + _table(TUNING_FLAGS)
    )


def _table(flags: tuple[Flag, ...]) -> str:
    rows = []
    for flag in flags:
        name = f"`--{flag.name}`" + (f", `{flag.short}`" if flag.short else "")
        value = flag.kind.metavar.strip("[]" if "|" in flag.kind.metavar else "").lower()
        default = f"`{flag.spelled_default}`" if flag.spelled_default else ""
        rows.append(f"| {name} | {value.replace('|', ', ')} | {default} | {flag.help} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page())
