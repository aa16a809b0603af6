"""Encodes a dataset's events or users as a stream of JSON Lines, CSV or Parquet."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from typing import Literal, NamedTuple

import pyarrow as pa

from ctxrec.io.csv_escaping import escape_formulas
from ctxrec_service.db.copy import to_csv
from ctxrec_service.db.database import Database
from ctxrec_service.exports.repository import ExportSource, stream_column_pages, stream_json_pages

FormatName = Literal["jsonl", "csv", "parquet"]


async def _stream_jsonl(
    database: Database, dataset_id: int, source: ExportSource
) -> AsyncIterator[bytes]:
    async for page in stream_json_pages(database, dataset_id, source):
        yield b"\n".join(page["row"].to_pylist()) + b"\n"


async def _stream_csv(
    database: Database, dataset_id: int, source: ExportSource
) -> AsyncIterator[bytes]:
    # The byte order mark makes spreadsheets read UTF-8.
    yield (",".join(source.types) + "\n").encode("utf-8-sig")
    async for page in stream_column_pages(database, dataset_id, source, source.types):
        yield await asyncio.to_thread(_to_escaped_csv, page)


def _to_escaped_csv(page: pa.Table) -> bytes:
    columns = [
        column if column.type == pa.float64() else escape_formulas(column)
        for column in page.columns
    ]
    return to_csv(pa.table(columns, page.column_names))


async def _stream_parquet(
    database: Database, dataset_id: int, source: ExportSource
) -> AsyncIterator[bytes]:
    from pyarrow import parquet  # slow to import, and rarely used

    types = {
        name: pa.timestamp("us", "UTC") if name == "timestamp" else column_type
        for name, column_type in source.types.items()
    }
    buffer = io.BytesIO()
    with parquet.ParquetWriter(buffer, pa.schema(types), compression="zstd") as writer:
        async for page in stream_column_pages(database, dataset_id, source, types):
            await asyncio.to_thread(writer.write_table, page)
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


class ExportFormat(NamedTuple):
    media_type: str
    stream: Callable[[Database, int, ExportSource], AsyncIterator[bytes]]


FORMATS: dict[FormatName, ExportFormat] = {
    "jsonl": ExportFormat("application/jsonl", _stream_jsonl),
    "csv": ExportFormat("text/csv", _stream_csv),
    "parquet": ExportFormat("application/vnd.apache.parquet", _stream_parquet),
}
