"""Reaching a server: URLs, the user's own client, failovers and clusters that move."""

import dataclasses
import logging
import subprocess
import traceback
from contextlib import ExitStack

import fakeredis
import pytest
import redis
import redis.asyncio
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

import tdstream
from tdstream.errors import ServiceError, UnavailableError
from tdstream.store.local import LocalServer
from tests.service.failover import Pair, Proxy, on_port
from tests.service.helpers import assert_learned, drain, eventually, free_ports, learning, raw, spec, walk, write


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    (port,) = free_ports(1)
    with on_port(tmp_path_factory.mktemp("server"), port):
        yield port


def assert_works(client, name):
    stream = client.create(spec(name))
    write(stream, walk(0))
    assert drain(client, name).transitions == stream.estimate().transitions == len(walk(0))
    assert_learned(stream, walk(0))


def assert_learning_outlasts(client, *faults):
    """One writer and one learner live through the faults, and each row counts once."""
    stream, rows = client.create(spec("walk")), walk(0, 40 * (len(faults) + 1))
    with learning(client, "walk", lease_seconds=1), stream.writer(timeout=20) as writer:
        for start, fault in zip(range(0, len(rows), 40), (lambda: None, *faults), strict=True):
            fault()
            writer.extend(rows[start : start + 40])
            writer.flush()
            eventually(lambda: stream.status().transitions == writer.acknowledged, 20)
    assert_learned(stream, rows)
    assert stream.status().losses == []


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
        by_option = url.replace("rediss", "redis") + "&ssl=true"
        own = redis.Redis(
            "127.0.0.1", port, username="app", password="s3/cret", ssl=True, ssl_ca_certs=tmp_path / "ca.pem"
        )
        assert tdstream.connect(by_option).names() == tdstream.connect(own).names() == ["walk"]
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
        "unix://user:x?hunter2=y@{socket}",
        "user:hunter2@{socket}",
    ],
)
def test_no_password_reaches_an_error(tmp_path, url):
    with pytest.raises(ServiceError) as failure:
        tdstream.connect(url.format(socket=tmp_path / "absent.sock")).ping()
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize(
    "options",
    [
        "protocol=3",
        "decode_responses=True",
        "decode_responses=False&encoding=utf-16&legacy_responses=false",
        "ssl=false&max_connections=1&timeout=1&retry_on_timeout=true&socket_timeout=0.05&db=3&client_name=sim",
    ],
)
def test_a_url_may_carry_the_options_of_the_users_other_programs(port, name, options):
    with tdstream.connect(f"redis://127.0.0.1:{port}?{options}") as client:
        assert_works(client, name)


@pytest.mark.parametrize(
    ("url", "cluster", "complaint"),
    [
        ("redis://{at}?colour=red", False, "no option 'colour'"),
        ("redis://{at}?credential_provider=mine", False, "no option 'credential_provider'"),
        ("redis://{at}?ssl_cert_reqs=none", False, "ssl_cert_reqs needs TLS"),
        ("rediss://{at}?ssl=false", False, "contradicts"),
        ("rediss://{at}?ssl_cert_reqs=perhaps", False, "check its port and options"),
        ("redis://{at}?socket_timeout=soon", False, "check its port and options"),
        ("redis://{at}/2", True, "only database 0"),
        ("redis://{at}?protocol=3&decode_responses=1", True, "is not a cluster"),
    ],
)
def test_a_url_that_cannot_work_is_refused_in_words(port, url, cluster, complaint):
    with pytest.raises(ServiceError, match=complaint):
        tdstream.connect(url.format(at=f"127.0.0.1:{port}"), cluster=cluster).ping()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"protocol": 3, "decode_responses": True, "legacy_responses": False},
        {"protocol": 2, "socket_timeout": 0.05, "max_connections": 1, "single_connection_client": True, "db": 5},
    ],
)
def test_the_users_own_client_is_used_and_left_as_it_was(port, name, options):
    own = redis.Redis("127.0.0.1", port, **options)
    settings = dict(own.connection_pool.connection_kwargs)
    with tdstream.connect(own) as client:
        assert_works(client, name)
    assert own.connection_pool.connection_kwargs == settings
    kind = str if options.get("decode_responses") else bytes
    assert type(own.srandmember("tdstream:streams")) is kind


def test_a_credential_provider_is_asked_again_for_each_connection(tmp_path):
    class Rotating(redis.CredentialProvider):
        password = "first"

        def get_credentials(self):
            return "default", self.password

    provider = Rotating()
    with LocalServer(tmp_path, "--requirepass", "first") as server:
        own = redis.Redis(unix_socket_path=str(server.socket), credential_provider=provider)

        def rotate():
            own.execute_command("ACL", "SETUSER", "default", ">second")
            provider.password = "second"
            own.execute_command("ACL", "SETUSER", "default", "<first")
            own.client_kill_filter(_type="normal")

        assert_learning_outlasts(tdstream.connect(own), rotate)


@pytest.mark.parametrize("by_url", [False, True])
def test_the_users_retry_settings_never_resend_a_command(port, name, by_url):
    with Proxy(port) as proxy:
        own = redis.Redis("127.0.0.1", proxy.port, retry=Retry(NoBackoff(), 5))
        proxy.lose_reply_to = b"XADD"
        own.xadd(name, {"a": 1})
        assert own.xlen(name) == 2  # what those settings do to the user's own commands
        client = tdstream.connect(f"{proxy.url}?retry_on_error=ConnectionError" if by_url else own)
        stream = client.create(spec(name))
        proxy.lose_reply_to = b"XADD"
        with pytest.raises(UnavailableError):
            stream.plan.shards[0].server.call("XADD", name, "*", "a", 1)
        assert own.xlen(name) == 3
        with stream.writer() as writer:
            proxy.lose_reply_to = b"reward"
            writer.extend(walk(0))
        assert drain(client, name).duplicates == 1
        assert_learned(stream, walk(0))


@pytest.mark.parametrize("mistake", [redis.asyncio.Redis(), redis.Sentinel([]), 6379])
def test_anything_else_is_refused_by_name(mistake):
    with pytest.raises(ServiceError, match=f"master_for.*not a .*{type(mistake).__name__}"):
        tdstream.connect(mistake)


@pytest.mark.parametrize("options", [{}, {"decode_responses": True, "protocol": 2}])
def test_a_unit_test_can_run_on_fakeredis(options):
    client = tdstream.connect(fakeredis.FakeRedis(**options))
    assert_works(client, "walk")
    stream = client.open("walk")
    with learning(client, "walk"):
        write(stream, walk(1))
        stream.push("log", [walk(2)])
        assert stream.estimate(fresh=True).transitions == 360
    assert_learned(stream, walk(0), walk(1), walk(2))
    assert tdstream.connect(fakeredis.FakeRedis()).names() == []
    client.delete("walk")
    assert client.names() == []


def test_writers_and_learners_follow_planned_failovers_behind_a_fixed_address(tmp_path):
    with Pair(tmp_path) as pair, tdstream.connect(pair.url) as client, tdstream.connect(pair.url) as idle:
        idle.ping()
        assert_learning_outlasts(client, pair.fail_over, pair.fail_over, pair.fail_over)
        idle.delete("walk")  # a single command, with no loop around it, finds the new primary too
        with pytest.raises(UnavailableError, match="is a replica"):
            tdstream.connect(pair.servers[1].url).create(spec("walk"))


def test_a_sentinel_client_follows_the_promotion_of_a_replica(tmp_path):
    (port,) = free_ports(1)
    with Pair(tmp_path) as pair:
        settings = tmp_path / "sentinel.conf"
        settings.write_text(
            f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {pair.ports[0]} 1\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000\n"
        )
        command = [(pair.servers[0].folder / "server.program").readlink(), settings, "--sentinel"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process, ExitStack() as stack:
            stack.callback(process.kill)
            sentinel = redis.Sentinel([("127.0.0.1", port)], decode_responses=True)
            eventually(lambda: sentinel.discover_slaves("main"))

            def lose_the_primary():
                pair.await_replica()
                pair.servers[0].kill()

            assert_learning_outlasts(tdstream.connect(sentinel.master_for("main")), lose_the_primary)
            assert sentinel.discover_master("main") == ("127.0.0.1", pair.ports[1])


@pytest.mark.parametrize("by_url", [True, False])
def test_a_cluster_is_found_again_through_its_address_when_all_its_nodes_move(tmp_path, by_url):
    ports = iter(free_ports(4))
    with ExitStack() as stack:
        proxy, running = stack.enter_context(Proxy(None)), stack.enter_context(ExitStack())

        def start_on_a_new_port():
            running.close()
            port, options = next(ports), f"--cluster-enabled yes --cluster-port {next(ports)}"
            server = running.enter_context(
                on_port(tmp_path, port, *options.split(), "--cluster-announce-ip", "127.0.0.1")
            )
            node = redis.Redis.from_url(server.url, protocol=2)
            if not node.execute_command("CLUSTER", "SLOTS"):
                node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            eventually(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
            proxy.target = port

        start_on_a_new_port()
        source = proxy.url if by_url else redis.RedisCluster("127.0.0.1", proxy.port, decode_responses=True)
        assert_learning_outlasts(stack.enter_context(tdstream.connect(source, cluster=by_url)), start_on_a_new_port)
