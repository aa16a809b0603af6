"""The `keys` commands."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import ConnectionOptions, repeatable_option
from ctxrec_service.cli.output import format_timestamp, print_table, print_to_stderr
from ctxrec_service.cli.parsing import drop_unset

if TYPE_CHECKING:
    from ctxrec.client.types import Key

app = create_command_group("Create, list and revoke API keys.")


@app.command("create")
@command
def create_key(
    scope: Annotated[Literal["public", "read", "write", "admin"], Argument()],
    connection: ConnectionOptions,
    name: Annotated[str, Option(help="A label for the key.")] = "",
    all_datasets: Annotated[
        bool, Option("--all-datasets", help="Grant access to all datasets, not only --dataset.")
    ] = False,
    origin: Annotated[
        list[str] | None, repeatable_option("An origin that may use a public key.", "URL")
    ] = None,
    event_type: Annotated[
        list[str] | None,
        repeatable_option("A type that a public key may post. Default: all.", "TYPE"),
    ] = None,
    allow_values: Annotated[
        bool, Option("--allow-values", help="Let a public key post event values.")
    ] = False,
    rate_limit: Annotated[
        int | None, Option(help="A public key's requests per second. Default: 200.")
    ] = None,
    client_rate_limit: Annotated[
        int | None, Option(help="The same for each IP address. Default: 25.")
    ] = None,
) -> None:
    """Create an API key and print its secret once."""
    if all_datasets and scope == "public":
        raise BadParameter("a public key is for one dataset", param_hint="--all-datasets")
    dataset = None if all_datasets else connection.dataset
    options = drop_unset(
        origins=origin,
        event_types=event_type,
        allow_values=allow_values or None,
        rate_limit=rate_limit,
        client_rate_limit=client_rate_limit,
    )
    key = connection.client.create_key(scope, name=name, dataset=dataset, **options)
    connection.print_message(key, key["key"])
    datasets = "all datasets" if all_datasets else f"dataset {dataset}"
    print_to_stderr(
        f"Key {key['id']} has scope {scope} on {datasets}. Its secret cannot be shown again."
    )
    if "token_secret" in key and not connection.json:
        print_to_stderr(f"To sign user tokens on your server, keep: {key['token_secret']}")


@app.command("token")
@command
def create_user_token(
    user: str,
    connection: ConnectionOptions,
    expires_in: Annotated[int, Option(help="The lifetime in seconds.")] = 86_400,
) -> None:
    """Print a token with which a public key can act as the user."""
    response = connection.client.create_user_token(user, expires_in=expires_in)
    connection.print_message(response, response["token"])


@app.command("list")
@command
def list_keys(connection: ConnectionOptions) -> None:
    """List API keys, without their secrets."""
    keys = list(connection.client.keys())
    connection.print_result(keys, lambda _: print_table(map(_format_row, keys)))


@app.command("revoke")
@command
def revoke_key(key_id: str, connection: ConnectionOptions) -> None:
    """Revoke an API key on all replicas."""
    connection.client.revoke_key(key_id)
    connection.print_message({"revoked": key_id}, f"Revoked key {key_id}.")


def _format_row(key: Key) -> dict[str, object]:
    return {
        "Id": key["id"],
        "Name": key["name"] or None,
        "Scope": key["scope"],
        "Dataset": key["dataset"] or "(all)",
        "Origins": key.get("origins"),
        "Created": format_timestamp(key["created_at"]),
    }
