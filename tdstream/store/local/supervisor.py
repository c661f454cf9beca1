"""The process that keeps the private server up while anyone uses it: `supervisor.py FOLDER LINGER COMMAND...`.

It runs as a script on the standard library alone. File locks carry all the state, because the kernel frees them however
their holder dies and they need no room on the disk:

- every client shares `users.lock`;
- the supervisor holds `supervisor.lock`, and `failed.lock` too while it pauses after the server has failed;
- the server inherits `server.lock`, so that two servers never open one folder.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

TICK_SECONDS = 0.2
FAILED_PAUSE_SECONDS = 0.5
STOP_SECONDS = 5.0
MOST_LOG_BYTES = 2**20


def try_lock(path: Path, kind: int = fcntl.LOCK_EX) -> BinaryIO | None:
    """The open file that holds the lock, or None when someone else has it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_held(path: Path) -> bool:
    """Whether someone has the exclusive lock. Those who only look share it, so they do not see each other."""
    if file := try_lock(path, fcntl.LOCK_SH):
        file.close()
    return file is None


class Supervisor:
    """Starts the server whenever it is not running, and stops it when nobody needs it."""

    def __init__(self, folder: Path, command: list[str]) -> None:
        self.folder = folder
        self.command = command
        self.server: subprocess.Popen[bytes] | None = None
        self.terminated = False

    def supervise(self, linger: float) -> BinaryIO | None:
        """Returns once nobody has come for `linger` seconds, with the lock that makes newcomers wait for the exit."""
        last_used = time.monotonic()
        while not self.terminated:
            self._start_server()
            time.sleep(TICK_SECONDS)
            if not (unused := try_lock(self.folder / "users.lock")):
                last_used = time.monotonic()
            elif self._has_failed() or time.monotonic() - max(last_used, self._last_visit()) > linger:
                return unused
            else:
                unused.close()
            if self._has_failed():  # the cause may pass, as a full disk does, so there is no giving up
                with try_lock(self.folder / "failed.lock") or nullcontext():
                    time.sleep(FAILED_PAUSE_SECONDS)
        return None

    def _has_failed(self) -> bool:
        return self.server is not None and self.server.poll() not in (None, 0, -signal.SIGKILL)

    def _last_visit(self) -> float:
        """Clients touch the lock file, because a short command can come and go between two ticks."""
        return time.monotonic() - abs(time.time() - (self.folder / "users.lock").stat().st_mtime)

    def _start_server(self) -> None:
        if lock := try_lock(self.folder / "server.lock"):
            if os.fstat(sys.stdout.fileno()).st_size > MOST_LOG_BYTES:
                os.ftruncate(sys.stdout.fileno(), 0)
            with lock:
                if self.server:
                    self.server.wait()
                for unfinished in self.folder.glob("temp-rewriteaof-*.aof"):  # a killed server leaves them for good
                    with suppress(OSError):
                        unfinished.unlink()
                self.server = subprocess.Popen(self.command, pass_fds=[lock.fileno()])
            with suppress(OSError):  # a full disk
                (self.folder / "server.pid").write_text(str(self.server.pid))

    def stop_server(self) -> None:
        """Also stops one that is suspended, or was left by a killed supervisor. All that it acknowledged is synced."""
        lock, deadline = self.folder / "server.lock", time.monotonic() + STOP_SECONDS
        with suppress(ProcessLookupError, ValueError):  # it has gone, or a full disk kept its number from being written
            if is_held(lock):
                pid = self.server.pid if self.server else int((self.folder / "server.pid").read_text())
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
                while is_held(lock):
                    if time.monotonic() > deadline:
                        os.kill(pid, signal.SIGKILL)
                        break
                    time.sleep(0.01)
        if self.server:
            self.server.wait()


def main(folder: Path, linger: float, command: list[str]) -> None:
    """Supervises the folder, unless another process already does."""
    if not (supervising := try_lock(folder / "supervisor.lock")):
        return
    os.ftruncate(sys.stdout.fileno(), 0)  # the log of an earlier run
    supervisor = Supervisor(folder, command)
    signal.signal(signal.SIGTERM, lambda *_: setattr(supervisor, "terminated", True))
    try:
        newcomers_wait = supervisor.supervise(linger)
        supervisor.stop_server()
    except FileNotFoundError:  # the folder was deleted, and the data with it
        if supervisor.server:
            supervisor.server.kill()
        return
    supervising.close()
    if newcomers_wait:
        newcomers_wait.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
