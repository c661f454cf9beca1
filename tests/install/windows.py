"""What must work on Windows: `python tests/install/windows.py redis://HOST:PORT`. It makes and deletes one stream."""

import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np

import tdstream
from tdstream.cli.main import main
from tdstream.errors import ServiceError

MODEL = {"gamma": 0.5, "features": {"kind": "tabular"}}
SPEC = 'name = "labels"\nstates = ["λ", "é"]\n[models.lstd]\ngamma = 0.5\nfeatures = { kind = "tabular" }\n'
VALUES = [2.0, 2.0]  # state 0 pays 1 and leads to state 1, which pays 2 and ends


def check(url):
    name = f"windows-{uuid.uuid4().hex}"
    spec = {"name": name, "states": 2, "models": {"lstd": MODEL}}
    with tempfile.TemporaryDirectory() as folder:
        log, saved = Path(folder, "log.csv"), Path(folder, "estimate.npz")
        log.write_text("state,reward,next_state,terminated\n0,1,1,0\n1,2,0,1\n")
        tdstream.fit(spec, log)["lstd"].save(saved)
        np.testing.assert_allclose(tdstream.load(saved).value([0, 1]), VALUES)
        (written := Path(folder, "spec.toml")).write_text(SPEC, "utf-8")
        log.write_text("state,reward,next_state,terminated\nλ,1,é,0\né,2,λ,1\n", "utf-8")
        main(["fit", str(written), str(log)], standalone_mode=False)
    print("fit, save and load work")

    with tdstream.connect(url) as client:
        stream = client.create(spec)
        try:
            with stream.writer() as writer:
                writer.append(0, 1.0, 1)
                writer.append(1, 2.0, None, terminated=True)
            tdstream.Learner(client, name).run(burst=True)
            np.testing.assert_allclose(stream.estimate().value([0, 1]), VALUES)
            print("a writer, a learner and a query work")
            for words in (["--help"], ["value", name, "--url", url], ["status", name, "--url", url]):
                main(words, standalone_mode=False)
        finally:
            client.delete(name)

    if sys.platform == "win32":
        with np.testing.assert_raises_regex(ServiceError, "no private local server on Windows"):
            tdstream.connect()
    print("all passed on", sys.platform)


if __name__ == "__main__":
    check(sys.argv[1])
