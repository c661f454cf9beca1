"""Batches as bytes. An entry's `batch` field is one or more frames; docs/formats.md describes them."""

import json
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tdstream.data.columns import COLUMNS, FORMAT_1_COLUMNS
from tdstream.data.labels import FIRST_HASH, label_code, label_text
from tdstream.data.named import NamedState
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError

FORMAT = 2
FRAME_BYTES = 2**19
MOST_ENTRY_BYTES = 32 * 2**20

_MAGIC = b"TDS"
_HEADER = struct.Struct("<3sBIII")  # magic, format, rows, lag, length of the layout
_TYPES = frozenset(np.dtype(code).newbyteorder("<").str for code in "?bBhHiIqQfd")
_ENCODINGS = ("raw", "bits", "cycle", "follows")
_TEXTS = ("labels", "|u1", 0, "texts")  # in a layout, after the columns
_BETWEEN_TEXTS = b"\xff"  # which UTF-8 never holds


class Frame(NamedTuple):
    data: bytes
    rows: int


class _StoredColumn(NamedTuple):
    name: str
    dtype: str
    width: int  # 0 for one number a row
    encoding: str


def frames(batch: Transitions, named: NamedState | None = None) -> Iterator[Frame]:
    """A checked batch in pieces that a server takes quickly. The bytes are a copy."""
    row_bytes = sum(column[:1].nbytes for column in batch.columns().values())
    step = max(1, FRAME_BYTES // max(1, row_bytes))
    for start in range(0, len(batch), step):
        part = batch if len(batch) <= step else batch[start : start + step]
        if named:
            yield from _halved_to_fit(part, named)
        else:
            yield Frame(_encode(part, None), len(part))


def _halved_to_fit(batch: Transitions, named: NamedState) -> Iterator[Frame]:
    """The texts of long labels can outweigh the rows many times."""
    data = _encode(batch, named)
    if len(data) <= 2 * FRAME_BYTES or len(batch) == 1:
        yield Frame(data, len(batch))
    else:
        yield from _halved_to_fit(batch[: len(batch) // 2], named)
        yield from _halved_to_fit(batch[len(batch) // 2 :], named)


def _encode(batch: Transitions, named: NamedState | None) -> bytes:
    lag = _lag(batch.trajectory)
    columns = {name: _compact(values) for name, values in batch.columns().items()}
    layout, sections = [], []
    for name, values in columns.items():
        encoding, stored = _stored(name, values, columns["state"], lag, may_hold_nan=bool(named))
        layout.append((name, values.dtype.str, values.shape[1] if values.ndim == 2 else 0, encoding))
        sections += stored
    if texts := named and _label_texts(batch, named):
        layout.append(_TEXTS)
        sections += np.array([len(texts)], "<u8"), np.frombuffer(texts, "u1")
    text = _layout_text(tuple(layout))
    version = 1 if FORMAT_1_COLUMNS.issuperset(columns) and not texts else FORMAT
    parts: list[bytes | memoryview] = [_HEADER.pack(_MAGIC, version, len(batch), lag, len(text)), text]
    for section in sections:
        parts += (np.ascontiguousarray(section).data, bytes(-section.nbytes % 8))
    return b"".join(parts)


def _label_texts(batch: Transitions, named: NamedState) -> bytes:
    """Of the labels that a reader can tell neither from their codes nor from the spec."""
    places = [place for place in named.label_places if not named.owners[place].labels]
    codes = np.concatenate([batch.state[:, places], batch.next_state[:, places]], axis=None)
    texts = map(label_text, np.unique(codes[codes >= FIRST_HASH]).tolist())
    return _BETWEEN_TEXTS.join([text.encode(errors="surrogatepass") for text in texts if text])


@lru_cache(maxsize=64)
def _layout_text(layout: tuple[tuple[str, str, int, str], ...]) -> bytes:
    text = json.dumps(layout, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def _lag(lanes: Array | None) -> int:
    """How many rows pass before the first lane comes again: 1 for one environment, k for a vector of k."""
    return 1 if lanes is None or len(lanes) == 1 else int((lanes[1:] == lanes[0]).argmax()) + 1


def _compact(values: Array) -> Array:
    if values.dtype.kind in "iu" and values.itemsize > 1 and values.min() >= 0:
        return values.astype(np.min_scalar_type(values.max()).newbyteorder("<"))
    return values if values.dtype.str in _TYPES else values.astype("<f8")


def _stored(name: str, values: Array, states: Array, lag: int, may_hold_nan: bool) -> tuple[str, list[Array]]:
    if values.dtype.kind == "b":
        return "bits", [np.packbits(values)]
    if COLUMNS[name].type == "label" and (values[lag:] == values[:-lag]).all():
        return "cycle", [values[:lag]]
    if COLUMNS[name].type == "state" and values is not states and values.dtype == states.dtype:
        # Only as bits does NaN equal itself.
        following, later = (values.view("u8"), states.view("u8")) if may_hold_nan else (values, states)
        differs = (following[:-lag] != later[lag:]).ravel()
        if np.count_nonzero(differs) < len(values) // 2 * values[0].size:
            given = np.zeros(len(values), bool)
            given[np.flatnonzero(differs) // values[0].size] = given[-lag:] = True
            return "follows", [np.packbits(given), values.compress(given, axis=0)]
    return "raw", [values]


def decode(data: bytes) -> list[Transitions]:
    """The batches in an entry, still to be checked against the stream's shape. The process learns their labels."""
    if len(data) > MOST_ENTRY_BYTES:
        raise InputError(f"the batch has {len(data):,} bytes, and the limit is {MOST_ENTRY_BYTES:,}")
    reader = _FrameReader(data)
    try:
        batches = [reader.frame()]
        while reader.offset < len(data):
            batches.append(reader.frame())
    except (struct.error, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(f"the batch cannot be decoded: {error}") from None
    return batches


def digest(data: bytes) -> int:
    """A CRC-32 of an entry's exact values, whatever their types. A column of nothing but its default is left out."""
    try:
        batch = Transitions.concatenate(parts) if len(parts := decode(data)) > 1 else parts[0]
    except ValueError:  # it will be set aside
        return zlib.crc32(data)
    total = 0
    for name, values in batch.columns().items():
        if (default := COLUMNS[name].default) is None or (values != default).any():
            exact = values.astype("<i8" if COLUMNS[name].type == "label" else "<f8", order="C")  # lanes need 64 bits
            exact += 0  # turns -0.0 into 0.0
            if COLUMNS[name].type == "state":
                exact[np.isnan(exact)] = np.nan  # NaNs differ in their bits
            total = zlib.crc32(exact.data, zlib.crc32(name.encode(), total))
    return total


class _FrameReader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def frame(self) -> Transitions:
        magic, version, rows, lag, length = _HEADER.unpack_from(self.data, self.offset)
        if magic != _MAGIC or not 1 <= lag <= rows <= len(self.data):
            raise ValueError("it does not start with a frame's header")
        if version > FORMAT:
            raise ValueError(f"it has format {version}, from a later release; upgrade the learner")
        start = self.offset + _HEADER.size
        self.offset = start + length
        columns: dict[str, Array] = {}
        for column in _layout(self.data[start : self.offset]):
            if column == _TEXTS:
                self._learn_labels()
            else:
                columns[column.name] = self._column(column, rows, lag, columns)
        # Whole numbers travel narrow, but kernels are compiled for each type that they meet.
        return Transitions(**{name: _widened(values) for name, values in columns.items()})

    def _learn_labels(self) -> None:
        texts = self._array("u1", int(self._array("<u8", 1)[0])).tobytes()
        for text in texts.split(_BETWEEN_TEXTS):
            label_code(text.decode(errors="surrogatepass"))

    def _column(self, column: _StoredColumn, rows: int, lag: int, earlier: dict[str, Array]) -> Array:
        if column.encoding == "raw":
            return self._array(column.dtype, rows, column.width)
        if column.encoding == "bits":
            return self._bits(rows)
        if column.encoding == "cycle":
            return np.tile(self._array(column.dtype, lag), -(-rows // lag))[:rows]
        given = self._bits(rows)
        if not given[-lag:].all():
            raise ValueError("the last rows lack their next states")
        values, breaks = np.empty_like(earlier["state"]), np.flatnonzero(given)
        values[:-lag] = earlier["state"][lag:]
        values[breaks] = self._array(column.dtype, len(breaks), column.width)
        return values

    def _bits(self, rows: int) -> Array:
        return np.unpackbits(self._array("u1", -(-rows // 8)), count=rows).view(bool)

    def _array(self, dtype: str, rows: int, width: int = 0) -> Array:
        values = np.frombuffer(self.data, dtype, rows * max(1, width), self.offset)
        self.offset += values.nbytes + -values.nbytes % 8
        return values.reshape(rows, width) if width else values


def _widened(values: Array) -> Array:
    return values.astype(np.int64) if values.dtype.kind == "u" and values.itemsize < 8 else values


@lru_cache(maxsize=64)
def _layout(text: bytes) -> list[_StoredColumn]:
    columns = [_StoredColumn(*fields) for fields in json.loads(text)] if len(text) < 1024 else []
    if not 0 < len(columns) <= len(COLUMNS) + 1:
        raise ValueError("its list of columns is empty or too long")
    for column in columns:
        is_known = column.name in COLUMNS and column.dtype in _TYPES and column.encoding in _ENCODINGS
        if not is_known and column != _TEXTS:
            raise ValueError(f"unknown column {list(column)}")
    return columns
