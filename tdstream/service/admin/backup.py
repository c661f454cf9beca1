"""A stream's whole state as one zip file, taken while the stream runs. docs/formats.md lists its members."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from tdstream.data.archive import pack, unpack
from tdstream.data.atomic import replacing
from tdstream.errors import ConflictError, FormatError, ServiceError
from tdstream.estimators.estimate import Estimate
from tdstream.service.admin.stored_spec import stored_text
from tdstream.service.manifest import Manifest
from tdstream.service.plan import Plan
from tdstream.service.retry import after
from tdstream.spec import Spec
from tdstream.store.catalog import Catalog, Record
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Estimates
from tdstream.store.lineages import Lineage, SupersededError, read_design, swap_lineage
from tdstream.store.log import Entry, Log, LogEnd, Position
from tdstream.store.receipts import Receipts
from tdstream.store.returns import Returns
from tdstream.store.server import random_id
from tdstream.store.settings import check_servers
from tdstream.store.shard import Shard

FORMAT = 2
INDEX = "backup.json"
HOLD_SECONDS = 10


def write(plan: Plan, path: Path) -> None:
    while True:
        with suppress(SupersededError):
            return _write(plan.latest(), path)


def _write(plan: Plan, path: Path) -> None:
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        # Estimates go first, so that none covers more than the shards that follow.
        estimates = {model.id: _write_estimate(archive, plan, model.id) for model in plan.record.models.values()}
        shards = [_write_shard(archive, shard) for shard in plan.shards]
        latest = plan.latest()
        for name, model in plan.record.models.items():
            serving = Lineage.from_text(estimates[model.id]["lineage"]).serving
            has_moved = latest.lineage(name).serving != serving and (serving or plan.serving(name))
            if has_moved or latest.record.revision != plan.record.revision:
                raise SupersededError("a shard may have dropped the variant that the backup names")
        index = {"format": FORMAT, "record": plan.record.to_text(), "estimates": estimates, "shards": shards}
        archive.writestr(INDEX, json.dumps(index))


def _write_estimate(archive: zipfile.ZipFile, plan: Plan, model_id: str) -> dict[str, Any]:
    estimates = Estimates(plan.shards[0], model_id)
    if (posted := estimates.posted()).record:
        posted, data = estimates.read(posted)
        archive.writestr(f"estimates/{model_id}.npz", data)
    past = []
    for kept in estimates.kept():
        if kept.version < posted.version and (earlier := estimates.read_kept(kept)):
            archive.writestr(f"past/{model_id}/{kept.version}.npz", earlier)
            past.append(kept._asdict())
    for variant in posted.lineage.variants:
        archive.writestr(f"designs/{variant}.json", json.dumps(read_design(plan.shards[0], model_id, variant)))
    returns = Returns(plan.shards[0], model_id)
    if best := returns.best_policy():
        archive.writestr(f"best/{model_id}.npz", best)
    return posted._asdict() | {
        "lineage": posted.lineage.to_text(),
        "returns": list(returns.read().returns.items()),
        "past": past,
    }


class _Hold:
    """Keeps a shard's learner from deleting what the backup has yet to read."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._is_due = after(1)
        log.hold(HOLD_SECONDS)

    def renew(self) -> LogEnd:
        was_held, extent = self._log.hold(HOLD_SECONDS)
        if not was_held:
            raise ServiceError(f"the backup stalled for over {HOLD_SECONDS} s, so it may have gaps; run it again")
        self._is_due = after(1)
        return extent

    def keep(self) -> None:
        if self._is_due():
            self.renew()


def _write_shard(archive: zipfile.ZipFile, shard: Shard) -> dict[str, Any]:
    log, checkpoints, pages = Log(shard), Checkpoints(shard), 0
    hold = _Hold(log)
    stored = checkpoints.latest()[1]
    manifest, extent = Manifest.from_json(stored), hold.renew()
    for blob in manifest.blobs():
        with archive.open(f"{shard.index}/blobs/{blob.id}", "w", force_zip64=True) as member:
            for chunk in checkpoints.chunks.each(blob):
                member.write(chunk)
                hold.keep()
    for page in log.pages(manifest.progress.trimmed.position, extent.newest):
        archive.writestr(f"{shard.index}/log/{pages}.npz", _pack_entries(page))
        pages += 1
        hold.keep()
    hold.renew()
    # Receipts go last, so that they cover every entry.
    return {"manifest": stored, "extent": extent, "pages": pages, "receipts": Receipts(shard).saved()}


def restore(catalog: Catalog, path: Path, name: str | None) -> Plan:
    try:
        with zipfile.ZipFile(path) as archive:
            return _restore(catalog, archive, name)
    except (zipfile.BadZipFile, KeyError, EOFError, json.JSONDecodeError, NotImplementedError) as error:
        raise FormatError(f"{path} is damaged, or is not a tdstream backup: {error}") from None


def _restore(catalog: Catalog, archive: zipfile.ZipFile, name: str | None) -> Plan:
    index = json.loads(archive.read(INDEX))
    if index["format"] > FORMAT:
        raise FormatError(f"the backup has format {index['format']}, from a later release; upgrade tdstream")
    record = Record.from_text(index["record"])
    original = record.id
    spec = Spec.from_stored(json.dumps(json.loads(record.spec) | {"name": record.name if name is None else name}))
    record = replace(record, name=spec.name, id=random_id(), spec=stored_text(spec), state="restoring")
    plan = Plan(catalog, record)
    check_servers(plan.shards)
    if not catalog.swap(record.name, None, record):
        raise ConflictError(f"stream {record.name} exists; restore under another name, or delete it first")
    try:
        catalog.furnish(record)
        ends = [
            LogEnd(added, Position(*newest), pushes)
            for added, newest, pushes in map(itemgetter("extent"), index["shards"])
        ]
        for shard, saved, end in zip(plan.shards, index["shards"], ends, strict=True):
            _refuse_overlap(Log(shard), end)
            _restore_shard(archive, shard, saved, original)
        for model_id, posted in index["estimates"].items():
            if lineage := posted.get("lineage"):
                _restore_lineage(archive, plan.shards[0], model_id, Lineage.from_text(lineage))
            _restore_estimate(archive, plan.shards[0], model_id, posted)
            _restore_returns(archive, Returns(plan.shards[0], model_id), f"best/{model_id}.npz", posted)
        for shard, end in zip(plan.shards, ends, strict=True):
            Log(shard).finish_refill(end)
    except BaseException:
        catalog.delete(record.name, keep_logs=True)
        raise
    catalog.swap(record.name, record, replace(record, state="ready"))
    return plan.latest()


def _refuse_overlap(log: Log, end: LogEnd) -> None:
    """Entries that plain producers sent while there was no stream are kept, unless the backup may have them too."""
    if (first := log.first_after(Position())) and first <= end.newest:
        name = log.shard.stream
        raise ConflictError(
            f"there is no stream {name}, but its log holds entries as old as the backup's, which could count twice; "
            f"restore under another name, or remove them with `tdstream delete {name}`"
        )


def _restore_shard(archive: zipfile.ZipFile, shard: Shard, saved: dict[str, Any], original: str) -> None:
    log, renamed = Log(shard), {original.encode(): shard.stream_id.encode()}
    for page in range(saved["pages"]):
        entries = list(_unpack_entries(archive.read(f"{shard.index}/log/{page}.npz")))
        for _, words in entries:
            if words[0] == b"stream":
                words[1] = renamed.get(words[1], words[1])
        log.refill(entries)
    Receipts(shard).restore(saved.get("receipts", {}))
    if saved["manifest"]:
        manifest = Manifest.from_json(saved["manifest"])
        blobs = [(blob, archive.read(f"{shard.index}/blobs/{blob.id}")) for blob in manifest.blobs()]
        commit = manifest.commit(random_id(), "", blobs, 0)
        Checkpoints(shard).commit("", replace(commit, trim_through=Position()))  # the refilled log is not in place yet


def _restore_lineage(archive: zipfile.ZipFile, first: Shard, model_id: str, lineage: Lineage) -> None:
    designs = {variant: json.loads(archive.read(f"designs/{variant}.json")) for variant in lineage.variants}
    swap_lineage(first, model_id, "", Lineage(), lineage, designs)


def _restore_estimate(archive: zipfile.ZipFile, first: Shard, model_id: str, posted: dict[str, Any]) -> None:
    estimates = Estimates(first, model_id)
    estimates.owe(posted.get("owed", 0))
    for kept in posted.get("past", ()):
        estimates.skip_to(version := kept["version"])
        estimates.publish("", kept, archive.read(f"past/{model_id}/{version}.npz"))
    if posted["record"]:
        estimates.skip_to(posted["version"])
        record = posted["record"] | {"held_out": posted["held_out"]}
        estimates.publish("", record, archive.read(f"estimates/{model_id}.npz"), posted.get("unscored", False))


def _restore_returns(archive: zipfile.ZipFile, returns: Returns, member: str, posted: dict[str, Any]) -> None:
    if member in archive.namelist():
        returns.replace_best(0, Estimate.from_bytes(data := archive.read(member)).version, data)
    for version, realised in posted.get("returns", ()):
        returns.add(version, realised)


def _pack_entries(entries: Sequence[Entry]) -> bytes:
    words = [word for at, rest in entries for word in (at, *rest)]
    counts = np.array([1 + len(rest) for _, rest in entries], np.uint32)
    lengths = np.array(list(map(len, words)), np.uint32)
    return pack({"counts": counts, "lengths": lengths, "words": np.frombuffer(b"".join(words), np.uint8)})


def _unpack_entries(data: bytes) -> Iterator[Entry]:
    arrays = unpack(data)
    joined, ends = arrays["words"].tobytes(), arrays["lengths"].cumsum().tolist()
    words = (joined[start:end] for start, end in pairwise([0, *ends]))
    for count in arrays["counts"].tolist():
        at, *rest = islice(words, count)
        yield at, rest
