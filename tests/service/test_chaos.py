import subprocess
import sys

from tdstream.store import receipts
from tests.service.helpers import LSTD, catch_up, spec, step, take_over


def chaos(*options):
    return subprocess.run([sys.executable, "-m", "tests.service.chaos", *options], capture_output=True, text=True)


def test_random_faults_leave_the_exact_count_and_sums():
    result = chaos("--faults", "24")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_chaos_check_fails_without_deduplication():
    assert "A is wrong" in chaos("--faults", "3", "--keep-duplicates").stderr


def test_writers_and_lanes_that_never_say_goodbye_leave_the_checkpoint_flat(client, name, monkeypatch):
    monkeypatch.setattr(receipts, "MOST_WRITERS", 40)
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", 40)
    stream = client.create(spec(name, models={"lstd": LSTD | {"lanes": 40, "intervals": False}}))
    held, sizes = take_over(stream), []
    for visit in range(40):
        for number in range(20):
            stream.send(step(), f"writer {visit:02}-{number:02}", 1)
        catch_up(held)
        held.commit()
        sizes.append(stream.status().shards[0].checkpoint_bytes)
    assert max(sizes[8:]) < 1.1 * max(sizes[:8])
    assert stream.status().transitions == 800
