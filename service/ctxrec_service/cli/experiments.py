"""The `experiments` commands: A/B traffic splits and their online results."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import ConnectionOptions
from ctxrec_service.cli.output import print_line, print_table
from ctxrec_service.cli.parsing import parse_key_numbers

if TYPE_CHECKING:
    from ctxrec.client.types import TrafficSplit

app = create_command_group("Run A/B tests of models, and show their results.")


@app.command("split")
@command
def split_traffic(
    connection: ConnectionOptions,
    shares: Annotated[list[str] | None, Argument(metavar="[MODEL=SHARE]...")] = None,
) -> None:
    """Set or show the traffic split between models."""
    if shares:
        split = connection.client.put_split(parse_key_numbers(shares, "MODEL=SHARE"))
    else:
        split = connection.client.get_split()
    connection.print_result(split, _print_split)


@app.command("stop")
@command
def stop_experiment(connection: ConnectionOptions) -> None:
    """Route all traffic to the default model."""
    if not (split := connection.client.get_split())["shares"]:
        connection.exit_not_found(split, "traffic split")
    connection.client.delete_split()
    connection.print_result(connection.client.get_split(), _print_split)


@app.command("results")
@command
def show_results(
    connection: ConnectionOptions,
    since: Annotated[str | None, Option(metavar="TIME", help="The start of the period.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The end of the period.")] = None,
    conversion_type: Annotated[
        list[str] | None,
        Option(help="An event type that counts as a conversion. Repeatable. Default: purchase."),
    ] = None,
    scenario: Annotated[str | None, Option(help="Count only this scenario's lists.")] = None,
) -> None:
    """Show click-through rates, conversion rates and revenue by model and by scenario.

    Each rate has a 95% confidence interval.
    """
    response = connection.client.online_results(
        since=since, until=until, conversion_types=conversion_type, scenario=scenario
    )
    connection.print_result(response, _print_results)


def _print_results(response: Mapping[str, Any]) -> None:
    model_rows = (
        {"Model": result["model"], "Traffic": result["traffic"], **_format_outcome(result)}
        for result in response["results"]
    )
    print_table(model_rows, "No impressions recorded.")
    if any(result["scenario"] for result in response["scenarios"]):
        print_line()
        print_table(
            {"Scenario": result["scenario"] or "(none)", **_format_outcome(result)}
            for result in response["scenarios"]
        )


def _print_split(split: TrafficSplit) -> None:
    total = sum(split["shares"].values())
    rows = (
        {"Model": model, "Users": f"{share / total:.1%}"}
        for model, share in split["shares"].items()
    )
    print_table(rows, "Traffic is not split: the default model serves all users.")


def _format_outcome(result: Mapping[str, Any]) -> dict[str, object]:
    format_rate = "{rate:.2%} ({low:.2%} to {high:.2%})".format_map
    return {
        "Impressions": result["lists"],
        "Click-through rate": format_rate(result["click_rate"]),
        "Conversion rate": format_rate(result["conversion_rate"]),
        "Revenue": f"{result['revenue']:,.2f}",
    }
