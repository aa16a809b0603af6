"""The rejected rows of an import, stored as JSON Lines in chunks of whole lines."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from typing import IO, Any

import pyarrow as pa
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.io.csv_escaping import escape_formulas
from ctxrec_service.db.copy import to_csv
from ctxrec_service.db.database import Database
from ctxrec_service.jobs.files import read_file, write_file

REJECTED_FILE = "rejected"
CHUNK_BYTES = 2**18
MAX_REPORTED_PROBLEMS = 10

# The keys are `line`, `reason` and `row`.
Problem = Mapping[str, Any]


class RejectedRows:
    """Buffers rejected rows in `file`, since there may be millions."""

    def __init__(self, file: IO[bytes]) -> None:
        self.count = 0
        self.first_problems: list[Problem] = []
        self._file = file

    def add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._file.write(json.dumps(problem).encode() + b"\n")
            self.count += 1
            if len(self.first_problems) < MAX_REPORTED_PROBLEMS:
                self.first_problems.append(problem)

    async def store(self, connection: AsyncConnection, job_id: int) -> None:
        """Saves the buffered rows as a file of the job."""
        self._file.seek(0)
        chunks = map(b"".join, iter(partial(self._file.readlines, CHUNK_BYTES), []))
        await write_file(connection, job_id, REJECTED_FILE, chunks)


async def read_rejected_rows(database: Database, job_id: int) -> AsyncIterator[list[Problem]]:
    """Yields the job's rejected rows, one chunk at a time."""
    async for chunk in read_file(database, job_id, REJECTED_FILE):
        yield json.loads(b"[" + b",".join(chunk.splitlines()) + b"]")


async def stream_rejected_csv(database: Database, job_id: int) -> AsyncIterator[bytes]:
    yield b"line,reason,row\n"
    async for problems in read_rejected_rows(database, job_id):
        if problems:
            yield await asyncio.to_thread(_to_escaped_csv, problems)


def _to_escaped_csv(problems: list[Problem]) -> bytes:
    table = pa.Table.from_pylist(problems)
    escaped_columns = {name: escape_formulas(table[name]) for name in ("reason", "row")}
    return to_csv(pa.table({"line": table["line"], **escaped_columns}))
