"""Starting a server in a folder, and saying why it does not answer."""

import fcntl
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

import platformdirs

from tdstream.errors import UnavailableError
from tdstream.store.local import supervisor
from tdstream.store.local.program import server_program

LINGER_SECONDS = 15.0
SILENCE_SECONDS = 10.0  # a server that is loading its data says so, and may take as long as it needs
LONGEST_SOCKET_PATH = 100
NEARLY_FULL_BYTES = 64 * 2**20  # the server takes back a write that did not fit, so the disk is not quite full


def home() -> Path:
    """Where the private server keeps its data."""
    if folder := os.environ.get("TDSTREAM_HOME"):
        return Path(folder).expanduser()
    return platformdirs.user_data_path("tdstream")


class _ServerFolder:
    """A server's folder: its socket, its log and the command that starts it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).resolve()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.socket = _short_way_to(self.folder) / "server.sock"
        self.url = f"unix://{quote(str(self.socket))}"
        self._log = self.folder / "server.log"

    def _command(self, options: Sequence[str] = ()) -> list[str]:
        settings = {
            "dir": str(self.folder),
            "port": "0",
            "unixsocket": "server.sock",
            "unixsocketperm": "600",
            "appendonly": "yes",
            "appendfsync": "always",
            "save": "",
            "aof-use-rdb-preamble": "no",  # retained rows are rewritten often, and this takes half the time
            "rdbcompression": "no",
            "maxmemory-policy": "noeviction",
            "loglevel": "warning",
        }
        return [self._program(), *(word for key, value in settings.items() for word in (f"--{key}", value)), *options]

    def _program(self) -> str:
        """The one that wrote the folder's data, while it exists: Redis and Valkey cannot read each other's files."""
        link = self.folder / "server.program"
        if not link.exists():
            _link(link, Path(server_program()).absolute())
        return str(link.readlink())

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | {"LC_ALL": "C"},  # the server exits if the user's locale is not installed
                start_new_session=True,  # Ctrl-C must not reach the server before a learner's last commit
            )

    def _ping(self) -> bytes:
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
            connection.settimeout(1)
            connection.connect(str(self.socket))
            connection.sendall(b"PING\r\n")
            return connection.recv(64)
        return b""

    def _await_answer(self, has_failed: Callable[[], bool]) -> None:
        last_heard = time.monotonic()
        while not (reply := self._ping()).startswith((b"+PONG", b"-NOAUTH")):
            if reply.startswith(b"-LOADING"):
                last_heard = time.monotonic()
            if has_failed():
                raise UnavailableError(f"the local server did not start: {self._full_disk() or self._last_words()}")
            if time.monotonic() - last_heard > SILENCE_SECONDS:
                raise UnavailableError(self._silence())
            time.sleep(0.005)

    def _full_disk(self) -> str | None:
        if (free := shutil.disk_usage(self.folder).free) >= NEARLY_FULL_BYTES:
            return None
        return f"the disk that holds {self.folder} is full ({free / 2**20:.0f} MB free); make room, and it will go on"

    def _last_words(self) -> str:
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"{last_line} (see {self._log})"

    def _silence(self) -> str:
        return (
            f"the local server does not answer: {self._full_disk() or 'it may be suspended or stuck'}. "
            f"Its process id is in {self.folder / 'server.pid'}: `kill -CONT` resumes it, and after `kill -KILL` it "
            "starts again with all its data"
        )


def _short_way_to(folder: Path) -> Path:
    """A socket's path is limited in length. Each client makes its own link, so they need not share a TMPDIR."""
    if len(os.fsencode(folder / "server.sock")) <= LONGEST_SOCKET_PATH:
        return folder
    temporary = tempfile.gettempdir()
    links = Path(temporary if len(os.fsencode(temporary)) < 50 else "/tmp") / f"tdstream-{os.getuid()}"
    links.mkdir(mode=0o700, exist_ok=True)
    if (found := links.lstat()).st_uid != os.getuid() or found.st_mode & 0o077:
        raise UnavailableError(f"{links} is open to other users; remove it, or set TDSTREAM_HOME to a shorter path")
    if not (link := links / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]).exists():
        _link(link, folder)
    return link


def _link(link: Path, target: Path) -> None:
    """Makes or replaces a link in one step, since other clients may be doing the same."""
    draft = link.with_name(f".{os.urandom(8).hex()}")
    draft.symlink_to(target)
    draft.replace(link)


class PrivateServer(_ServerFolder):
    """A share in the user's own server, which stops `linger` seconds after the last share is given up."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, linger: float = LINGER_SECONDS) -> None:
        folder = folder or home() / "server"
        self._linger = linger
        self._supervisor: subprocess.Popen[bytes] | None = None
        try:
            super().__init__(folder)
            self._join()
        except OSError as error:
            raise UnavailableError(
                f"the local server cannot use its folder on the disk ({error}); see to that, or set TDSTREAM_HOME"
            ) from None

    def _join(self) -> None:
        began = time.monotonic()
        while not (share := supervisor.try_lock(self.folder / "users.lock", fcntl.LOCK_SH)):  # it is shutting down
            if time.monotonic() - began > SILENCE_SECONDS:
                raise UnavailableError(self._silence())
            time.sleep(0.005)
        self._share = share
        began = time.monotonic()

        def has_failed() -> bool:
            self._supervise()
            has_tried_anew = time.monotonic() - began > 2 * supervisor.FAILED_PAUSE_SECONDS
            return has_tried_anew and supervisor.is_held(self.folder / "failed.lock")

        try:
            os.utime(share.fileno())
            self._supervise()
            self._await_answer(has_failed)
        except BaseException:
            self.close()
            raise

    def _supervise(self) -> None:
        """Starts a supervisor unless there is one. Of two that start together, one leaves."""
        is_starting = self._supervisor is not None and self._supervisor.returncode is None
        if not (is_starting or supervisor.is_held(self.folder / "supervisor.lock")):
            script = [sys.executable, "-I", "-S", supervisor.__file__, str(self.folder), str(self._linger)]
            self._supervisor = self._spawn([*script, *self._command()])
            threading.Thread(target=self._supervisor.wait, daemon=True).start()  # leaves no zombie

    def revive(self) -> str | None:
        """For a client whose command failed: restores what the server needs, and says what is wrong, if it can."""
        if self._share.closed:
            return None
        try:
            _short_way_to(self.folder)  # temporary folders get cleaned
            self._supervise()
            if full_disk := self._full_disk():
                return f"the local server is down: {full_disk}"
            if supervisor.is_held(self.folder / "failed.lock"):
                return f"the local server is down: {self._last_words()}"
            is_silent = supervisor.is_held(self.folder / "server.lock") and not self._ping()
            return self._silence() if is_silent else None
        except OSError as error:
            return f"the local server cannot use its folder on the disk ({error})"

    def close(self) -> None:
        """Gives up the share."""
        self._share.close()


class LocalServer(_ServerFolder):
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
            self._await_answer(lambda: server.poll() is not None)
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
        if self.socket.parent != self.folder:
            self.socket.parent.unlink(missing_ok=True)
