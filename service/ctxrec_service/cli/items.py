"""The `items` commands."""

from itertools import islice
from typing import Annotated, Any

from typer import Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import ConnectionOptions, LimitOption, repeatable_option
from ctxrec_service.cli.output import print_table
from ctxrec_service.cli.parsing import drop_unset, parse_key_values, parse_value

app = create_command_group("List, update and delete catalogue items.")


@app.command("list")
@command
def list_items(
    connection: ConnectionOptions,
    search: Annotated[str | None, Option(help="Search item titles and ids.")] = None,
    category: Annotated[str | None, Option(help="Filter by category.")] = None,
    limit: LimitOption = 50,
) -> None:
    """List catalogue items."""
    items = connection.client.items(search=search, category=category)
    connection.print_result(list(islice(items, limit)), _print_items)


def _print_items(items: list[Any]) -> None:
    """Omits the fields that are too long for a table."""
    print_table([item | {"description": None, "embedding": None} for item in items])


@app.command("set")
@command
def set_item(
    item: str,
    connection: ConnectionOptions,
    title: str | None = None,
    description: str | None = None,
    category: Annotated[list[str] | None, repeatable_option("An item category.", "NAME")] = None,
    attribute: Annotated[
        list[str] | None, repeatable_option("An item attribute.", "KEY=VALUE")
    ] = None,
    available: Annotated[bool | None, Option("--available/--unavailable")] = None,
    available_from: Annotated[str | None, Option(metavar="TIME")] = None,
    available_until: Annotated[str | None, Option(metavar="TIME")] = None,
) -> None:
    """Create an item, or update the given fields."""
    attributes = parse_key_values(attribute, "--attribute")
    fields: Any = drop_unset(
        item_id=item,
        title=title,
        description=description,
        categories=category,
        attributes={key: parse_value(text) for key, text in attributes.items()},
        available=available,
        available_from=available_from,
        available_until=available_until,
    )
    accepted_count = connection.client.put_items([fields])
    connection.print_message({"accepted": accepted_count}, f"{accepted_count:,} accepted.")


@app.command("delete")
@command
def delete_items(items: list[str], connection: ConnectionOptions) -> None:
    """Delete catalogue entries.

    To stop recommending an item, use `items set ITEM --unavailable` instead.
    """
    if not (deleted_count := connection.client.delete_items(items)):
        connection.exit_not_found({"deleted": 0}, "catalogue items with these ids")
    connection.print_message({"deleted": deleted_count}, f"{deleted_count:,} deleted.")
