"""Passwords, ACL users and TLS by URL, and the private local server."""

import dataclasses
import logging
import os
import shutil
import signal
import stat
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

import tdstream
from tdstream.errors import ServiceError, UnavailableError
from tdstream.store import keeper
from tdstream.store.local import LocalServer, PrivateServer
from tests.service.helpers import assert_learned, drain, eventually, free_ports, raw, spec, walk, write


def test_an_acl_user_with_no_admin_commands_works_over_tls(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "tdstream")
    authority, (port,) = trustme.CA(), free_ports(1)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    options = f"--bind 127.0.0.1 --tls-port {port} --tls-auth-clients no --requirepass other --tls-cert-file server.pem"
    with LocalServer(tmp_path, *options.split(), "--tls-key-file", "server.pem") as server:
        admin = raw(tdstream.connect(f"{server.url}?password=other"))
        admin.execute_command("ACL", "SETUSER", "app", "on", ">s3/cret", "~tdstream:*", "+@all", "-@dangerous")
        url = f"rediss://app:s3%2Fcret@127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca.pem"
        with tdstream.connect(url) as client:
            stream = client.create(spec("walk"))
            write(stream, walk(0))
            status = drain(client, "walk")
            assert_learned(stream, walk(0))
            assert status.persistence.durable is None
            admin.execute_command("ACL", "SETUSER", "app", "+info")  # as on a hosted server that only hides CONFIG
            assert "hides how often" in stream.status().persistence.can_lose
            assert "cret" not in f"{dataclasses.asdict(status)} {client!r} {caplog.text}"
        with pytest.raises(UnavailableError, match="certificate"):
            tdstream.connect(url.partition("?")[0]).ping()
        with pytest.raises(ServiceError, match="refused this user") as refusal:
            tdstream.connect(url.replace("s3", "wrong")).ping()
        assert "cret" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "url",
    [
        "unix://:hunter2@{socket}",
        "unix://{socket}?password=hunter2",
        "unix://{socket}?db=0&password=x@hunter2",
        "unix://user:hunter2?x@{socket}",
        "unix://{socket}?db=hunter2",
        "user:hunter2@{socket}",
    ],
)
def test_no_password_reaches_an_error(tmp_path, url):
    with pytest.raises(ServiceError) as failure:
        tdstream.connect(url.format(socket=tmp_path / "absent.sock")).ping()
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def is_running(folder):
    return keeper.is_held(folder / "server.lock")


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
    os.kill(int((share.folder / "server.pid").read_text()), signal.SIGKILL)
    write(stream, walk(0))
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
