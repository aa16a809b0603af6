"""A job's input and output files, stored in PostgreSQL so that any process can read them."""

from collections.abc import AsyncIterator, Collection, Iterable

from sqlalchemy import ColumnElement, delete, exists, func, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.jobs import job_files, jobs
from ctxrec_service.errors import NotFoundError


async def write_file(
    connection: AsyncConnection, job_id: int, name: str, chunks: Iterable[bytes]
) -> None:
    """Creates or replaces the job's file `name`, with one row per chunk of about 1 MB."""
    await connection.execute(delete(job_files).where(_match_file(job_id, name)))
    statement = insert(job_files).values(job_id=job_id, name=name)
    position = -1
    for position, data in enumerate(chunks):
        await connection.execute(statement, {"position": position, "data": data})
    if position < 0:
        await connection.execute(statement, {"position": 0, "data": b""})


async def append_chunk(connection: AsyncConnection, job_id: int, name: str, data: bytes) -> None:
    """Appends `data` to the job's file `name`, creating the file if necessary."""
    next_position = select(func.coalesce(func.max(job_files.c.position) + 1, 0)).where(
        _match_file(job_id, name)
    )
    await connection.execute(
        insert(job_files).values(
            job_id=job_id, name=name, position=next_position.scalar_subquery(), data=data
        )
    )


async def read_file(database: Database, job_id: int, name: str) -> AsyncIterator[bytes]:
    """Yields the file's chunks. It holds no connection between chunks, so a reader may be slow.

    Raises:
        NotFoundError: The file does not exist, or is deleted during the read.
    """
    condition = _match_file(job_id, name)
    async with database.engine.connect() as connection:
        positions = sorted(await connection.scalars(select(job_files.c.position).where(condition)))
    for position in positions or [0]:
        query = select(job_files.c.data).where(condition, job_files.c.position == position)
        async with database.engine.connect() as connection:
            data = await connection.scalar(query)
        if data is None:
            raise NotFoundError(f"The file {name!r} of job {job_id} has been deleted")
        yield data


async def has_file(connection: AsyncConnection, job_id: int, name: str) -> bool:
    return bool(await connection.scalar(select(exists().where(_match_file(job_id, name)))))


async def delete_files(
    connection: AsyncConnection, dataset_id: int, kinds: Collection[str], name: str | None = None
) -> None:
    """Deletes the files of the dataset's jobs of `kinds`: all of them, or those called `name`."""
    job_ids = select(jobs.c.id).where(jobs.c.dataset_id == dataset_id, jobs.c.kind.in_(kinds))
    statement = delete(job_files).where(job_files.c.job_id.in_(job_ids))
    await connection.execute(
        statement if name is None else statement.where(job_files.c.name == name)
    )


def _match_file(job_id: int, name: str) -> ColumnElement[bool]:
    return (job_files.c.job_id == job_id) & (job_files.c.name == name)
