"""Memory and disk after a short run and one ten times as long, of writers that each leave a lane open (Linux).

python -m tests.service.soak --writers 100000
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tdstream
from tdstream.service.entries.wire import frames
from tdstream.service.producer.delivery import Delivery, Gate
from tdstream.store.local import LocalServer
from tests.service.helpers import LSTD, eventually, key, raw, spec, walk

LEARNER = "import sys, tdstream; tdstream.Learner(tdstream.connect(sys.argv[1]), 'soak').run()"


def resident_megabytes(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def come_and_go(client, stream, writers):
    """One in a hundred also leaves a malformed entry."""
    (frame,), connection = frames(walk(0, 20, lanes=1).replace(terminated=False, truncated=False)), raw(client)
    for number in range(writers):
        Delivery(Gate(stream.plan.shards[0], stream.plan.backlog_bytes)).attempt(frame.data)
        if number % 100 == 0:
            connection.xadd(key("soak"), {"state": "nonsense"})
    eventually(lambda: stream.status().lag_entries == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", type=int, default=100_000)
    parser.add_argument("--lanes", type=int, help="the model's limit on open lanes, if not the default")
    options = parser.parse_args()
    writers = options.writers
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server:
        client = tdstream.connect(server.url)
        stream = client.create(spec("soak", models={"lstd": LSTD | {"lanes": options.lanes}}))
        with subprocess.Popen([sys.executable, "-c", LEARNER, server.url], stderr=subprocess.DEVNULL) as learner:
            try:
                stream.estimate(fresh=True, timeout=300)
                print("writers  learner MB  server MB  checkpoint MB  disk MB")
                for tenth in range(1, 11):
                    come_and_go(client, stream, writers // 10)
                    memory = [resident_megabytes(pid) for pid in (learner.pid, server.pid)]
                    checkpoint = stream.status().shards[0].checkpoint_bytes / 2**20
                    disk = sum(file.stat().st_size for file in Path(folder).rglob("*.aof*")) / 2**20
                    print(
                        f"{tenth * writers // 10:7} {memory[0]:11.1f} {memory[1]:10.1f} {checkpoint:14.2f} {disk:8.1f}"
                    )
            finally:
                learner.kill()


if __name__ == "__main__":
    main()
