"""What earlier releases stored must still open, and mean the same."""

import gzip
import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.errors import ConflictError, FormatError
from tdstream.features import Interpolated
from tdstream.service.admin import backup
from tdstream.service.entries import wire
from tdstream.spec import Spec
from tdstream.store.local import LocalServer
from tests import reference
from tests.estimators.samples import dense
from tests.fixtures.make import GAMMA, LAMBDA, QUERIED, SMALL, named_rows
from tests.service.helpers import LSTD, drain, key, raw, spec

FOLDERS = sorted(path.parent for path in Path(__file__).parents[1].glob("fixtures/*/rows.npz"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def rows(folder):
    return Transitions(**np.load(folder / "rows.npz"))


def assert_answers(folder, estimate_of):
    for name, answers in json.loads((folder / "answers.json").read_text()).items():
        estimate = estimate_of(name)
        np.testing.assert_allclose([estimate.value(QUERIED), *estimate.interval(QUERIED)], answers, rtol=1e-9)


def assert_resumes(client, stream, rows):
    """Traces, the writer's number and the unlearned entry all carry over."""
    with suppress(ConflictError):  # format 1 kept no digest by which to know a resend
        assert not stream.send(rows[190:200], "writer", 2)
    first = stream.estimate("dense")
    stream.send(rows[300:], "writer", 4)
    status, small = drain(client, stream.name), Interpolated(SMALL["knots"])
    assert (status.transitions, status.set_aside, status.losses) == (400, 0, [])
    visited = np.unique(rows.state)
    for name, kept, (a, b) in [
        ("dense", np.arange(3), reference.lstd(small, rows, GAMMA, LAMBDA)),
        ("sparse", visited, reference.lstd(Interpolated(visited), rows, GAMMA, LAMBDA)),
        ("lstdq", np.arange(6), reference.lstdq(small, rows, 2, GAMMA, lambda state: [0.25, 0.75])),
    ]:
        model = stream.statistics(name)
        np.testing.assert_allclose(dense(model.A)[np.ix_(kept, kept)], a, atol=1e-9)
        np.testing.assert_allclose(model.b[kept], b, atol=1e-9)
    weights = reference.td(small, rows, GAMMA, LAMBDA, step=0.05)
    np.testing.assert_allclose(stream.estimate("td").coefficients, weights, atol=1e-9)
    assert stream.estimate("lspi").coverage["samples"] == 400
    # It has history from here on.
    assert [each.name for each in status.senders] == ["writer"]
    assert stream.estimate("dense", at=first.published).transitions == first.transitions < 400


def test_there_are_samples():
    assert FOLDERS


def test_entries(folder, rows):
    decoded = wire.decode((folder / "entry.bin").read_bytes())
    for found, expected in zip(decoded, [rows, rows[rows.trajectory == rows.trajectory[0]]], strict=True):
        for name, column in expected.columns().items():
            np.testing.assert_array_equal(getattr(found, name), column)


def test_estimate_files(folder):
    assert_answers(folder, lambda name: tdstream.load(folder / f"estimate-{name}.npz"))


def test_checkpoints_and_other_keys(folder, rows, tmp_path):
    with LocalServer(tmp_path) as server, tdstream.connect(server.url) as client:
        for verb, *words in json.loads(gzip.decompress((folder / "keys.json.gz").read_bytes())):
            raw(client).execute_command(verb, *(word.encode("latin-1") for word in words))
        assert_answers(folder, client.open("sample").estimate)
        assert_resumes(client, client.open("sample"), rows)


def test_backups(folder, rows, client, name):
    stream = client.restore(folder / "backup.zip", name)
    assert_answers(folder, stream.estimate)
    assert_resumes(client, stream, rows)
    with pytest.raises(tdstream.ConflictError, match="used number 1"):  # a run that starts again is told, not dropped
        stream.send(rows[:5], "writer", 1)


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_a_backup_from_the_middle_of_a_redesign(folder, rows, client, name):
    stream, rows = client.restore(folder / "designed.zip", name), named_rows(rows)
    assert [(model.design["rows"], model.candidate["rows"]) for model in stream.status().models] == [(100, 300)] * 2
    stream.send(rows[300:], "writer", 3)
    for shown in drain(client, name).models:
        model = stream.statistics(shown.name)
        a, b = reference.lstd(model.features, stream.spec.schema.check(rows), GAMMA, model.options.lam)
        np.testing.assert_allclose(dense(model.A), a, atol=1e-9)
        np.testing.assert_allclose(model.b, b, atol=1e-9)
        assert (shown.design["rows"], shown.candidate, shown.transitions) == (300, None, 400)


@pytest.mark.parametrize("has_learned", [False, True])
def test_a_number_that_was_used_under_0_1_is_refused_and_no_accepted_batch_is_dropped(client, name, has_learned):
    folder = FOLDERS[0]
    stream, rows = client.restore(folder / "backup.zip", name), Transitions(**np.load(folder / "rows.npz"))
    if has_learned:
        drain(client, name)
    for number in (3, 2, 1):  # the checkpoint has two of them, and the log the third
        with pytest.raises(ConflictError, match=f"has used number {number}"):
            stream.send(rows[300:310], "writer", number)
    assert stream.send(rows[300:310], "writer", 4)
    assert stream.send(rows[310:320], "another", 1)
    status = drain(client, name)
    assert (status.transitions, status.duplicates, status.set_aside) == (320, 0, 0)


def test_creating_a_stream_of_0_1_again_leaves_its_record_as_it_was(client, name):
    client.create(spec(name))
    record = json.loads(raw(client).get(key(name, "record")))
    model = {"algorithm": "lstd", **LSTD, "ridge": 0.0, "update": "step", "iterations": 100}
    sizes = {"shards": 1, "backlog_mb": 256.0, "publish_seconds": 1.0, "columns": {}}
    text = json.dumps(record | {"spec": json.dumps(spec(name, models={"lstd": model}) | sizes)})
    raw(client).set(key(name, "record"), text)
    for again in (client.create, client.update):
        again(spec(name))
        assert raw(client).get(key(name, "record")).decode() == text


def test_a_spec_that_uses_nothing_new_is_stored_with_the_keys_of_0_1(client, name):
    with zipfile.ZipFile(FOLDERS[0] / "backup.zip") as archive:
        old = json.loads(json.loads(json.loads(archive.read(backup.INDEX))["record"])["spec"])
    stream = client.restore(FOLDERS[0] / "backup.zip", name)
    new = json.loads(stream.plan.record.spec)
    assert new.keys() == old.keys()
    assert all(table.keys() <= old["models"][model].keys() for model, table in new["models"].items())
    assert stream.spec.to_stored() == Spec.from_stored(json.dumps(old | {"name": name})).to_stored()


@pytest.mark.parametrize(
    "more", [{"history_mb": 8}, {"watch": {"start": 0}}, {"models": {"lstd": LSTD | {"ridge": 0}}}], ids=str
)
def test_what_format_1_cannot_hold_is_not_lost(client, name, more):
    client.create(spec(name, **more))
    assert client.open(name).spec.to_stored() == tdstream.load_spec(spec(name, **more)).to_stored()


def test_a_later_releases_stream_is_refused_not_misread(client, name):
    client.create(spec(name))
    record = json.loads(raw(client).get(key(name, "record")))
    raw(client).set(key(name, "record"), json.dumps(record | {"format": 99}))
    with pytest.raises(FormatError, match="upgrade"):
        client.open(name)
    assert name in client.names()
    raw(client).set(key(name, "record"), json.dumps(record))
