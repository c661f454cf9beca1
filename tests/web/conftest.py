from types import SimpleNamespace

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.store.local import LocalServer
from tests.service.helpers import drain, write
from tests.web.helpers import TABULAR, served

ROWS = 600
FOURIER = {"gamma": 0.5, "features": {"kind": "fourier", "low": [0, 0, 0], "high": [1, 1, 1], "order": 2}}
SPECS = {
    "table": {"states": 5, "models": {"lstd": TABULAR, "td": TABULAR | {"algorithm": "td"}}},
    "plans": {
        "states": ["trial", "<b>paid</b>", "lapsed", "7", "unseen"],
        "rewards": ["cost", "<i>sales</i>"],
        "models": {"lstd": TABULAR},
    },
    "coded": {
        "states": [30, 10, 20, 70, 50],
        "models": {"lstd": TABULAR, "td": TABULAR | {"algorithm": "emphatic_td"}},
    },
    "cube": {"state_size": 3, "models": {"lstd": FOURIER}},
    "control": {
        "states": 5,
        "actions": 2,
        "models": {
            "lspi": TABULAR | {"algorithm": "lspi"},
            "lstdq": TABULAR | {"algorithm": "lstdq", "policy": [0] * 5},
        },
    },
}


def experience(schema, rng):
    """No discrete stream ever visits its last state."""
    states = (
        schema.all_states[rng.integers(4, size=ROWS + 1)] if schema.states else rng.random((ROWS + 1, schema.width))
    )
    rewards = rng.normal(size=(ROWS, schema.signals) if schema.signals else ROWS)
    actions = rng.integers(2, size=ROWS) if schema.actions else None
    return Transitions(states[:-1], rewards, states[1:], rng.random(ROWS) < 0.2, action=actions)


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """One stream of each kind, learned and served, with no learner left running. Tests leave its estimates alone."""
    rng = np.random.default_rng(0)
    with LocalServer(tmp_path_factory.mktemp("site")) as server, tdstream.connect(server.url) as client:
        batches = {}
        for name, spec in SPECS.items():
            stream = client.create(spec | {"name": name})
            batches[name] = experience(stream.spec.schema, rng)
            write(stream, batches[name])
            drain(client, name)
        client.create(SPECS["table"] | {"name": "empty"})
        with served(client, "table") as http:
            yield SimpleNamespace(client=client, http=http, batches=batches)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr("tdstream.web.watch.POLL_SECONDS", 0.1)


@pytest.fixture
def stream(client, name):
    return client.create({"name": name, "states": 3, "publish_seconds": 0.1, "models": {"lstd": TABULAR}})


@pytest.fixture
def http(client, stream):
    with served(client, stream.name) as http:
        yield http
