import socket
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import redis

from tdstream import Learner, Transitions
from tdstream.features import Tabular
from tdstream.service.client import Client
from tdstream.service.entries import wire
from tdstream.service.learner.shard import ShardLearner
from tdstream.service.manifest import latest_manifest
from tdstream.service.variants.designer import Budget, ModelDesigner
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.leases import Lease
from tdstream.store.log import Log
from tdstream.store.server import Server
from tests import reference
from tests.estimators.samples import dense, experience

STATES, GAMMA, LAMBDA = 6, 0.9, 0.7
LSTD = {"gamma": GAMMA, "lambda": LAMBDA, "features": {"kind": "tabular"}}


def retaining(name, **more):
    return {"name": name, "states": STATES, "models": {"lstd": LSTD}} | more


def spec(name, **more):
    """It retains nothing, so that a row which is mishandled cannot be found again in the log."""
    return retaining(name, **{"retain_mb": 0} | more)


def walk(seed, rows=120, **options):
    return experience(lambda rng: rng.integers(STATES), seed, rows, **options)


def sums(*batches):
    """The reference's A and b for batches from separate writers."""
    parts = [reference.lstd(Tabular(STATES), batch, GAMMA, LAMBDA) for batch in batches]
    return sum(a for a, _ in parts), sum(b for _, b in parts)


def assert_learned(stream, *batches, model="lstd"):
    learned, (a, b) = stream.statistics(model), sums(*batches)
    assert learned.transitions == sum(map(len, batches))
    np.testing.assert_allclose(dense(learned.A), a, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(learned.b, b, rtol=1e-9, atol=1e-9)


def write(stream, *batches):
    """Through one writer, an entry a batch."""
    with stream.writer() as writer:
        for batch in batches:
            writer.extend(batch)
            writer.flush()


def step(state=0, reward=1.0, next_state=1, terminated=False):
    return Transitions([state], [reward], [next_state], [terminated])


def drain(client, name):
    Learner(client, name).run(burst=True)
    return client.open(name).status()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextmanager
def learning(client, name, **options):
    """A learner on a thread. An error that ends it is raised on leaving."""
    learner, stop, errors = Learner(client, name, **options), threading.Event(), []

    def run():
        try:
            learner.run(stop)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield learner
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]


def take_over(stream, shard=0):
    """A shard's learner, to be stepped by hand. Its lease lapses at once, as that of a dead learner has."""
    lease = Lease(stream.plan.shards[shard], "test", seconds=0)
    assert lease.take()
    held = ShardLearner(stream.plan.latest(), lease, give_up=lambda: False)
    held.begin(None)
    return held


def catch_up(held, shard=0):
    while held.ledger.position < Log(held.plan.shards[shard]).look().newest:
        held.read()


def design_step(stream, model):
    """One step of the model's designer, on what the shards have committed."""
    plan = stream.plan.latest()
    manifests = [latest_manifest(Checkpoints(shard)) for shard in plan.shards]
    ModelDesigner(model, "", Budget()).step(
        plan, manifests, sum(each.progress.reached.rows for each in manifests), None
    )


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def raw(client):
    return redis.Redis.from_url(client.url, protocol=2)


def key(name, kind="transitions", shard=0):
    return f"tdstream:{{{name}:{shard}}}:{kind}"


class Crash(BaseException):
    """Stands for kill -9: nothing in the product catches it to tidy up."""


class Meddled(Server):
    """A connection on which `before(what)` and `after(what)` run around each command or script, and may raise."""

    def __init__(self, url):
        super().__init__(url)
        self.before = self.after = lambda what: None

    def run(self, script, keys, arguments):
        return self._meddle(script, lambda: Server.run(self, script, keys, arguments))

    def call(self, *command, **options):
        if command[0].startswith("EVAL"):
            return super().call(*command, **options)
        return self._meddle(command[0], lambda: Server.call(self, *command, **options))

    def _meddle(self, what, action):
        self.before(what)
        reply = action()
        self.after(what)
        return reply


def meddled(client):
    server = Meddled(client.url)
    return server, Client(server)


def failing(what, error, at=(1,)):
    """A hook that raises on the given occurrences of a command."""
    seen = []

    def hook(command):
        if command == what:
            seen.append(command)
            if len(seen) in at:
                raise error

    hook.seen = seen
    return hook


def put(client, name, seconds, writer, batch, shard=0):
    """An entry that came at that time. A shard's must be put in order, before any of the present."""
    frames = b"".join(frame.data for frame in wire.frames(batch))
    raw(client).xadd(key(name, shard=shard), {"writer": writer, "batch": frames}, f"{round(1000 * seconds)}-*")
