import pytest

from tdstream.files import spill
from tdstream.files.sources import delimited, table


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a small file crosses many chunk boundaries, and is sorted on disk."""
    monkeypatch.setattr(table, "_CHUNK_ROWS", 7)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 512)
    monkeypatch.setattr(spill, "_SORTED_BYTES", 0)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="log.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save
