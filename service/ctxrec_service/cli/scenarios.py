"""The `scenarios` commands."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import ConnectionOptions, YesOption, confirm_action
from ctxrec_service.cli.output import print_table
from ctxrec_service.cli.parsing import drop_unset, parse_json_object
from ctxrec_service.cli.recommendations import RuleOptions

app = create_command_group("List, store and delete scenarios: named placements.")

ScenarioNameArgument = Annotated[str, Argument(help="The scenario name.")]


@app.command("list")
@command
def list_scenarios(connection: ConnectionOptions) -> None:
    """List the stored and built-in scenarios."""
    scenarios = connection.client.list_scenarios()
    connection.print_result(scenarios, lambda _: print_table(map(_format_row, scenarios)))


@app.command("show")
@command
def show_scenario(name: ScenarioNameArgument, connection: ConnectionOptions) -> None:
    """Show a scenario's kind and rules."""
    connection.print_result(connection.client.get_scenario(name), _print_scenario)


@app.command("put")
@command
def put_scenario(
    name: ScenarioNameArgument,
    rules: RuleOptions,
    connection: ConnectionOptions,
    definition: Annotated[
        str, Argument(help="The scenario as JSON or @FILE. Options override its fields.")
    ] = "{}",
    kind: Annotated[
        str | None, Option(help="A kind that `scenarios list` shows. Default: personalized.")
    ] = None,
) -> None:
    """Create or replace a scenario."""
    fields = parse_json_object(definition, "DEFINITION") | rules.to_dict() | drop_unset(kind=kind)
    connection.print_result(connection.client.put_scenario(name, fields), _print_scenario)


@app.command("delete")
@command
def delete_scenario(
    name: ScenarioNameArgument, connection: ConnectionOptions, yes: YesOption = False
) -> None:
    """Delete a stored scenario."""
    confirm_action(f"Delete scenario {name}?", skip=yes)
    connection.client.delete_scenario(name)
    connection.print_message({"deleted": name}, f"Deleted scenario {name}.")


def _print_scenario(scenario: Mapping[str, Any]) -> None:
    print_table([_format_row(scenario)])


def _format_row(scenario: Mapping[str, Any]) -> dict[str, object]:
    rules = dict(scenario)
    row = {"Name": rules.pop("name"), "Kind": rules.pop("kind")}
    is_built_in = rules.pop("built_in", False)
    return row | {"Rules": "(built in)" if is_built_in else json.dumps(rules, ensure_ascii=False)}
