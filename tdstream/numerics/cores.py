"""Shares a product among threads of our own. BLAS's spin between small products, and stall on busy cores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from tdstream.jit.interrupts import lock_against_forks
from tdstream.jit.tiers import tiers

Part = TypeVar("Part")

_borrowed = lock_against_forks()


@contextmanager
def from_blas(most: int) -> Iterator[int]:
    """Yields how many threads to use: those of BLAS, which has one meanwhile. One caller at a time gets several."""
    if most < 2 or not tiers.is_compiled or not _borrowed.acquire(blocking=False):
        yield 1
        return
    try:
        threads = min((library.num_threads for library in _blas().lib_controllers), default=1)
        with _blas().limit(limits=1 if threads > 1 else None):
            yield min(threads, most)
    finally:
        _borrowed.release()


def side_by_side(work: Callable[[Part], None], parts: Sequence[Part]) -> None:
    if len(parts) == 1:
        return work(parts[0])
    with ThreadPoolExecutor(len(parts) - 1, "tdstream-product") as pool:
        others = [pool.submit(work, part) for part in parts[1:]]
        work(parts[0])
        for other in others:
            other.result()
    return None


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401 (kernels use its BLAS, which must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
