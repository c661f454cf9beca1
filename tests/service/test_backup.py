import numpy as np
import pytest

import tdstream
from tdstream.errors import ConflictError, FormatError
from tdstream.service.client import Client
from tdstream.store.local import LocalServer
from tests.service.helpers import (
    Meddled,
    assert_learned,
    catch_up,
    drain,
    key,
    raw,
    spec,
    step,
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


def test_restoring_overwrites_no_stream(client, name, tmp_path):
    client.create(spec(name)).backup(tmp_path / "empty.zip")
    with pytest.raises(ConflictError, match="exists"):
        client.restore(tmp_path / "empty.zip")


ENDING = {"state": 0, "reward": 1, "terminated": 1}


def test_after_flushall_a_restore_keeps_what_plain_producers_sent_meanwhile(tmp_path):
    with LocalServer(tmp_path / "server") as server, tdstream.connect(server.url) as client:
        stream, connection = client.create(spec("walk")), raw(client)
        write(stream, walk(0))
        drain(client, "walk")
        write(stream, walk(1))
        stream.backup(tmp_path / "walk.zip")
        connection.flushall()
        with connection.pipeline(transaction=False) as pipeline:
            for _ in range(2001):
                pipeline.xadd(key("walk"), ENDING)
            pipeline.execute()
        restored = client.restore(tmp_path / "walk.zip")
        status = drain(client, "walk")
        assert (status.losses, status.set_aside) == ([], 0)
        assert_learned(restored, walk(0), walk(1), *[step(0, 1.0, 0, terminated=True)] * 2001)


def test_a_log_without_a_stream_is_named_by_restore_and_removed_by_delete(client, name, tmp_path):
    raw(client).xadd(key(f"{name}-old"), ENDING)
    stream = client.create(spec(name))
    write(stream, walk(0), walk(1))
    stream.backup(tmp_path / "walk.zip")
    with pytest.raises(ConflictError, match=f"could count twice.*tdstream delete {name}-old"):
        client.restore(tmp_path / "walk.zip", f"{name}-old")
    assert raw(client).keys(f"*{name}-old*") == [key(f"{name}-old").encode()]
    client.delete(f"{name}-old")
    assert sum(map(len, client.restore(tmp_path / "walk.zip", f"{name}-old").retained())) == 240


def test_a_backup_with_a_very_wide_entry_is_restored_whole(client, name, tmp_path):
    stream = client.create(spec(name))
    write(stream, walk(0))
    raw(client).xadd(key(name), {f"field{number}": number for number in range(4100)})
    write(stream, walk(1))
    stream.backup(tmp_path / "wide.zip")
    copy = client.restore(tmp_path / "wide.zip", f"{name}-copy")
    assert raw(client).xrange(key(copy.name))[1] == raw(client).xrange(key(name))[1]
    assert drain(client, copy.name).set_aside == 1
    assert_learned(copy, walk(0), walk(1))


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
