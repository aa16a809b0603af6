"""The `datasets` commands, and `describe`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import (
    ConnectionOptions,
    NegativeTypeOption,
    OptionalSourceArgument,
    ReaderOptions,
    WeightOption,
    YesOption,
    confirm_action,
)
from ctxrec_service.cli.output import format_timestamp, print_fields, print_line, print_table
from ctxrec_service.cli.parsing import drop_unset, parse_key_numbers, parse_value

if TYPE_CHECKING:
    from ctxrec.client.types import Dataset

app = create_command_group("List, create, update and delete datasets.")

_MAX_DISPLAYED_VALUES = 7


@app.command("list")
@command
def list_datasets(connection: ConnectionOptions) -> None:
    """List the datasets."""
    datasets = list(connection.client.datasets())
    connection.print_result(datasets, lambda _: print_table(map(_format_row, datasets)))


@app.command("set")
@command
def set_dataset(
    name: str,
    connection: ConnectionOptions,
    timezone: Annotated[str | None, Option(help="IANA time zone, e.g. Europe/Prague.")] = None,
    weight: WeightOption = None,
    negative_type: NegativeTypeOption = None,
    rebuild_after: Annotated[
        str | None, Option(metavar="SECONDS|off", help="Delay from a change to an automatic build.")
    ] = None,
    retention_days: Annotated[
        str | None, Option(metavar="DAYS|off", help="Delete events older than this.")
    ] = None,
) -> None:
    """Create a dataset, or update its settings."""
    settings = drop_unset(
        timezone=timezone,
        event_weights=parse_key_numbers(weight, "--weight"),
        negative_event_types=negative_type,
    )
    limits = drop_unset(rebuild_after_seconds=rebuild_after, retention_days=retention_days)
    settings |= {key: None if text == "off" else parse_value(text) for key, text in limits.items()}
    connection.dataset = name
    connection.print_result(connection.client.put_dataset(**settings), _print_settings)


@app.command("show")
@command
def show_dataset(
    connection: ConnectionOptions, name: Annotated[str | None, Argument()] = None
) -> None:
    """Show a dataset's settings."""
    connection.dataset = name or connection.dataset
    connection.print_result(connection.client.get_dataset(), _print_settings)


@app.command("delete")
@command
def delete_dataset(name: str, connection: ConnectionOptions, yes: YesOption = False) -> None:
    """Delete a dataset with its events, items and models."""
    connection.dataset = name
    event_count = connection.client.get_dataset()["stats"]["events"]
    confirm_action(f"Delete dataset {name} and its {event_count:,} events?", skip=yes)
    connection.client.delete_dataset()
    connection.print_message({"deleted": name}, f"Deleted dataset {name}.")


@command
def describe_data(
    reader_options: ReaderOptions,
    connection: ConnectionOptions,
    file: OptionalSourceArgument = None,
) -> None:
    """Show the statistics of a local file or a dataset."""
    if file is None:
        stats = connection.client.get_dataset()["stats"]
    else:
        from ctxrec.inputs import describe

        stats = describe(reader_options.load_interactions(file, {}))
    connection.print_result(stats, _print_stats)


def _format_row(dataset: Dataset) -> dict[str, object]:
    counts = {name.title(): dataset["stats"].get(name) for name in ("events", "users", "items")}
    return {"Dataset": dataset["name"], **counts, "Time zone": dataset["timezone"]}


def _print_settings(dataset: Dataset) -> None:
    delay, retention_days = dataset["rebuild_after_seconds"], dataset["retention_days"]
    print_fields(
        _format_row(dataset)
        | {
            "Event weights": dataset["event_weights"],
            "Negative event types": dataset["negative_event_types"],
            "Automatic builds": "off" if delay is None else f"{delay:g} s after a change",
            "Retention": "unlimited" if retention_days is None else f"{retention_days:g} days",
        }
    )


def _print_stats(stats: Mapping[str, Any]) -> None:
    if not stats["events"] or "density" not in stats:
        suffix = " The other statistics are being computed." if stats["events"] else ""
        print_line(f"{stats['events']:,} events.{suffix}")
        return
    popularity = stats["popularity"]
    start, end = format_timestamp(stats["first_event"]), format_timestamp(stats["last_event"])
    print_fields(
        {
            **{name.title(): stats[name] for name in ("events", "users", "items")},
            "Density": f"{stats['density'] * 100:.3g}%",
            "Time span": f"{start} to {end} UTC ({stats['span_days']:,.0f} days)",
            "Events per user": stats["events_per_user"],
            "Events per item": stats["events_per_item"],
            "Users with 1 event": f"{stats['users_with_one_event']:.1%}",
            "Users with over 10 events": f"{stats['users_with_over_ten_events']:.1%}",
            "Tied timestamps": f"{stats['tied_share']:.1%}",
            "Repeat events": f"{stats['repeat_share']:.1%}",
            "Events with a rating": f"{stats['rated_share']:.1%}",
            "Event types": _format_top_values(stats["event_types"], stats["events"]),
            "Events on the top items": [
                f"{fraction:.0%} on the top {percentile}"
                for percentile, fraction in popularity["share_of_top"].items()
            ],
            "Popularity Gini index": popularity["gini"],
        }
    )
    print_line()
    print_table(
        {"Context factor": factor, "Most frequent": _format_top_values(counts, stats["events"])}
        for factor, counts in stats["traffic"].items()
    )
    if stats.get("current") is False:
        print_line("Except for the event count, these statistics predate the latest changes.")


def _format_top_values(counts: Mapping[str, int], total: int) -> list[str]:
    """Returns the most frequent values, each with its percentage of `total`."""
    top_values = sorted(counts, key=lambda value: -counts[value])[:_MAX_DISPLAYED_VALUES]
    return [f"{value} ({counts[value] / total:.0%})" for value in top_values if counts[value]]
