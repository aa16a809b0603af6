"""SQL as text: quoting for statements without parameters (SET, DDL), and command tags."""

from collections.abc import Mapping


def quote_identifier(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def quote_literal(value: str) -> str:
    return "E'{}'".format(value.replace("\\", "\\\\").replace("'", "''"))


def parse_row_count(command_tag: str) -> int:
    """Returns the number of rows that a tag such as `DELETE 3` or `INSERT 0 3` reports."""
    return int(command_tag.split()[-1])


def build_settings_sql(settings: Mapping[str, str], *, is_local: bool) -> str:
    """Returns a query with no rows that applies `settings` to the transaction, or the session."""
    calls = (
        f"set_config({quote_literal(name)}, {quote_literal(value)}, {is_local})"
        for name, value in settings.items()
    )
    return f"SELECT WHERE num_nulls({', '.join(calls)}) < 0"
