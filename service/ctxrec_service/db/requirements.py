"""The start-up checks of the database and the role."""

import logging

import asyncpg

from ctxrec_service.db.database import RawConnection
from ctxrec_service.db.errors import DatabaseSetupError

_SELECT_PROPERTIES = """
    SELECT quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
           current_setting('server_encoding') AS encoding,
           current_setting('transaction_read_only') = 'on' AS is_read_only,
           to_regclass('ctxrec_schema_version') IS NOT NULL AS is_installed,
           has_database_privilege(current_database(), 'TEMP')
               OR has_schema_privilege(current_schema(), 'CREATE') IS NOT false AS can_stage"""

logger = logging.getLogger(__name__)


async def check_database(connection: RawConnection) -> None:
    """Raises DatabaseSetupError if ctxrec cannot work in the database."""
    [properties] = await connection.fetch(_SELECT_PROPERTIES)
    role, database = properties["role"], properties["database"]
    if properties["is_read_only"]:
        raise DatabaseSetupError(
            f"The database {database} is read-only: the server is a standby, or "
            "default_transaction_read_only is on. Connect to the primary."
        )
    if not properties["can_stage"]:
        raise DatabaseSetupError(
            f"The role {role} has neither the TEMP privilege nor CREATE on ctxrec's schema, and "
            f"imports need one. Run: GRANT TEMP ON DATABASE {database} TO {role};"
        )
    if properties["encoding"] != "UTF8":
        _report_encoding(properties)


def _report_encoding(properties: asyncpg.Record) -> None:
    message = (
        f"The database {properties['database']} has the encoding {properties['encoding']}, "
        "and ctxrec requires UTF8 (UTF-8). Create one with: "
        "CREATE DATABASE ctxrec ENCODING 'UTF8' LOCALE 'C' TEMPLATE template0;"
    )
    if not properties["is_installed"]:
        raise DatabaseSetupError(message)
    # Release 0.1.0 accepted any encoding, and what it stored must open.
    logger.warning("%s Then restore a dump into it. Until then, some text is rejected.", message)
