import json
import os
import subprocess
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from tdstream.cli.main import main
from tests.cli.helpers import ROOT


@pytest.fixture
def cli(server_url):
    """Runs a command in this process, checks its status, and gives its result; with --json, its data."""

    def run(*words, status=0, **options):
        words = [str(word) for word in words]
        result = CliRunner().invoke(main, words, env={"TDSTREAM_URL": server_url}, catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in words else result

    return run


@pytest.fixture
def spec_file(tmp_path, name):
    """One of the shipped specs under this test's stream name, with `more` appended."""

    def write(shipped, more=""):
        path = tmp_path / f"{shipped}.toml"
        text = (ROOT / "specs" / path.name).read_text()
        path.write_text(text.replace(f'name = "{shipped}"', f'name = "{name}"') + more)
        return path

    return write


@pytest.fixture
def start(server_url):
    """Starts a real process, which is killed after the test if it is still there."""
    with ExitStack() as cleanup:

        def popen(*command, env=None, cwd=ROOT):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            environment = os.environ | {"TDSTREAM_URL": server_url} | (env or {})
            process = subprocess.Popen(list(map(str, command)), env=environment, cwd=cwd, text=True, **pipes)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield popen
