"""The import job. It is one transaction, so a killed import stores nothing."""

import asyncio
import gc
import hashlib
import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import IO, Any

from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError
from ctxrec.io.options import ReadOptions
from ctxrec.io.read import MAX_CACHE_BYTES
from ctxrec.io.reader import Reader, open_reader
from ctxrec.io.shared_file import SharedFile
from ctxrec_service.datasets.changes import reserve_event_ids
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.datasets.user_attributes import stage_users
from ctxrec_service.db.database import get_raw_connection
from ctxrec_service.imports.event_importer import EventImporter
from ctxrec_service.imports.profiles import get_read_profiles, save_read_profile
from ctxrec_service.imports.rejected_rows import RejectedRows
from ctxrec_service.imports.remapping import read_record_kinds
from ctxrec_service.imports.repository import ERASED_USERS_FILE, has_generated_event_ids
from ctxrec_service.imports.schemas import UPLOAD_FILE
from ctxrec_service.imports.user_importer import publish_staged_users
from ctxrec_service.items.loader import NO_CATALOGUE, load_catalogue
from ctxrec_service.items.repository import finish_writes, upsert_items, validate_embedding_lengths
from ctxrec_service.items.snapshots import is_snapshot_due, write_snapshot
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.files import read_file, write_file
from ctxrec_service.jobs.registry import job_type

# These cannot make a row with no timestamp a different event.
_NON_IDENTITY_OPTIONS = {"context", "kind", "timezone", "date_order", "value_column"}
# Above the number of objects in one chunk. They have no cycles, so collections only cost time.
_GC_THRESHOLD = 2_000_000


@job_type("import", queue="transfer", input_files=(UPLOAD_FILE, ERASED_USERS_FILE))
async def run_import(job: JobContext) -> dict[str, Any]:
    """Imports the uploaded file, and returns the reader's summary with the row counts."""
    gc.set_threshold(_GC_THRESHOLD)
    options = ReadOptions.model_validate(job.params["options"])
    async with job.database.engine.connect() as connection:
        dataset = await get_dataset_by_id(connection, job.dataset_id)
        reuses_options = job.params.get("reuse_options", False)
        profiles = await get_read_profiles(connection, dataset.id) if reuses_options else {}
    timezone = dataset.settings.timezone
    # Unlinked files, so that a killed job leaves no personal data on disk.
    with tempfile.TemporaryFile() as upload, tempfile.TemporaryFile() as rejected_file:
        async for chunk in read_file(job.database, job.id, UPLOAD_FILE):
            upload.write(chunk)
        upload.flush()
        source, rejected = SharedFile(upload), RejectedRows(rejected_file)
        with open_reader(
            source, options, timezone, max_cache_bytes=MAX_CACHE_BYTES, profiles=profiles
        ) as reader:
            if reader.plan.kind != "events" or job.params["dry_run"]:
                return await _import_file(job, reader, rejected, None)
            options, record_kinds = reader.options, []
            file_digest = await _compute_file_digest(job, upload, options)
            if dataset.event_count:
                record_kinds = read_record_kinds(source, reader, options, timezone)
            async with job.database.engine.begin() as connection:
                first_id = await reserve_event_ids(await get_raw_connection(connection), dataset.id)
            importer = EventImporter(
                dataset.id, job.id, first_id, file_digest, options, record_kinds, dataset.settings
            )
            return await _import_file(job, reader, rejected, importer)


async def _compute_file_digest(job: JobContext, file: IO[bytes], options: ReadOptions) -> str:
    """Returns a digest of `file` and of the options in effect, except _NON_IDENTITY_OPTIONS.

    An earlier import of the file may have used the digest of the requested options, with or
    without `context`. That digest is returned if stored event ids start with it.
    """
    requested = job.params["options"]
    variants = [
        requested,
        {name: value for name, value in requested.items() if name != "context"},
        options.model_dump(mode="json", exclude_none=True, exclude=_NON_IDENTITY_OPTIONS),
    ]
    encoded = [json.dumps(variant, sort_keys=True).encode() for variant in variants]
    hashes = {prefix: hashlib.sha256(prefix) for prefix in encoded}
    file.seek(0)
    while chunk := file.read(2**20):
        for running_hash in hashes.values():
            running_hash.update(chunk)
    digests = [hashes[prefix].hexdigest()[:16] for prefix in encoded]
    for digest in [digest for digest in digests if digest != digests[-1]]:
        if await has_generated_event_ids(job.database, job.dataset_id, digest):
            return digest
    return digests[-1]


async def _import_file(
    job: JobContext, reader: Reader, rejected: RejectedRows, importer: EventImporter | None
) -> dict[str, Any]:
    """Reads the rows and completes the job. `importer` is set only to store events."""
    async with job.database.engine.begin() as connection:
        if importer:
            counts = await _import_events(job, connection, reader, rejected, importer)
        else:
            counts = await _import_records(job, connection, reader, rejected)
        if not job.params["dry_run"]:
            await save_read_profile(
                connection, job.dataset_id, job.id, reader.layout_key, reader.get_profile()
            )
        result = reader.get_summary().model_dump(mode="json") | counts
        result |= {"import_id": str(job.id), "dry_run": job.params["dry_run"]}
        result |= {"rejected": rejected.count, "problems": rejected.first_problems}
        await job.mark_succeeded(connection, result)
    return result


async def _import_records(
    job: JobContext, connection: AsyncConnection, reader: Reader, rejected: RejectedRows
) -> dict[str, int]:
    """Upserts items or users. In a dry run of any file, only collects the rejected rows."""
    raw_connection = await get_raw_connection(connection)
    accepted_count = changed_count = 0
    async for batch in _prefetch(iter(reader)):
        rejected.add(batch.rejected.to_pylist())
        if not job.params["dry_run"]:
            if batch.users:
                await stage_users(raw_connection, batch.users)
            elif batch.items:
                changed_count += await upsert_items(connection, job.dataset_id, batch.items)
            accepted_count += len(batch.items) + len(batch.users)
        job.report_progress(batch.progress)
    await rejected.store(connection, job.id)
    # Part of the import's transaction, so that no API process has to index the new items.
    if changed_count and await is_snapshot_due(connection, job.dataset_id):
        await validate_embedding_lengths(connection, job.dataset_id)
        revision, catalogue = await load_catalogue(connection, job.dataset_id, NO_CATALOGUE)
        await write_snapshot(connection, job.dataset_id, revision, catalogue)
    await finish_writes(connection, job.dataset_id, changed_count)
    if accepted_count and reader.plan.kind == "users":
        await write_file(connection, job.id, UPLOAD_FILE, [])
        await publish_staged_users(connection, job.dataset_id, job.id)
    return {"accepted": accepted_count, "duplicates": 0}


async def _import_events(
    job: JobContext,
    connection: AsyncConnection,
    reader: Reader,
    rejected: RejectedRows,
    importer: EventImporter,
) -> dict[str, int]:
    raw_connection = await get_raw_connection(connection)
    prepared = ((batch, importer.prepare(batch.events, reader)) for batch in reader)
    async for batch, prepared_batch in _prefetch(prepared):
        problems = batch.rejected.to_pylist() + await importer.store(raw_connection, prepared_batch)
        rejected.add(sorted(problems, key=lambda problem: problem["line"]))
        job.report_progress(batch.progress)
    if rejected.count > sum(importer.get_counts().values()):
        problem = rejected.first_problems[0]
        raise InputError(
            "Most rows were rejected, so none was stored. "
            f"Line {problem['line']}: {problem['reason']}"
        )
    await rejected.store(connection, job.id)
    # Deleting a large upload at the end of the job would prolong the dataset's lock.
    await write_file(connection, job.id, UPLOAD_FILE, [])
    await importer.publish(connection, reader.merges)
    return importer.get_counts()


async def _prefetch[T](values: Iterator[T]) -> AsyncIterator[T]:
    """Computes the next value in a thread while the caller processes the current one."""
    loop = asyncio.get_running_loop()
    pending = loop.run_in_executor(None, next, values, None)
    while (value := await pending) is not None:
        pending = loop.run_in_executor(None, next, values, None)
        yield value
