"""Resolves a path, a stream or a PostgreSQL query to a file that can be read more than once."""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ctxrec.errors import InputError

type Source = str | os.PathLike[str] | io.BufferedIOBase


@contextmanager
def open_as_file(
    source: Source, query: str | None = None, temporary_directory: Path | None = None
) -> Iterator[Path]:
    """Yields the path of a regular file, or of a temporary copy of a stream or a query result.

    With a `query`, `source` is the URL of a PostgreSQL database.
    """
    location = "" if isinstance(source, io.BufferedIOBase) else os.fspath(source)
    is_database = location.startswith("postgres") and "://" in location
    if is_database != (query is not None):
        raise InputError("a postgresql:// URL requires the option `query`, and `query` such a URL")
    if query is None and (path := Path(location).expanduser()).is_file():
        yield path
        return
    with TemporaryDirectory(prefix="ctxrec-", dir=temporary_directory) as directory:
        copy_path = Path(directory) / ("stream" if query is None else "query")
        if query is not None:
            _save_query_result(location, query, copy_path)
        elif isinstance(source, io.BufferedIOBase):
            _save_stream(source, copy_path)
        else:
            with path.open("rb") as pipe:
                _save_stream(pipe, copy_path)
        yield copy_path


def _save_stream(stream: io.BufferedIOBase, path: Path) -> None:
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file)


def _save_query_result(url: str, query: str, path: Path) -> None:
    """Runs `query` in a read-only transaction, and streams its rows to `path` as CSV."""
    # Slow to import, and only a query needs them.
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import asyncpg

    async def copy_rows() -> None:
        connection = await asyncpg.connect(re.sub(r"^postgresql\+\w+", "postgresql", url))
        try:
            async with connection.transaction(readonly=True):
                await connection.execute(
                    "SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 1"
                )
                # The newline terminates a trailing `--` comment.
                statement = query.strip().rstrip(";") + "\n"
                await connection.copy_from_query(statement, output=path, format="csv", header=True)
        finally:
            await connection.close()

    # In a separate thread, because a notebook's main thread already runs an event loop.
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(asyncio.run, copy_rows()).result()
        except (asyncpg.PostgresError, asyncpg.InterfaceError, OSError, ValueError) as error:
            raise InputError(f"the query failed: {str(error) or type(error).__name__}") from None
