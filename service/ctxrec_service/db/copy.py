"""Converts between PostgreSQL's COPY and Arrow through CSV, which both parse in native code."""

from collections.abc import Mapping

import pyarrow as pa
from pyarrow import csv


def parse_copy_csv(rows: bytes | bytearray, columns: Mapping[str, pa.DataType]) -> pa.Table:
    """Parses complete CSV `rows`.

    The first column must not be free text, which may start with a BOM.
    """
    return csv.read_csv(
        pa.BufferReader(pa.py_buffer(rows)),
        csv.ReadOptions(column_names=list(columns), block_size=len(rows), use_threads=False),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(column_types=columns, null_values=[""], strings_can_be_null=True),
    )


def to_csv(table: pa.Table) -> bytes:
    """Returns CSV with no header.

    Text is quoted and null is not, which is how COPY distinguishes them.
    """
    sink = pa.BufferOutputStream()
    csv.write_csv(table, sink, csv.WriteOptions(include_header=False))
    return bytes(sink.getvalue())
