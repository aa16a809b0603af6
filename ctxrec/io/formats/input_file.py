"""Streams a file's bytes and text, with limits on decompression."""

import codecs
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

import charset_normalizer

from ctxrec.errors import InputError
from ctxrec.io.shared_file import SharedFile
from ctxrec.limits import MAX_FILE_BYTES, MAX_FILE_EXPANSION, MAX_FILE_ROW_LENGTH

BLOCK_BYTES = 4 * 2**20
ZIP_MAGIC = b"PK\x03\x04"
_HEAD_BYTES = 2**20
# Content up to this size has no ratio limit, since repeated rows compress arbitrarily well.
_UNLIMITED_RATIO_BYTES = 16 * 2**20
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# In order of preference; charset_normalizer can rank Windows-1252 above valid UTF-8.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]


def check_decompressed_size(
    decompressed_bytes: int, compressed_bytes: int, max_bytes: int = MAX_FILE_BYTES
) -> None:
    """Raises InputError if the content exceeds `max_bytes` or the compression ratio limit."""
    if decompressed_bytes > max_bytes:
        raise InputError(f"the file's content is larger than the limit of {max_bytes // 2**30} GiB")
    if decompressed_bytes > max(_UNLIMITED_RATIO_BYTES, MAX_FILE_EXPANSION * compressed_bytes):
        raise InputError(
            f"the file expands to more than {MAX_FILE_EXPANSION} times its size, which is the limit"
        )


def _find_only_member(source: SharedFile) -> zipfile.ZipInfo | None:
    """Returns the archive's only file, or None if the archive is a workbook."""
    try:
        with source.open() as file, zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise InputError(f"the zip file or workbook is corrupt or truncated: {error}") from None
    if any(member.filename.startswith(("xl/", "META-INF/")) for member in members):
        return None
    files = [
        member
        for member in members
        if not (member.is_dir() or member.filename.startswith("__MACOSX/"))
    ]
    if len(files) != 1:
        names = ", ".join(f"{file.filename!r:.60}" for file in files[:8])
        raise InputError(f"the zip archive has {len(files)} files ({names}): extract one")
    # Other methods decompress a whole block at once, with no size limit.
    if files[0].flag_bits & 1 or files[0].compress_type not in _ZIP_METHODS:
        raise InputError("the zip archive is encrypted or uses unsupported compression: extract it")
    return files[0]


class InputFile:
    """A plain, gzip or single-file zip file. `head` is the first MiB of its content."""

    def __init__(
        self,
        source: SharedFile,
        encoding: str | None = None,
        temporary_directory: Path | None = None,
    ) -> None:
        self.source, self.temporary_directory = source, temporary_directory
        self.size = source.size
        self._explicit_encoding = encoding
        with source.open() as file:
            magic = file.read(4)
        self._member = _find_only_member(source) if magic == ZIP_MAGIC else None
        self.is_compressed = magic.startswith(b"\x1f\x8b") or self._member is not None
        self.head = self._read_head()

    def iter_blocks(self, size: int = BLOCK_BYTES) -> Iterator[tuple[bytes, float]]:
        """Yields (decompressed block, fraction of the file read)."""
        with self.source.open() as file:
            try:
                stream = self._open_decompressed(file)
                while block := stream.read(size):
                    if self.is_compressed:
                        check_decompressed_size(stream.tell(), file.tell())
                    yield block, file.tell() / self.size
            except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
                raise InputError(f"the compressed file is corrupt or truncated: {error}") from None

    def _open_decompressed(self, file: IO[bytes]) -> IO[bytes] | gzip.GzipFile:
        if self._member:
            return zipfile.ZipFile(file).open(self._member)
        return gzip.GzipFile(fileobj=file) if self.is_compressed else file

    def _read_head(self) -> bytes:
        """Returns the first block. Reads on while the ratio is high, to reject a zip bomb early."""
        head, decompressed_bytes = b"", 0
        for block, progress in self.iter_blocks(_HEAD_BYTES):
            head, decompressed_bytes = head or block, decompressed_bytes + len(block)
            # `progress` includes the decompressor's read-ahead, which is up to one block.
            if decompressed_bytes < MAX_FILE_EXPANSION * (progress * self.size - _HEAD_BYTES):
                break
        return head

    @cached_property
    def encoding(self) -> str:
        if self._explicit_encoding:
            return self._explicit_encoding
        end = len(self.head)
        if end == _HEAD_BYTES:  # the head must not end inside a character
            while not self.head[max(end - 4, 0) : end].isascii():
                end -= 4
        matches = charset_normalizer.from_bytes(
            self.head[:end], cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False
        )
        if not matches:
            raise InputError(
                "the file is not CSV, JSON, Parquet or xlsx; for text, set the option `encoding`"
            )
        return codecs.lookup(min((match.encoding for match in matches), key=_ENCODINGS.index)).name

    def iter_text(self, size: int = BLOCK_BYTES) -> Iterator[tuple[str, float]]:
        """Like `iter_blocks`, but decoded, and without a byte order mark."""
        decoder = codecs.getincrementaldecoder(self.encoding)()
        line_number = 1
        try:
            for block_index, (block, progress) in enumerate(self.iter_blocks(size)):
                text = decoder.decode(block)
                yield (text if block_index else text.lstrip("\ufeff")), progress
                line_number += block.count(b"\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line_number += error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"line {line_number} is not {self.encoding} text: set the file's encoding with the "
                "option `encoding`, such as cp1252"
            ) from None

    def iter_line_blocks(self, size: int = BLOCK_BYTES) -> Iterator[tuple[str, float]]:
        """Like `iter_text`, but split at line ends. Only the last block has progress 1."""
        remainder = ""
        for text, progress in self.iter_text(size):
            text = remainder + text
            # A trailing CR may be the first half of a CRLF.
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            remainder = text[end:]
            if len(remainder) > MAX_FILE_ROW_LENGTH:
                raise InputError(f"a line is longer than {MAX_FILE_ROW_LENGTH:,} characters")
            if end:
                yield text[:end], min(progress, 0.999)
        yield (remainder + "\n" if remainder else ""), 1.0

    @cached_property
    def head_text(self) -> str:
        """The start of the text, for format detection."""
        return next(self.iter_text(_HEAD_BYTES // 4), ("", 1.0))[0]
