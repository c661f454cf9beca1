"""Bytes as text, for the sources that are text."""

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from tdstream.errors import InputError
from tdstream.files.sources.table import TableRequest, reading

DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
    ".bz2": lambda path: pa.input_stream(path, "bz2"),
}
DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error)
ENCODING_CURE = 'save the file as UTF-8, or name its encoding in [columns], such as encoding = "cp1252"'
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")  # what Excel saves
_HEAD_BYTES = 1 << 20
_USUAL_COMPRESSION = 4


def open_bytes(path: Path) -> Any:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    return decompress(path) if decompress else pa.input_stream(path, None)


class TextFile:
    """`head` is the start of the text, and `size` about how long all of it is."""

    def __init__(self, path: Path, request: TableRequest) -> None:
        import chardet

        with reading(path, *DAMAGE), open_bytes(path) as file:
            sample = file.read(_HEAD_BYTES)
        found = chardet.detect(sample, max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS)
        if not (encoding := request.columns.encoding or found["encoding"]):
            raise InputError(
                f"{path.name} is not text in an encoding that can be told (it looks like {found['mime_type']}):"
                f" give it the extension of its format, or {ENCODING_CURE}"
            )
        self.path, self.has_mark = path, sample.startswith(codecs.BOM_UTF8)
        self.is_utf8 = codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig")
        self.encoding = "utf-8-sig" if self.is_utf8 else encoding
        self.guessed_encoding = None if request.columns.encoding or found["confidence"] > 0.5 else encoding
        with reading(path, UnicodeError):
            self.head = io.TextIOWrapper(io.BytesIO(sample), self.encoding, "replace").read()
        self.size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in DECOMPRESSORS else 1)

    @contextmanager
    def reading(self, *failures: type[Exception]) -> Iterator[None]:
        with reading(self.path, *DAMAGE, *failures):
            try:
                yield
            except UnicodeError:
                raise InputError(f"{self.path.name} is not all {self.encoding} text: {ENCODING_CURE}") from None

    def open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding)
