"""The `events` commands, and `export`."""

from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import (
    ConnectionOptions,
    ContextOption,
    LimitOption,
    WaitOption,
    YesOption,
    confirm_action,
)
from ctxrec_service.cli.output import print_line, print_table, show_progress
from ctxrec_service.cli.parsing import drop_unset, parse_key_values, parse_value

app = create_command_group("Add, list and delete events.")

ExportFormat = Literal["jsonl", "csv", "parquet"]
_FORMATS_BY_SUFFIX: dict[str, ExportFormat] = {".csv": "csv", ".parquet": "parquet"}


@app.command("add")
@command
def add_event(
    user: str,
    item: str,
    connection: ConnectionOptions,
    event_type: Annotated[str | None, Option("--type", help="Event type. Default: view.")] = None,
    at: Annotated[str | None, Option(metavar="TIME", help="Timestamp. Default: now.")] = None,
    rating: Annotated[str | None, Option(metavar="NUMBER")] = None,
    value: Annotated[float | None, Option(help="Such as the order line's revenue.")] = None,
    context: ContextOption = None,
) -> None:
    """Store one event."""
    event = drop_unset(
        event_type=event_type,
        timestamp=at,
        rating=rating and parse_value(rating),
        value=value,
        context=parse_key_values(context, "--context"),
    )
    response = connection.client.add_event(user_id=user, item_id=item, **event)
    connection.print_message(response, "Stored." if response["accepted"] else "Already stored.")


@app.command("list")
@command
def list_events(
    connection: ConnectionOptions,
    user: Annotated[str | None, Option(help="Filter by user id.")] = None,
    limit: LimitOption = 50,
) -> None:
    """List events in insertion order."""
    connection.print_result(list(islice(connection.client.events(user), limit)), print_table)


@app.command("delete")
@command
def delete_events(
    connection: ConnectionOptions,
    event_id: Annotated[str | None, Option(help="Filter by event id.")] = None,
    import_id: Annotated[str | None, Option(help="Filter by import id.")] = None,
    before: Annotated[str | None, Option(metavar="TIME", help="Only events before TIME.")] = None,
    yes: YesOption = False,
) -> None:
    """Delete the events that match all given filters."""
    filters = drop_unset(event_id=event_id, import_id=import_id, before=before)
    if not filters:
        raise typer.BadParameter("--event-id, --import-id or --before is required")
    confirm_action(f"Delete the matching events from dataset {connection.dataset}?", skip=yes)
    deleted_count = connection.client.delete_events(**filters)
    # An id that matches nothing is an error; an empty time range is not.
    if not deleted_count and (event_id or import_id):
        connection.exit_not_found({"deleted": 0}, "matching events")
    connection.print_message({"deleted": deleted_count}, f"{deleted_count:,} deleted.")


@app.command("delete-context")
@command
def delete_context_key(
    key: str, connection: ConnectionOptions, yes: YesOption = False, wait: WaitOption = True
) -> None:
    """Remove a context key from events, models and reports.

    The events themselves are kept.
    """
    confirm_action(f"Remove context key {key!r} from dataset {connection.dataset}?", skip=yes)
    job = connection.wait_for_job(connection.client.delete_context_key(key), "Purging", wait)
    updated_count = (job["result"] or {}).get("updated")
    if updated_count == 0:
        connection.exit_not_found(job, f"events with context key {key!r}")
    connection.print_result(
        job, lambda _: print_line(f"Removed context key {key} from {updated_count:,} events.")
    )


@command
def export_events(
    file: Annotated[Path, Argument(dir_okay=False, help="The output file.")],
    connection: ConnectionOptions,
    format: Annotated[
        ExportFormat | None, Option(help="Default: inferred from the file extension, else jsonl.")
    ] = None,
    kind: Annotated[Literal["events", "users"], Option(help="The rows to export.")] = "events",
) -> None:
    """Export a dataset's events or user attributes to a file.

    The file can be imported again without loss.
    """
    format = format or _FORMATS_BY_SUFFIX.get(file.suffix.lower(), "jsonl")
    client = connection.client
    export = client.export_users if kind == "users" else client.export_events
    with show_progress("Exporting", total=None) as on_progress:
        export(file, format, on_bytes=on_progress)
    connection.print_saved_file(file)
