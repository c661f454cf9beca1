"""A primary and its replica behind one fixed address, as a hosted Redis presents them."""

import socket
import threading
from contextlib import ExitStack, suppress

import redis

from tdstream.store.local import LocalServer
from tests.service.helpers import eventually, free_ports


class Proxy:
    """Sends each new connection to the loopback port `target`. Open ones stay where they are, as with a DNS name."""

    def __init__(self, target):
        self.target = target
        self.lose_reply_to = None  # the next request that holds these bytes is delivered, and its reply is not
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            doomed = threading.Event()

            def pass_request(data):
                if self.lose_reply_to and self.lose_reply_to in data:
                    self.lose_reply_to = None
                    doomed.set()
                return True

            requests = threading.Thread(target=_copy, args=(near, far, pass_request), daemon=True)
            requests.start()
            _copy(far, near, lambda _: not doomed.is_set())
            requests.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _hang_up(self._listener)
        self._listener.close()


def _copy(source, sink, passes):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(2**16)) and passes(data):
            sink.sendall(data)
    _hang_up(source)
    _hang_up(sink)


def _hang_up(end):
    """Closing would not be enough, since a forked child may hold a copy of the socket."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def on_port(folder, port, *options):
    """A server that also listens on a loopback port."""
    return LocalServer(folder, "--bind", "127.0.0.1", "--port", str(port), *options)


class Pair:
    """`with Pair(folder) as pair:` connect to `pair.url`, and call `pair.fail_over()` as often as you like.

    `servers[0]`, `ports[0]` and `nodes[0]` are always the primary's. It may be killed and started again, and the
    replica then follows it as before.
    """

    def __init__(self, folder):
        self.ports = free_ports(2)
        quick = ("--repl-diskless-sync-delay", "0")
        self.servers = [on_port(f"{folder}/{port}", port, *quick) for port in self.ports]
        self.nodes = [redis.Redis.from_url(server.url, protocol=2) for server in self.servers]

    def __enter__(self):
        with ExitStack() as stack:
            for server in self.servers:
                stack.enter_context(server)
            self.proxy = stack.enter_context(Proxy(self.ports[0]))
            self.url = self.proxy.url
            self.nodes[1].replicaof("127.0.0.1", self.ports[0])
            self.await_replica()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def await_replica(self):
        """Returns once the replica has all that the primary has now."""
        primary, replica = self.nodes
        eventually(lambda: primary.info("replication").get("slave0", {}).get("state") == "online")
        written = primary.info("replication")["master_repl_offset"]
        eventually(lambda: replica.info("replication")["slave_repl_offset"] >= written)

    def fail_over(self):
        """Swaps the roles with FAILOVER, which loses no write, and then moves the address."""
        self.await_replica()
        old, new = self.nodes
        old.execute_command("FAILOVER")
        eventually(lambda: old.info("replication")["master_failover_state"] == "no-failover")
        assert (old.role()[0], new.role()[0]) == (b"slave", b"master")
        for each in (self.ports, self.servers, self.nodes):
            each.reverse()
        self.proxy.target = self.ports[0]
