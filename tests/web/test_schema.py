"""Seeded requests made up from our own OpenAPI document. TDSTREAM_FUZZ_EXAMPLES asks for a longer run."""

import os
import subprocess
import sys

import numpy as np

from tests.service.helpers import learning, write
from tests.web.conftest import SPECS, experience
from tests.web.helpers import answer, scrape, served

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
EXAMPLES = os.environ.get("TDSTREAM_FUZZ_EXAMPLES", "10")


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(client, name, tmp_path):
    models = {"q": SPECS["control"]["models"]["lstdq"]}
    stream = client.create(SPECS["plans"] | {"name": name, "actions": 2, "models": models})
    write(stream, experience(stream.spec.schema, np.random.default_rng(0)))
    # Made-up names would only ever get 404.
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.name" = "{name}"\n"path.model" = "q"\n')
    with learning(client, name), served(client, name) as http:
        answer(http, name, [], "q", fresh=True)
        options = ["--seed", "1", "--max-examples", EXAMPLES, "--checks", CHECKS, "--phases", "examples,fuzzing"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{http.base_url}/openapi.json", *options]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        reached = {key[1:] for key in scrape(http) if key[0] == "tdstream_http_request_seconds_count"}
    assert reached >= {("200", "action_values"), ("422", "values"), ("422", "transitions"), ("200", "coefficients")}
