"""The process that keeps the private local server up while anyone uses it: `keeper.py FOLDER LINGER COMMAND...`.

It runs as a script on the standard library alone. Three file locks, which the kernel frees however their holder
dies, carry all the state: every client shares `users.lock`, the keeper holds `keeper.lock`, and the server inherits
`server.lock`, so that two servers never open one folder.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO

TICK_SECONDS = 0.2
MOST_FAILED_STARTS = 3


def try_lock(path: Path) -> BinaryIO | None:
    """The open file that holds the exclusive lock, or None when someone else has it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_held(path: Path) -> bool:
    if file := try_lock(path):
        file.close()
    return file is None


class Keeper:
    def __init__(self, folder: Path, command: list[str]) -> None:
        self.folder = folder
        self.command = command
        self.server: subprocess.Popen[bytes] | None = None
        self.failed_starts = 0
        self.terminated = False

    def keep(self, linger: float) -> BinaryIO | None:
        """Returns once nobody has come for `linger` seconds, with the lock that makes newcomers wait for the exit."""
        last_used = time.monotonic()
        while self.failed_starts < MOST_FAILED_STARTS and not self.terminated:
            self._revive()
            time.sleep(TICK_SECONDS)
            if not (unused := try_lock(self.folder / "users.lock")):
                last_used = time.monotonic()
            elif time.monotonic() - max(last_used, self._last_visit()) > linger:
                return unused
            else:
                unused.close()
        return None

    def _last_visit(self) -> float:
        """Clients touch the lock file, because a short command can come and go between two ticks."""
        return time.monotonic() - abs(time.time() - (self.folder / "users.lock").stat().st_mtime)

    def _revive(self) -> None:
        if self.server and self.server.poll() is not None:
            self.failed_starts += self.server.returncode > 0
            self.server = None
        if lock := try_lock(self.folder / "server.lock"):
            with lock:
                self.server = subprocess.Popen(self.command, pass_fds=[lock.fileno()])
                (self.folder / "server.pid").write_text(str(self.server.pid))

    def stop_server(self) -> None:
        """Also stops a server left by a keeper that was killed."""
        if self.server is None and is_held(self.folder / "server.lock"):
            os.kill(int((self.folder / "server.pid").read_text()), signal.SIGTERM)
            while is_held(self.folder / "server.lock"):
                time.sleep(TICK_SECONDS)
        elif self.server:
            self.server.terminate()
            self.server.wait()


def main(folder: Path, linger: float, command: list[str]) -> None:
    if not (keeping := try_lock(folder / "keeper.lock")):
        return
    keeper = Keeper(folder, command)
    signal.signal(signal.SIGTERM, lambda *_: setattr(keeper, "terminated", True))
    try:
        newcomers_wait = keeper.keep(linger)
    except FileNotFoundError:  # the folder was deleted, and the data with it
        if keeper.server:
            keeper.server.kill()
        return
    keeper.stop_server()
    keeping.close()
    if newcomers_wait:
        newcomers_wait.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
