"""Detects a file's format from its content."""

from contextlib import ExitStack
from tempfile import TemporaryFile

from ctxrec.errors import InputError
from ctxrec.io.formats.arrow import ParquetTable
from ctxrec.io.formats.csv import CsvTable
from ctxrec.io.formats.excel import ExcelTable
from ctxrec.io.formats.input_file import ZIP_MAGIC, InputFile
from ctxrec.io.formats.json import JsonTable, is_json
from ctxrec.io.formats.table import Table
from ctxrec.io.options import ReadOptions
from ctxrec.io.shared_file import SharedFile

_WORKBOOK_MAGIC = (ZIP_MAGIC, b"\xd0\xcf\x11\xe0")
_UNSUPPORTED_COMPRESSIONS = {
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"7z\xbc\xaf": "7-Zip",
    b"\x1f\x8b": "gzip twice",
}


def open_table(file: InputFile, options: ReadOptions, exit_stack: ExitStack) -> Table:
    """Returns the table in `file`. Temporary files are removed when `exit_stack` closes."""
    if file.head.startswith(b"PAR1"):
        return ParquetTable(_get_seekable_content(file, exit_stack), options.columns)
    if file.head.startswith(_WORKBOOK_MAGIC):
        return ExcelTable(_get_seekable_content(file, exit_stack), options)
    for magic, name in _UNSUPPORTED_COMPRESSIONS.items():
        if file.head.startswith(magic):
            raise InputError(f"the file is compressed with {name}: decompress it, or use gzip")
    if not file.head:
        raise InputError("the file is empty")
    return JsonTable(file) if is_json(file.head_text) else CsvTable(file, options)


def _get_seekable_content(file: InputFile, exit_stack: ExitStack) -> SharedFile:
    """Returns the uncompressed content, for formats that need random access."""
    if not file.is_compressed:
        return file.source
    # Unlinked, so that a killed process leaves no personal data on disk.
    output = exit_stack.enter_context(TemporaryFile(dir=file.temporary_directory))  # noqa: SIM115
    output.writelines(block for block, _ in file.iter_blocks())
    output.flush()
    return SharedFile(output)
