import pytest

from tdstream.service.manifest import latest_manifest
from tdstream.store import receipts
from tdstream.store.checkpoints import Checkpoints
from tests.service import chaos
from tests.service.helpers import LSTD, catch_up, spec, step, take_over

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def exit_code(*options):
    """In a child, since it changes the service's constants."""
    (process := chaos.FORK.Process(target=chaos.main, args=(options,))).start()
    process.join()
    return process.exitcode


def test_random_faults_leave_the_exact_count_and_sums():
    assert exit_code("--faults", "10") == 0


def test_the_chaos_check_fails_without_deduplication(capfd):
    assert exit_code("--faults", "3", "--keep-duplicates") == 1
    assert "A is wrong" in capfd.readouterr().err


def test_writers_and_lanes_that_never_say_goodbye_leave_the_checkpoint_flat(client, name, monkeypatch):
    monkeypatch.setattr(receipts, "MOST_WRITERS", 40)
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", 40)
    monkeypatch.setattr(receipts, "BUCKET_DIGITS", 0)
    monkeypatch.setattr(receipts, "BUCKET_SIZE", 40 * 18)
    stream = client.create(spec(name, models={"lstd": LSTD | {"lanes": 40, "intervals": False}}))
    held, sizes = take_over(stream), []
    for visit in range(20):
        for number in range(20):
            stream.send(step(), f"writer {visit:02}-{number:02}", 1)
        catch_up(held)
        held.commit()
        (live,) = held.models.values()
        # The model's sample of returns has a bound of its own, which these few rows do not reach.
        arrays = [array for part, array in live.model.checkpoint(True).items() if not part.startswith("returns.")]
        numbers = latest_manifest(Checkpoints(stream.plan.shards[0])).sequences
        sizes.append(sum(array.nbytes for array in arrays) + sum(blob.size for blob in numbers))
    assert max(sizes[8:]) < 1.1 * max(sizes[:8])
    assert stream.status().transitions == 400
