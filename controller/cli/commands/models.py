"""The `models` command."""

import asyncio
from typing import Any

import click

from controller.cli.flags import with_flags
from controller.cli.inspector import inspecting
from controller.cli.model_tables import MODEL_HEADERS, model_rows, print_sizes_and_spares
from controller.cli.output import (
    output_option,
    print_json,
    print_line,
    print_table,
    print_warnings,
)
from controller.cli.reports.models import models_report
from controller.cli.shared_flags import CONNECTION, HISTORY, TEMPLATES
from controller.model import names
from controller.model.fields import Json


@with_flags(CONNECTION, TEMPLATES, HISTORY)
@click.command()
@output_option
def models(output: str, **values: Any) -> None:
    """Show each model's size, where it sleeps, and whether a requester can reach it now."""
    (print_json if output == "json" else _print)(asyncio.run(_inquire(values)))


async def _inquire(values: dict[str, Any]) -> Json:
    async with inspecting(values) as inspector:
        return models_report(inspector)


def _print(report: Json) -> None:
    def title(item: Json, name: str) -> str:
        return names.title((item["namespace"], item[name]), report["namespaces"])

    if report["models"]:
        rows = [
            (title(each, "name"), *row) for each in report["models"] for row in model_rows(each)
        ]
        print_table(("MODEL", *MODEL_HEADERS), rows)
        print_line()
        print_sizes_and_spares(report["models"], report["namespaces"])
    else:
        where = ", ".join(report["namespaces"]) or "any namespace"
        print_line(f"There is no InferenceServerConfig in {where}.")
    if report["unknown"]:
        print_line()
        print_table(
            ("LAUNCHER OF UNKNOWN CONTENTS", "NODE", "CONFIG"),
            [(title(each, "launcher"), each["node"], each["config"]) for each in report["unknown"]],
        )
    print_warnings(report["warnings"])
