"""How much memory this process may use, and quick copies."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import CapacityError

_ALWAYS_FITS = 16e6
_CGROUPS = Path("/sys/fs/cgroup")


def copied(array: Array) -> Array:
    """As bytes, since NumPy copies records a field at a time."""
    return np.ndarray(array.shape, array.dtype, array.ravel().view(np.uint8).copy())


def require(needed: float, what: str, held: float = 0) -> None:
    """Refuse a model that needs more bytes than there can be. It already has `held` of them."""
    if needed < _ALWAYS_FITS:
        return
    limit, source = min(_limits(held))
    if needed > limit:
        raise CapacityError(
            f"{what} needs {needed / 1e9:,.1f} GB, and {source} {max(0, limit) / 1e9:,.1f} GB; "
            "use fewer features, sparse ones such as tiles, a lambda of 0 or 1, or TD in place of LSTD"
        )


def _limits(held: float) -> list[tuple[float, str]]:
    import psutil

    limits = [(float(psutil.virtual_memory().total), "this machine has")]
    limits += [(limit, "this container may use") for limit in _container_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        usage = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append((limit - used + held, "this process's ulimit leaves"))
    return limits


def _container_limits() -> list[float]:
    """Those of this process's control group and the groups above it, in either version of the interface."""
    limits, memberships = [], ""
    with suppress(OSError):
        memberships = Path("/proc/self/cgroup").read_text()
    for line in memberships.splitlines():
        group = PurePosixPath(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for file in (_CGROUPS / folder / "memory.max", _CGROUPS / "memory" / folder / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(float(file.read_text()))
    return limits
