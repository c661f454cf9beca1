"""Real servers on this machine: the private one that commands share, and throwaway ones."""

import fcntl
import hashlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import quote

from tdstream.errors import UnavailableError
from tdstream.store import keeper

LINGER_SECONDS = 15.0
START_SECONDS = 300.0  # a start replays the whole append-only file
LONGEST_SOCKET_PATH = 100


def home() -> Path:
    """Where the private server keeps its data."""
    if folder := os.environ.get("TDSTREAM_HOME"):
        return Path(folder).expanduser()
    import platformdirs

    return platformdirs.user_data_path("tdstream")


class _Folder:
    """A server's folder: its socket, its log and the command that starts it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.socket = _socket_path(self.folder)
        self.url = f"unix://{quote(str(self.socket))}"
        self._log = self.folder / "server.log"

    def _command(self, options: Sequence[str] = ()) -> list[str]:
        settings = {
            "dir": str(self.folder),
            "port": "0",
            "unixsocket": str(self.socket),
            "unixsocketperm": "600",
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            "rdbcompression": "no",
            "maxmemory-policy": "noeviction",
            "loglevel": "warning",
        }
        return [self._program(), *(word for key, value in settings.items() for word in (f"--{key}", value)), *options]

    def _program(self) -> str:
        """The one that wrote the folder's data, while it exists: Redis and Valkey cannot read each other's files."""
        from tdstream.store.binary import server_program

        link = self.folder / "server.program"
        if not link.exists():
            program = server_program()
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.abspath(program))
        return str(link.readlink())

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        # Its own session: Ctrl-C must not reach the server before a learner's last commit.
        with self._log.open("wb") as log:
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder, start_new_session=True
            )

    def _answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(5)
            try:
                connection.connect(str(self.socket))
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
            except OSError:
                return False

    def _await_start(self, alive: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._answers():
            if not alive() or time.monotonic() > deadline:
                last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise UnavailableError(f"the local server did not start: {last_words} (see {self._log})")
            time.sleep(0.005)


def _socket_path(folder: Path) -> Path:
    if len(os.fsencode(path := folder / "server.sock")) <= LONGEST_SOCKET_PATH:
        return path
    short = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp") / f"tdstream-{os.getuid()}"
    short.mkdir(mode=0o700, exist_ok=True)
    if (found := short.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise UnavailableError(f"{short} is open to other users; remove it, or set TDSTREAM_HOME to a shorter path")
    return short / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.sock"


class PrivateServer(_Folder):
    """A share in the user's own server, which stops `linger` seconds after the last share is given up."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, linger: float = LINGER_SECONDS) -> None:
        super().__init__(folder or home() / "server")
        self._share = (self.folder / "users.lock").open("ab")
        fcntl.flock(self._share, fcntl.LOCK_SH)
        os.utime(self._share.fileno())
        with (self.folder / "start.lock").open("ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # one at a time, since looking at the keeper's lock takes it for a moment
            self._await_start(self._is_kept if self._is_kept() else self._start_keeper(linger))

    def _is_kept(self) -> bool:
        return keeper.is_held(self.folder / "keeper.lock")

    def _start_keeper(self, linger: float) -> Callable[[], bool]:
        """Returns a test of whether it still runs."""
        script = [sys.executable, "-I", "-S", keeper.__file__, str(self.folder), str(linger)]
        process = self._spawn([*script, *self._command()])
        threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie in a long-lived client
        return lambda: process.returncode is None

    def close(self) -> None:
        self._share.close()


class LocalServer(_Folder):
    """A throwaway server in a folder, which never outlives this process. `options` are extra server arguments."""

    def __init__(self, folder: str | os.PathLike[str], *options: str) -> None:
        super().__init__(folder)
        self._options = options
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self) -> None:
        """Starts the server on whatever data the folder holds."""
        server = self._spawn(self._command(self._options))
        # The watchdog's input closes when this process dies, even by SIGKILL.
        script = ["sh", "-c", f"read _; kill {server.pid}"]
        self._processes = [subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True), server]
        try:
            self._await_start(lambda: server.poll() is None)
        except BaseException:
            self.kill()
            raise

    @property
    def pid(self) -> int:
        return self._processes[-1].pid

    def kill(self) -> None:
        """Ends the server as a crash would. It has synced every write that it acknowledged."""
        for process in self._processes:
            with process:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # the group includes a child that is rewriting the log
        self._processes = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self.socket.unlink(missing_ok=True)
