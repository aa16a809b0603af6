"""The `@command` decorator, which expands option groups and maps exceptions to exit codes."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import IntEnum
from functools import cache, wraps
from typing import Any

import typer

from ctxrec_service.cli.output import print_to_stderr, replace_option_names


class ExitCode(IntEnum):
    FAILED = 1
    UNREACHABLE = 3
    NOT_FOUND = 4
    FORBIDDEN = 5
    ROWS_REJECTED = 6
    INTERRUPTED = 130


_EXIT_CODES_BY_STATUS = {
    404: ExitCode.NOT_FOUND,
    429: ExitCode.UNREACHABLE,
    503: ExitCode.UNREACHABLE,
}


def create_command_group(help: str) -> typer.Typer:
    return typer.Typer(help=help, no_args_is_help=True, rich_markup_mode=None)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command function for Typer.

    A parameter annotated with a dataclass is an option group: each of its fields becomes an option.
    Client, input and I/O errors are printed on one line and exit with an `ExitCode`.
    """
    parameters = _get_parameters(function)
    group_types: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if is_dataclass(parameter.annotation)
    }
    expanded = [parameter for parameter in parameters if parameter.name not in group_types]
    for group_type in group_types.values():
        expanded += _get_parameters(group_type)

    @wraps(function)
    def wrapper(**values: Any) -> None:
        for name, group_type in group_types.items():
            fields = _get_parameters(group_type)
            values[name] = group_type(**{field.name: values.pop(field.name) for field in fields})
        try:
            function(**values)
        except KeyboardInterrupt:
            raise typer.Exit(ExitCode.INTERRUPTED) from None
        except Exception as error:
            if (classification := _classify_error(error)) is None:
                raise
            message, exit_code = classification
            print_to_stderr(f"Error: {message}")
            raise typer.Exit(exit_code) from None

    wrapper.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded}
    return wrapper


@cache
def _get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]


def _classify_error(error: Exception) -> tuple[str, ExitCode] | None:
    """Returns the message and exit code, or None for Typer's exceptions and unexpected errors."""
    from pydantic import ValidationError

    from ctxrec.client.errors import ApiError, ClientError, UnreachableError
    from ctxrec.errors import InputError, format_error_detail

    if isinstance(error, UnreachableError):
        hint = "Start the service with `ctxrec serve`, or set --url."
        return f"{error}. {hint}", ExitCode.UNREACHABLE
    if isinstance(error, ApiError):
        if error.status in (401, 403):
            return f"{error}. Set --api-key or CTXREC_API_KEY.", ExitCode.FORBIDDEN
        return str(error), _EXIT_CODES_BY_STATUS.get(error.status, ExitCode.FAILED)
    if isinstance(error, ClientError | InputError):
        return replace_option_names(str(error)), ExitCode.FAILED
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        is_missing = isinstance(error, FileNotFoundError)
        return message, ExitCode.NOT_FOUND if is_missing else ExitCode.FAILED
    if isinstance(error, ValidationError):
        return format_error_detail(error.errors()), ExitCode.FAILED
    return None
