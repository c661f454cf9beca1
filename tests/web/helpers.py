import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tdstream.web.app import serving
from tdstream.web.server import listen

TABULAR = {"gamma": 0.5, "features": {"kind": "tabular"}}


@contextmanager
def served(client, name=None, token=None, prefix="", port=0):
    """An HTTP client of a real server on a free loopback port."""
    with (
        listen("127.0.0.1", port) as listener,
        serving(client, name, listener, token, prefix) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield http


def serve_command(*arguments, **environment):
    return {"args": [sys.executable, "-m", "tdstream", "serve", *map(str, arguments)], "env": os.environ | environment}


@contextmanager
def serve_process(*arguments, **environment):
    """`tdstream serve` as a user runs it. Yields the process and an HTTP client."""
    command = serve_command(*arguments, "--port", 0, **environment)
    with subprocess.Popen(**command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield process, http
        finally:
            process.terminate()


def ask(http, name, states, model="lstd", route="values", **options):
    return http.post(f"/streams/{name}/models/{model}/{route}", json={"states": states, **options})


def answer(*arguments, **options):
    reply = ask(*arguments, **options)
    assert reply.status_code == 200, reply.text
    return reply.json()


def post(http, name, sequence=1, writer="me", **columns):
    return http.post(f"/streams/{name}/transitions", json={"writer": writer, "sequence": sequence, **columns})


def ending(state, reward):
    """The columns of one transition that ends an episode."""
    return {"state": [state], "reward": [reward], "next_state": [None], "terminated": [True]}


def learner_pid(stream):
    """Of the one process that owns the stream's first shard, or None."""
    owner = stream.status().shards[0].owner
    return owner and int(owner.rpartition(":")[2])


def scrape(http):
    """Each sample's value, by its name followed by its labels' values in the order of their names."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *(value for _, value in sorted(each.labels.items()))): each.value for each in samples}


database = SimpleNamespace(is_away=False, answering=threading.Event())


def looked_up(states):
    """One-hot features from a database that can be away for the learner, or keep the web server waiting."""
    if threading.current_thread().name.startswith(("user code", "watcher", "asyncio", "AnyIO")):
        database.answering.wait(60)
    if database.is_away and threading.current_thread().name not in ("user code", "MainThread"):
        raise ConnectionError("the database is away")
    return np.eye(2)[np.ravel(states).astype(int)]


@contextmanager
def with_database(client, name):
    """A stream with a plain model, `lstd`, and one, `mine`, whose features come from `database`."""
    features = {"kind": "function", "function": "tests.web.helpers:looked_up", "size": 2}
    models = {"lstd": TABULAR, "mine": TABULAR | {"features": features}}
    database.is_away = False
    database.answering.set()
    yield client.create({"name": name, "states": 2, "publish_seconds": 0.1, "models": models})
    client.delete(name)
