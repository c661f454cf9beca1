"""Overlaps two stages of reading. Arrow, NumPy and the models' kernels all release the GIL."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The next item is made on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1, "tdstream-read") as pool:
        item = next(items, None)  # the first may need a long sort, and only this thread hears Ctrl-C
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()
