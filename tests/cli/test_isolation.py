"""The user's code gives the same from a process of its own."""

import importlib
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tdstream
from tdstream.cli.isolation import user_code_apart
from tdstream.errors import DeadlineError, UserCodeError
from tdstream.features.code import UserFunction


def process_id(seconds):
    time.sleep(seconds)
    return os.getpid()


def test_a_process_outlives_an_error_and_is_replaced_after_a_call_that_is_too_long():
    tdstream.allow(name := f"{__name__}:process_id")
    function, others = UserFunction(name), multiprocessing.active_children()
    with user_code_apart(most_seconds=1):
        first = function(0)
        with pytest.raises(UserCodeError, match="process_id raised TypeError"):
            function(np.zeros(2))
        assert function(0) == first != os.getpid()
        with pytest.raises(DeadlineError, match="process_id has not returned in 1 s"):
            function(100)
        assert function(0) != first
    assert (function(0), multiprocessing.active_children()) == (os.getpid(), others)


MODULE = """
import atexit, concurrent.futures, os, pathlib, re, subprocess, sys
import numpy as np

seen, helpers, folder = {}, [], pathlib.Path(__file__).parent

def numbered(states):
    return np.array([[seen.setdefault(state, len(seen))] for state in states[:, 0]])

def scaled(states):
    return states * float((folder / "scale").read_text())

def drawn(states):
    return np.random.default_rng().integers(1000, size=len(states))

def with_helpers(then):
    helpers.extend([subprocess.Popen(["sleep", "100"]), concurrent.futures.ProcessPoolExecutor(1)])
    helpers[-1].submit(os.getpid).result()
    atexit.register((folder / "cleaned").touch)
    exec(then, globals() | {"started": lambda: print("started", flush=True)})
"""
STATES = np.array([[1.0], [2.0], [3.0]])


@pytest.fixture
def module(tmp_path, monkeypatch, name):
    path = tmp_path / f"{name.replace('-', '_')}.py"
    path.write_text(MODULE)
    (tmp_path / "scale").write_text("1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tdstream.features.code, "_allowed", {})
    importlib.invalidate_caches()
    return path


def allowed(module, function):
    tdstream.allow(name := f"{module.stem}:{function}")
    return UserFunction(name)


def test_a_module_that_is_edited_after_the_start_is_not_run_until_it_is_put_back(module):
    scaled = allowed(module, "scaled")
    with user_code_apart():
        module.write_text(MODULE.replace("states * ", "states / 100 * "))
        with user_code_apart(), pytest.raises(UserCodeError, match="scaled has been edited"):  # as a later learner
            scaled(STATES)
        module.write_text(MODULE)
        assert (scaled(STATES) == STATES).all()


def test_a_function_that_numbers_states_as_it_meets_them_is_refused_in_a_second_process(module):
    numbered = allowed(module, "numbered")
    with user_code_apart():
        assert numbered(STATES).tolist() == [[0], [1], [2]]
        with user_code_apart(), pytest.raises(UserCodeError, match="numbered gives other results"):
            numbered(STATES[-1:])


def test_a_new_process_may_round_otherwise_fail_for_a_while_or_draw_lots_but_not_differ(module):
    scaled, drawn, scale = allowed(module, "scaled"), allowed(module, "drawn"), module.with_name("scale")
    with user_code_apart():
        scaled(STATES), drawn(STATES)
        with user_code_apart():
            scale.write_text("away")
            with pytest.raises(UserCodeError, match="raised ValueError"):
                scaled(STATES)
            scale.write_text("1.000001")
            assert (scaled(STATES).shape, drawn(STATES).shape) == ((3, 1), (3,))
        scale.write_text("1.1")
        with user_code_apart(), pytest.raises(UserCodeError, match="scaled gives other results"):
            scaled(STATES + 10)


COMMAND = """
import sys, tdstream
from tdstream.cli.isolation import user_code_apart
from tdstream.features.code import UserFunction
tdstream.allow(sys.argv[1])
with user_code_apart():
    UserFunction(sys.argv[1])(sys.argv[2])
"""
SLEEP, HANG = "import time; started(); time.sleep(100)", "started(); re.match('(a+)+$', 'a' * 50 + 'b')"


@pytest.mark.parametrize(
    ("then", "number", "is_cleaned"),
    [
        ("started()", 0, True),
        ("started(); os._exit(3)", 0, False),
        (SLEEP, signal.SIGINT, True),
        (SLEEP, signal.SIGKILL, True),
        (f"import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN); {HANG}", signal.SIGKILL, False),
    ],
    ids=["the end", "a crash", "Ctrl-C", "killed", "killed while it hangs"],
)
def test_no_process_that_the_function_started_is_left(module, then, number, is_cleaned):
    with subprocess.Popen(
        [sys.executable, "-c", COMMAND, f"{module.stem}:with_helpers", then],
        cwd=module.parent,
        env=os.environ | {"TMPDIR": str(module.parent)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert command.stdout.readline() == b"started\n"
        command.send_signal(number)
        assert select.select([command.stdout], [], [], 30)[0] and not command.stdout.read()  # each holds this pipe
    assert module.with_name("cleaned").exists() == is_cleaned
