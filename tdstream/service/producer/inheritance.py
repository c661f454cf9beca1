"""The numbers that named writers used on a shard before it kept receipts, as under format 1.

Their rows cannot be compared with a new batch's, so a batch that reuses one is refused.
"""

from contextlib import suppress

from tdstream.errors import FormatError
from tdstream.service.entries.numbering import Numbering
from tdstream.service.manifest import Manifest, latest_manifest
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Log, fields_of
from tdstream.store.shard import Shard


def used_numbers(shard: Shard) -> dict[bytes, int]:
    """The highest, by name."""
    checkpoints, log = Checkpoints(shard), Log(shard)
    manifest = latest_manifest(checkpoints)
    while True:
        damage = None
        try:
            used = _through(manifest, checkpoints, log)
        except FormatError as error:
            damage = error
        # Meanwhile a learner may have swept the checkpoint, or trimmed entries that only a later one tells of.
        earlier, manifest = manifest, latest_manifest(checkpoints)
        if damage and manifest.number == earlier.number:
            raise damage
        if not damage and manifest.progress.trimmed.position <= earlier.progress.position:
            return used


def _through(manifest: Manifest, checkpoints: Checkpoints, log: Log) -> dict[bytes, int]:
    numbering = Numbering()
    for blob in manifest.sequences:
        numbering.restore(checkpoints.chunks.read(blob))
    used = numbering.highest_sent()
    for page in log.pages(manifest.progress.position, log.look().newest):
        for fields in (fields_of(words) for _, words in page if b"batch" in words and b"after" not in words):
            with suppress(KeyError, ValueError):  # the learner sets such an entry aside
                used[fields[b"writer"]] = max(int(fields[b"sequence"]), used.get(fields[b"writer"], 0))
    return used
