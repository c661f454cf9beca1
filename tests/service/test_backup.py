import numpy as np
import pytest

from tdstream.errors import ConflictError, FormatError
from tdstream.service.client import Client
from tests.service.helpers import (
    Meddled,
    assert_learned,
    catch_up,
    drain,
    key,
    raw,
    spec,
    take_over,
    walk,
    write,
)


def test_a_restored_stream_goes_on_where_the_original_stood(client, name, tmp_path):
    stream, batch, loaded = client.create(spec(name, shards=2, retain_mb=1)), walk(0, 300), walk(1)
    stream.send(batch[:100], "w", 1)
    stream.push("file", [loaded[:60]])
    drain(client, name)
    stream.send(batch[100:200], "w", 2)  # not learned yet
    stream.backup(tmp_path / "walk.zip")

    copy = client.restore(tmp_path / "walk.zip", f"{name}-copy")
    assert (copy.spec.name, copy.version()) == (f"{name}-copy", stream.version())
    assert copy.id != stream.id
    np.testing.assert_array_equal(copy.estimate().coefficients, stream.estimate().coefficients)
    assert sum(map(len, copy.retained())) == 260
    for number in (1, 2, 3):
        copy.send(batch[100 * number - 100 : 100 * number], "w", number)
    assert copy.push("file", [loaded]) == (60, 60)
    status = drain(client, copy.name)
    assert (status.duplicates, status.losses) == (2, [])
    assert_learned(copy, batch, loaded)


def test_a_backup_is_whole_although_the_learner_commits_meanwhile(client, name, tmp_path):
    stream, batches = client.create(spec(name)), [walk(0)]
    write(stream, batches[0])
    held = take_over(stream)

    def learn_more(what):
        if what in ("HGET", "XRANGE", "hold"):
            batches.append(walk(len(batches)))
            write(stream, batches[-1])
            catch_up(held)
            held.commit()

    server = Meddled(client.url)
    server.before = learn_more
    Client(server).open(name).backup(tmp_path / "live.zip")
    copy = client.restore(tmp_path / "live.zip", f"{name}-copy")
    status = drain(client, copy.name)
    assert status.losses == []
    assert 240 < status.transitions < 120 * len(batches)
    assert_learned(copy, *batches[: status.transitions // 120])


def test_restoring_overwrites_nothing(client, name, tmp_path):
    client.create(spec(name)).backup(tmp_path / "empty.zip")
    raw(client).xadd(key(f"{name}-early"), {"state": 0, "reward": 1, "terminated": 1})
    for taken in (None, f"{name}-early"):
        with pytest.raises(ConflictError, match="exists"):
            client.restore(tmp_path / "empty.zip", taken)
    assert raw(client).xlen(key(f"{name}-early")) == 1


@pytest.mark.parametrize("damage", ["cut short", "flipped bit", "other file"])
def test_a_damaged_backup_restores_nothing(client, name, tmp_path, damage):
    stream, path = client.create(spec(name)), tmp_path / "walk.zip"
    write(stream, walk(0))
    drain(client, name)
    stream.backup(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"cut short": data[:-100], "flipped bit": data, "other file": b"a,b\n1,2\n"}[damage])
    with pytest.raises(FormatError, match="damaged"):
        client.restore(path, f"{name}-copy")
    assert raw(client).keys(f"*{name}-copy*") == []
