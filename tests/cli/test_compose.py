"""The compose file's own commands, run as plain processes with loopback ports in place of its addresses."""

import os
import re
import secrets
import shlex
import socket
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml

import tdstream
from tdstream import sim
from tdstream.store.local import server_program
from tests.cli.helpers import ROOT, TDSTREAM, finished, free_port, wait_for

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Deployment:
    def __init__(self, start, folder):
        self._start, self._folder = start, folder
        self.local = {}
        self.variables = {"TDSTREAM_TOKEN": secrets.token_hex(16)}
        server = Path(server_program())
        (folder / "redis-cli").symlink_to(server.with_name(server.name.replace("server", "cli")))

    def server(self, service):
        port, folder = free_port(), self._folder / service
        folder.mkdir()
        host = SERVICES[service].get("networks", {}).get("cluster", {}).get("ipv4_address", service)
        self.local[f"{host}:6379"] = f"127.0.0.1:{port}"
        options = ["--bind", "127.0.0.1", "--port", port, "--cluster-port", free_port(), "--logfile", "log"]
        self._start(server_program(), *self._words(service)[1:], *options, cwd=folder)
        wait_for(lambda: is_listening(port))
        return f"redis://127.0.0.1:{port}"

    def run(self, service, *overrides):
        entry_point = TDSTREAM if "build" in SERVICES[service] else ()
        environment = {key: self._resolved(text) for key, text in SERVICES[service].get("environment", {}).items()}
        environment["PATH"] = f"{self._folder}{os.pathsep}{os.environ['PATH']}"
        return self._start(*entry_point, *self._words(service), *overrides, env=environment)

    def replicas(self, service):
        return [self.run(service) for _ in range(SERVICES[service].get("deploy", {}).get("replicas", 1))]

    def _words(self, service):
        command = SERVICES[service]["command"]
        return [self._resolved(word) for word in (shlex.split(command) if isinstance(command, str) else command)]

    def _resolved(self, text):
        for address, local in self.local.items():
            text = text.replace(address, local)
        return re.sub(r"\$\{(\w+):-(.*?)}", lambda found: self.variables.get(*found.groups()), text).replace("$$", "$")


@pytest.fixture
def deployment(start, tmp_path):
    return Deployment(start, tmp_path)


def stop(processes):
    for process in processes:
        process.terminate()
    return [finished(process) for process in processes]


def check_counted_and_converged(stream, workers):
    def is_fed_by_all():
        status = stream.status()
        return status.writers == len(workers) and status.transitions > 30_000

    wait_for(is_fed_by_all)
    sent = sum(int(output.split()[1].replace(",", "")) for output in stop(workers))
    estimate = stream.estimate(fresh=True)
    assert estimate.transitions == sent
    np.testing.assert_allclose(estimate.value(range(5)), sim.random_walk().values(), atol=0.06)
    assert stream.status().persistence.durable
    return estimate


def test_nothing_is_published_beyond_loopback():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert len(ports) == 2
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_one_server_with_a_query_replica(deployment):
    url, port = deployment.server("redis"), free_port()
    finished(deployment.run("create"))
    running = [deployment.run("learner"), deployment.run("query", "--host", "127.0.0.1", "--port", port)]
    with tdstream.connect(url) as client:
        estimate = check_counted_and_converged(client.open("walk"), deployment.replicas("worker"))
        assert len(client.open("walk").status().learners) == 1
    wait_for(lambda: is_listening(port))
    route, body = f"http://127.0.0.1:{port}/streams/walk/models/lstd/values", {"states": [2], "fresh": True}
    assert httpx.post(route, json=body).status_code == 401
    answer = httpx.post(route, json=body, headers={"Authorization": f"Bearer {deployment.variables['TDSTREAM_TOKEN']}"})
    assert answer.json()["values"] == pytest.approx(estimate.value([2]))
    stop(running)


def test_the_cluster_profile(deployment):
    url, *_ = [deployment.server(node) for node in ("node1", "node2", "node3")]
    for service in ("cluster-join", "cluster-join", "cluster-create"):  # a second `up` joins again
        finished(deployment.run(service))
    learners = deployment.replicas("cluster-learner")
    with tdstream.connect(url, cluster=True) as client:
        stream = client.open("walk")
        check_counted_and_converged(stream, deployment.replicas("cluster-worker"))
        wait_for(lambda: len({shard.owner for shard in stream.status().shards} - {None}) == 2)
        assert all(shard.transitions for shard in stream.status().shards)
    stop(learners)
