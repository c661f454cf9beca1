"""Find a server program, or install conda-forge's Valkey into the user's cache."""

import logging
import re
import shutil
import subprocess
from functools import cache

import platformdirs

from tdstream.errors import UnavailableError
from tdstream.store.settings import OLDEST_MAJOR_VERSION

log = logging.getLogger(__name__)


@cache
def server_program() -> str:
    """The path of `valkey-server` or `redis-server`."""
    for name in ("valkey-server", "redis-server"):
        if (path := shutil.which(name)) and _is_recent(path):
            return path
    try:
        return _installed()
    except Exception as error:  # rattler's errors share no base class
        raise UnavailableError(
            f"could not install a local server ({error}); put valkey-server or redis-server "
            f"{OLDEST_MAJOR_VERSION}+ on PATH, or give a server's URL"
        ) from error


def _is_recent(path: str) -> bool:
    version = re.search(r"v=(\d+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout)
    return version is not None and int(version[1]) >= OLDEST_MAJOR_VERSION


def _installed() -> str:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from filelock import FileLock

    folder = platformdirs.user_cache_path("tdstream", ensure_exists=True)
    prefix = folder / "valkey"
    program, complete = prefix / "bin" / "valkey-server", prefix / "complete"
    with FileLock(folder / "valkey.lock"):
        if not (complete.exists() and program.exists()):
            log.info("installing Valkey into %s", prefix)
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
            with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop, as in a notebook
                thread.submit(asyncio.run, _install(str(prefix))).result()
            complete.touch()
    return str(program)


async def _install(prefix: str) -> None:
    from rattler import VirtualPackage, install, solve

    packages = await solve(["conda-forge"], ["valkey-server>=8,<10"], virtual_packages=VirtualPackage.detect())
    await install(packages, prefix, show_progress=False)
