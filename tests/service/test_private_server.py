"""The private local server: sharing it, and what happens when its surroundings fail."""

import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tdstream
from tdstream.errors import UnavailableError
from tdstream.store.local import PrivateServer, server_program, servers, supervisor
from tests.service.helpers import eventually, spec, walk, write


def server_pid(folder):
    return int((folder / "server.pid").read_text())


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / ("a deep folder " * 10)
    monkeypatch.setenv("TDSTREAM_HOME", str(home))
    yield home
    shutil.rmtree(home, ignore_errors=True)


def is_running(folder):
    return supervisor.is_held(folder / "server.lock")


def test_the_private_server_is_shared_stops_when_unused_and_keeps_its_data(tmp_path):
    folder = tmp_path / ("a deep folder " * 10)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: PrivateServer(folder, linger=0), range(4))
    assert stat.S_IMODE(first.socket.stat().st_mode) == 0o600
    tdstream.connect(first.url).create(spec("kept"))
    first.close()
    assert tdstream.connect(others[0].url).names() == ["kept"]
    for share in others:
        share.close()
    eventually(lambda: not is_running(folder))
    again = PrivateServer(folder, linger=0)
    assert tdstream.connect(again.url).names() == ["kept"]
    again.close()


def test_a_killed_private_server_comes_back_and_goes_with_its_folder(tmp_path):
    share = PrivateServer(tmp_path / "home")
    stream = tdstream.connect(share.url).create(spec("walk"))
    (unfinished := share.folder / "temp-rewriteaof-123.aof").touch()
    os.kill(server_pid(share.folder), signal.SIGKILL)
    write(stream, walk(0))
    assert not unfinished.exists()
    os.link(share.folder / "server.lock", tmp_path / "server.lock")
    shutil.rmtree(share.folder)
    eventually(lambda: not is_running(tmp_path))


def test_no_server_outlives_a_killed_program(tmp_path):
    program = f"""
from tdstream.store.local import LocalServer, PrivateServer
private, throwaway = PrivateServer({str(tmp_path / "private")!r}, linger=0), LocalServer({str(tmp_path)!r})
throwaway.start()
print(throwaway.url, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        tdstream.connect(process.stdout.readline().decode().strip()).ping()
        assert is_running(tmp_path / "private")
        process.kill()
    eventually(lambda: not is_running(tmp_path / "private") and not (tmp_path / "server.sock").exists())


def test_a_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "appendonlydir").mkdir()
    (tmp_path / "appendonlydir" / "appendonly.aof.manifest").write_text("nonsense\n")
    with pytest.raises(UnavailableError, match=r"did not start.*manifest.*server.log"):
        PrivateServer(tmp_path)


@pytest.mark.parametrize("variable", ["LANG", "LC_ALL", "LC_COLLATE"])
def test_it_starts_when_the_users_locale_is_not_installed(home, monkeypatch, variable):
    # Redis exits if it cannot set the locale. Valkey only warns, so a wrapper makes the check that Redis makes.
    (home / "server").mkdir(parents=True)
    (strict := home / "strict-server").write_text(
        f"#!/bin/sh\n{shlex.quote(sys.executable)} -c 'import locale; locale.setlocale(locale.LC_COLLATE, \"\")' &&"
        f' exec {shlex.quote(server_program())} "$@"\n'
    )
    strict.chmod(0o755)
    (home / "server" / "server.program").symlink_to(strict)
    monkeypatch.delenv("LC_ALL", raising=False)
    monkeypatch.setenv(variable, "xx_YY.UTF-8")
    with tdstream.connect() as client:
        assert client.names() == []


def test_clients_with_different_temporary_folders_share_it(home):
    with tdstream.connect() as client, tempfile.TemporaryDirectory() as other:
        client.create(spec("walk"))
        program = "import tdstream; print(tdstream.connect().names())"
        assert run(sys.executable, "-c", program, TMPDIR=other) == "['walk']\n"


def test_a_client_restores_a_cleaned_temporary_folder_and_a_killed_supervisor(home):
    with tdstream.connect() as client:
        stream, pid = client.create(spec("walk")), server_pid(home / "server")
        Path(client.url.removeprefix("unix://")).parent.unlink()
        os.killpg(os.getpgid(pid), signal.SIGKILL)
        write(stream, walk(0))
        assert server_pid(home / "server") != pid


def test_a_suspended_server_is_reported_in_seconds_and_still_stops_when_unused(tmp_path, monkeypatch):
    share = PrivateServer(tmp_path, linger=0)
    os.kill(server_pid(tmp_path), signal.SIGSTOP)
    monkeypatch.setattr(servers, "SILENCE_SECONDS", 0.5)

    def join(_):
        with pytest.raises(UnavailableError, match=r"does not answer.*suspended.*server.pid.*kill -CONT"):
            PrivateServer(tmp_path)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(join, range(3)))
    assert "suspended" in share.revive()
    share.close()
    eventually(lambda: not is_running(tmp_path))


ON_A_SMALL_DISK = """
import os, sys, time
from pathlib import Path
import pytest, tdstream
from tdstream.errors import TdstreamError
from tests.service.helpers import assert_learned, drain, spec, walk

client, rows = tdstream.connect(), walk(0, 3000)
stream = client.create(spec("walk"))
writer = stream.writer(timeout=3)
filler = Path(os.environ["TDSTREAM_HOME"], "filler")
with pytest.raises(OSError, match="No space"):
    filler.write_bytes(bytes(2**27))
with pytest.raises(TdstreamError, match="disk that holds .* is full"):
    writer.extend(rows)
    writer.flush()
filler.unlink()
writer.flush(30)
drain(tdstream.connect(), "walk")
assert_learned(stream, rows)
"""


def test_a_full_disk_is_named_and_the_server_goes_on_when_there_is_room(tmp_path):
    in_own_mounts = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=100m small "$TDSTREAM_HOME"'
    environment = {"TDSTREAM_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    if not shutil.which("unshare") or subprocess.run([*in_own_mounts, mount], env=os.environ | environment).returncode:
        pytest.skip("this user may not mount a small disk")
    script = f'{mount} && "$0" -c "$1"; status=$?; rm -rf "$TDSTREAM_HOME/server"; exit $status'
    run(*in_own_mounts, script, sys.executable, ON_A_SMALL_DISK, **environment)
