"""Several shards and learners, on one server and on a real cluster."""

from contextlib import ExitStack

import numpy as np
import pytest
import redis

import tdstream
from tdstream.errors import ServiceError
from tdstream.store.local import LocalServer
from tests.service.helpers import assert_learned, eventually, free_ports, key, learning, spec, sums, walk, write


def test_learners_share_the_shards_and_take_back_those_of_one_that_leaves(client, name):
    stream, batches = client.create(spec(name, shards=4)), [walk(seed) for seed in range(8)]
    with learning(client, name, lease_seconds=1) as first:
        eventually(lambda: len(first.shards) == 4)
        with learning(client, name, lease_seconds=1) as second:
            eventually(lambda: (first.shards, second.shards) == ([0, 1], [2, 3]))
            for batch in batches[:4]:
                write(stream, batch)
            assert stream.estimate(fresh=True).transitions == 480
            assert second.transitions == 240
        for batch in batches[4:]:
            write(stream, batch)
        estimate = stream.estimate(fresh=True)
    np.testing.assert_allclose(estimate.coefficients, np.linalg.solve(*sums(*batches)), rtol=1e-9)
    assert [shard.transitions for shard in stream.status().shards] == [240] * 4


class Cluster:
    def __init__(self, folder, stack):
        ports = free_ports(6)
        self.ports, self.servers = ports[:3], []
        for port, bus in zip(self.ports, ports[3:], strict=True):
            options = (
                f"--port {port} --cluster-port {bus} --bind 127.0.0.1 --cluster-enabled yes --cluster-node-timeout 3000"
            )
            self.servers.append(stack.enter_context(LocalServer(folder / str(port), *options.split())))
        self.nodes = [redis.Redis("127.0.0.1", port, decode_responses=True, protocol=2) for port in self.ports]
        for number in range(3):
            self.command(number, "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
            self.command(number, "MEET", "127.0.0.1", self.ports[number - 1], ports[3:][number - 1])
        self.url = f"redis://127.0.0.1:{self.ports[0]}"
        self.await_health()

    def command(self, node, *words):
        return self.nodes[node].execute_command("CLUSTER", *words)

    def await_health(self):
        eventually(lambda: all("cluster_state:ok" in self.command(node, "INFO") for node in range(3)))

    def node_of(self, name):
        slot = self.command(0, "KEYSLOT", name)
        return next(node for node in range(3) if self.command(node, "COUNTKEYSINSLOT", slot))

    def migrate(self, name, between_keys):
        """Motions the slot of a key to the next node, a key at a time."""
        slot, source = self.command(0, "KEYSLOT", name), self.node_of(name)
        target = (source + 1) % 3
        self.command(target, "SETSLOT", slot, "IMPORTING", self.command(source, "MYID"))
        self.command(source, "SETSLOT", slot, "MIGRATING", self.command(target, "MYID"))
        while keys := self.command(source, "GETKEYSINSLOT", slot, 1):
            self.nodes[source].execute_command("MIGRATE", "127.0.0.1", self.ports[target], keys[0], 0, 5000)
            between_keys()
        for node in (target, source, 3 - target - source):
            self.command(node, "SETSLOT", slot, "NODE", self.command(target, "MYID"))
        assert self.node_of(name) == target


def test_a_cluster_gives_one_nodes_answer_across_a_migration_and_a_restart(tmp_path):
    with ExitStack() as stack:
        cluster = Cluster(tmp_path, stack)
        with pytest.raises(ServiceError, match="cluster=True"):
            tdstream.connect(cluster.url).create(spec("walk"))
        client, other = (stack.enter_context(tdstream.connect(cluster.url, cluster=True)) for _ in range(2))
        stream, batches = client.create(spec("walk", shards=4)), [walk(seed, 600) for seed in range(4)]
        assert len({cluster.node_of(key("walk", shard=shard)) for shard in range(4)}) > 1
        learners = [stack.enter_context(learning(each, "walk", lease_seconds=2)) for each in (client, other)]
        eventually(lambda: [len(learner.shards) for learner in learners] == [2, 2])
        writers, starts = [stream.writer() for _ in batches], iter(range(0, 600, 10))

        def write_some():
            start = next(starts)
            for writer, batch in zip(writers, batches, strict=True):
                writer.extend(batch[start : start + 10])

        write_some()
        stream.estimate(fresh=True)
        for shard in (0, 3):
            cluster.migrate(key("walk", shard=shard), write_some)
            stream.estimate(fresh=True)
        restarted = cluster.servers[cluster.node_of(key("walk"))]
        write_some()
        restarted.kill()
        write_some()
        restarted.start()
        cluster.await_health()
        rest = next(starts)
        for writer, batch in zip(writers, batches, strict=True):
            writer.extend(batch[rest:])
            writer.close()
        eventually(lambda: stream.status().transitions == 2400)
        estimate = stream.estimate(fresh=True)
        np.testing.assert_allclose(estimate.coefficients, np.linalg.solve(*sums(*batches)), rtol=1e-9)
        assert_learned(stream, *batches)
        assert stream.status().losses == []
        stream.backup(tmp_path / "cluster.zip")
        assert_learned(client.restore(tmp_path / "cluster.zip", "copy"), *batches)
        client.delete("copy")
        assert client.names() == ["walk"]
