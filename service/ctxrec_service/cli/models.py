"""The `models` commands, and `rollback`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import (
    ConnectionOptions,
    GateOption,
    WaitOption,
    YesOption,
    confirm_action,
)
from ctxrec_service.cli.output import format_timestamp, print_fields, print_line, print_table
from ctxrec_service.cli.parsing import parse_model_config

if TYPE_CHECKING:
    from ctxrec.client.types import ModelInfo

app = create_command_group("List, build and delete models.")

ModelNameArgument = Annotated[str, Argument(help="The model name.")]
# Keys of an `auto` summary that are not printed as fields, because `plain` states them as text.
_TEXT_SUMMARY_KEYS = ("plain", "signals", "factors", "validation")


@app.command("list")
@command
def list_models(connection: ConnectionOptions) -> None:
    """List the dataset's models."""
    models = list(connection.client.models())
    connection.print_result(models, lambda _: print_table(map(_format_row, models)))


@app.command("show")
@command
def show_model(connection: ConnectionOptions, name: ModelNameArgument = "default") -> None:
    """Show a model's config, training summary and versions."""
    connection.print_result(connection.client.get_model(name), _print_model)


@app.command("build")
@command
def build_model(
    connection: ConnectionOptions,
    name: ModelNameArgument = "default",
    config: Annotated[
        str | None, Argument(help="An algorithm name, JSON or @FILE. Default: the live config.")
    ] = None,
    gate: GateOption = None,
    wait: WaitOption = True,
) -> None:
    """Build and deploy a new version of a model."""
    if config:
        model_config = parse_model_config(config, "CONFIG")
    else:
        model_config = connection.client.get_model(name)["config"] or {}
    build_and_print_model(connection, name, model_config or {"algorithm": "auto"}, gate, wait)


@app.command("delete")
@command
def delete_model(
    name: ModelNameArgument, connection: ConnectionOptions, yes: YesOption = False
) -> None:
    """Delete a model and all its versions."""
    confirm_action(f"Delete model {name}?", skip=yes)
    connection.client.delete_model(name)
    connection.print_message({"deleted": name}, f"Deleted model {name}.")


@command
def roll_back_model(
    connection: ConnectionOptions,
    name: ModelNameArgument = "default",
    version: Annotated[
        int | None, Option(help="A retained version. Default: the previous one.")
    ] = None,
) -> None:
    """Roll a model back to an earlier version.

    That version stays pinned until the next manual build.
    """
    connection.print_result(connection.client.rollback_model(name, version), _print_live_version)


def build_and_print_model(
    connection: ConnectionOptions,
    name: str,
    config: Mapping[str, Any],
    gate: bool | None,
    wait: bool,
) -> None:
    """Builds model `name` with `config`, then prints its live version."""
    connection.wait_for_job(connection.client.put_model(name, config, gate=gate), "Building", wait)
    connection.print_result(connection.client.get_model(name), _print_live_version)


def _print_live_version(model: ModelInfo) -> None:
    status = "live and pinned" if model["pinned"] else "live"
    print_line(f"Version {model['version']} of model {model['name']} is {status}.")


def _format_row(model: ModelInfo) -> dict[str, object]:
    return {
        "Model": model["name"],
        "Algorithm": (model["config"] or {}).get("algorithm"),
        "Version": model["version"] or "not built",
        "Data through": format_timestamp(model["data_through"]),
        "Pinned": model["pinned"] or None,
        "Gated": model["gate"] or None,
        "Last error": model["last_error"],
    }


def _print_model(model: ModelInfo) -> None:
    config = {key: value for key, value in (model["config"] or {}).items() if value is not None}
    summary = model["summary"] or {}
    summary_fields = {
        key.replace("_", " ").capitalize(): value
        for key, value in summary.items()
        if key not in _TEXT_SUMMARY_KEYS
    }
    print_fields(_format_row(model) | {"Config": config} | summary_fields)
    print_line()
    if "plain" in summary:
        for sentence in summary["plain"]:
            print_line(sentence)
        print_line()
    rows = (
        {
            "Version": version["version"],
            "Live": version["live"],
            "Algorithm": version["config"]["algorithm"],
            "Build type": version["kind"],
            "Events": version["events"],
            "Build seconds": round(version["build_seconds"], 2),
            "Size (MB)": round(version["bytes"] / 1e6, 2),
            "Built": format_timestamp(version["created_at"]),
        }
        for version in model["versions"]
    )
    print_table(rows, "The model has no versions.")
