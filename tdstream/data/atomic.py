"""Writing a file so that a failure never leaves half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which takes the file's place only if all goes well."""
    target = Path(path)
    draft = target.with_name(f".{os.urandom(6).hex()}.{target.name}")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)
