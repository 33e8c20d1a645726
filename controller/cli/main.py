"""The entry point. A command's module is imported only when it is used."""

from collections.abc import Container
from importlib import import_module

import click

# The summaries are here so that listing the commands imports none of them.
_COMMANDS = {
    "run": "Run the controller. This is the default command.",
    "status": "Show the pool, and what is short and why.",
    "explain": "Show why a node, a Pod or a model is as it is.",
    "plan": "Preview what the controller would create and delete.",
    "models": "Show where each model sleeps, and whether a requester can reach it.",
    "steer": "Add to manifests what sends requesters to their model's sleepers.",
    "rollout": "Follow a staging or rollout, or promote a staged template.",
    "render": "Print the launcher Pod of each LauncherConfig in a file.",
    "simulate": "Replay a load against a modelled fleet, to size a pool.",
    "preload": "Load a model into a launcher. Only a preloader Pod runs this.",
    "demo": "Run the controller on a local control plane with a simulated GPU fleet.",
}
_ROLLOUT_COMMANDS = ("status", "promote")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = "demo.command" if cmd_name == "demo" else f"commands.{cmd_name}"
        command: click.Command = getattr(import_module(f"controller.cli.{module}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = _command_first(args, _COMMANDS) or ["run", *args]
        if args[0] == "rollout":
            args[1:] = _command_first(args[1:], _ROLLOUT_COMMANDS) or args[1:]
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        run = self.get_command(ctx, "run")
        assert run
        run.format_options(ctx, formatter)
        run.format_epilog(ctx, formatter)


def _command_first(args: list[str], commands: Container[str]) -> list[str] | None:
    """Moves the command before any flags, or returns None if there is no command."""
    if args and (args[0] in ("-h", "--help", "--version") or not args[0].startswith("-")):
        return list(args)
    for index in range(1, len(args)):
        before = args[index - 1]
        takes_value = before.startswith("-") and "=" not in before
        if args[index] in commands and (not takes_value or before in ("-A", "--all-namespaces")):
            return [args[index], *args[:index], *args[index + 1 :]]
    return None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="launcher-populator", prog_name="launcher-populator")
def main() -> None:
    """Keeps warm launcher Pods on GPU nodes for llm-d's fast model actuation."""
