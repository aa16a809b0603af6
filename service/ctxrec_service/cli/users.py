"""The `users`, `erase` and `merge` commands."""

from itertools import islice
from typing import Annotated

from typer import Argument, BadParameter, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import (
    ConnectionOptions,
    LimitOption,
    WaitOption,
    YesOption,
    confirm_action,
    repeatable_option,
)
from ctxrec_service.cli.output import print_table
from ctxrec_service.cli.parsing import parse_key_values, parse_value

app = create_command_group("List and set user attributes.")


@app.command("list")
@command
def list_users(
    connection: ConnectionOptions,
    user: Annotated[str | None, Option(help="Filter by user id.")] = None,
    limit: LimitOption = 50,
) -> None:
    """List users and their attributes."""
    connection.print_result(list(islice(connection.client.users(user), limit)), print_table)


@app.command("set")
@command
def set_user(
    user: str,
    connection: ConnectionOptions,
    attribute: Annotated[
        list[str] | None, repeatable_option("A user attribute.", "KEY=VALUE")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove all attributes.")] = False,
) -> None:
    """Replace a user's attributes."""
    if bool(attribute) == clear:
        raise BadParameter("exactly one of --attribute and --clear is required")
    texts = parse_key_values(attribute, "--attribute")
    attributes = {key: parse_value(text) for key, text in texts.items()}
    accepted_count = connection.client.put_users([{"user_id": user, "attributes": attributes}])
    connection.print_message({"accepted": accepted_count}, f"{accepted_count:,} accepted.")


@command
def erase_user(
    user: str, connection: ConnectionOptions, yes: YesOption = False, wait: WaitOption = True
) -> None:
    """Erase a user's events, attributes and all data derived from them."""
    confirm_action(f"Erase user {user!r} from dataset {connection.dataset}?", skip=yes)
    erasure = connection.client.erase_user(user)
    # The purge job also runs for an unknown user: a model may contain previously deleted events.
    job = connection.wait_for_job(erasure, "Purging", wait) if wait or erasure["found"] else erasure
    response = {**erasure, **job}
    if not erasure["found"]:
        connection.exit_not_found(response, f"events, attributes or aliases of user {user!r}")
    connection.print_message(
        response, f"Erased user {user}. Events deleted: {erasure['deleted']:,}."
    )


@command
def merge_users(
    source: Annotated[str, Argument(help="The user id that becomes an alias of TARGET.")],
    target: Annotated[str, Argument(help="The user id that receives the events.")],
    connection: ConnectionOptions,
) -> None:
    """Move one user's events and attributes to another user."""
    response = connection.client.merge_users(source, target)
    connection.print_message(
        response, f"Moved {response['moved']:,} events to {response['user_id']}."
    )
