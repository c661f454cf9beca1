"""A writer's rows arrive however its process ends, and where they cannot, it says so."""

import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest

from tdstream import Transitions
from tests.service import interrupts
from tests.service.helpers import spec

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def run(client, name, tmp_path):
    """Runs a program in which `opened()` gives the stream. Returns how it ended, and the rows that arrived."""
    stream = client.create(spec(name))

    def run(program, before=""):
        opening = f"def opened(): return tdstream.connect({client.url!r}).open({name!r})"
        (tmp_path / "program.py").write_text(f"{before}\nimport os, signal, tdstream\n{opening}\n{program}")
        result = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True, timeout=100)
        return result, sum(map(len, stream.retained()))

    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_at_a_random_moment_loses_no_row(client, number):
    assert interrupts.faults(client, 5, number) == []


def test_ctrl_c_at_each_line_of_the_producers_side_loses_no_row(client, name):
    def give(writer, given):
        for rows in (1, 1, 3, 20_000, 1):
            rewards, states = len(given) + np.arange(rows), np.zeros(rows, int)
            writer.append(0, len(given), 0) if rows == 1 else writer.extend(Transitions(states, rewards, states))
            given += rewards.tolist()
        writer.flush()

    for moment in itertools.count(1):
        stream, given, lines = client.create(spec(f"{name}-{moment}")), [], itertools.count(1)

        def interrupt(frame, event, _, lines=lines, moment=moment):
            if "producer" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return interrupt

        with stream.writer() as writer:
            try:
                sys.settrace(interrupt)
                give(writer, given)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
        arrived = [reward for batch in stream.retained() for reward in batch.reward.tolist()]
        assert len(arrived) >= len(given)
        assert arrived == list(range(writer.acknowledged))
        client.delete(stream.name)
    assert moment > 30


def test_ctrl_c_while_the_buffer_is_being_encoded_loses_no_row(run):
    result, rows = run("""
import sys, threading
def interrupt_once(frame, event, _, pending=[signal.SIGINT]):
    if event == "call" and frame.f_code.co_name == "_encode" and pending:
        signal.pthread_kill(threading.main_thread().ident, pending.pop())
signal.signal(signal.SIGINT, signal.default_int_handler)
with opened().writer() as writer:
    threading.setprofile(interrupt_once), sys.setprofile(interrupt_once)
    for _ in range(20):
        writer.append(0, 1.0, 1)
        os.write(1, b".")
    writer.flush()
""")
    assert result.stderr.endswith("KeyboardInterrupt\n")
    assert 0 < len(result.stdout) <= rows <= len(result.stdout) + 1


POOL = """
import multiprocessing
writers = []
def work(_):
    if not writers:
        writers.append(opened().writer())
    for _ in range(100):
        writers[0].append(0, 1.0, 1)
if __name__ == "__main__":
    {first}
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        pool.map(work, range(6))
"""


@pytest.mark.parametrize(("method", "first"), [("fork", ""), ("fork", "work(0)"), ("spawn", "")])
def test_a_pools_unclosed_writers_deliver(run, method, first):
    result, rows = run(POOL.format(method=method, first=first))
    assert (rows, result.returncode, result.stderr) == (700 if first else 600, 0, "")


@pytest.mark.parametrize(
    "signalled",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), terminate())).start()",
        "Finalized(); time.sleep(20); exit('it did not end')",
        "weakref.finalize(set(), terminate); time.sleep(20); exit('it did not end')",
        "writer.close(); Finalized(); time.sleep(20); exit('it did not end')",
    ],
    ids=["while it waits for its threads", "in a finalizer", "in a weak reference's callback", "after closing"],
)
def test_a_child_that_inherits_an_exiting_handler_delivers_and_ends(run, signalled):
    result, rows = run(f"""
import multiprocessing, threading, time, weakref
def terminate():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
class Finalized:
    def __del__(self):
        terminate()
def work():
    writer = opened().writer()
    writer.append(0, 1.0, 1)
    {signalled}
signal.signal(signal.SIGTERM, lambda *_: exit(0))
multiprocessing.get_context("fork").Process(target=work).start()
""")
    assert (rows, result.stderr) == (1, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE], ids=lambda number: number.name)
def test_a_signal_that_the_program_set_to_its_default_action_delivers(run, number):
    result, rows = run(f"""
signal.signal({number:d}, signal.SIG_DFL)
opened().writer().append(0, 1.0, 1)
signal.raise_signal({number:d})
""")
    assert (rows, result.returncode) == (1, -number)


def test_a_first_import_after_the_program_has_ended_names_the_cure(client):
    late = f"__import__('tdstream').connect({client.url!r})"
    program = f"import atexit, threading; atexit.register(lambda: {late})"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "call tdstream.connect() once before then" in result.stderr


@pytest.mark.parametrize(
    "writer", ["writer = opened().writer()", "opened()", ""], ids=["opened before", "opened there", "connected there"]
)
def test_rows_given_in_atexit_are_delivered(run, writer):
    result, rows = run(f"""
import atexit
@atexit.register
def last_rows():
    unclosed = globals().get("writer") or opened().writer()
    for _ in range(20):
        unclosed.append(0, 1.0, 1)
{writer}
""")
    assert (rows, result.stderr) == (20, "")


def test_sigterm_delivers_what_other_threads_gave_and_still_ends_the_process(run):
    result, rows = run("""
import threading, time
writer = opened().writer()
def give():
    while True:
        writer.append(0, 1.0, 1)
        os.write(1, b".")
threading.Thread(target=give).start()
time.sleep(0.2)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
""")
    assert 0 < len(result.stdout) <= rows <= len(result.stdout) + 1
    assert result.returncode == -signal.SIGTERM


def test_the_programs_own_handler_is_left_alone_and_the_default_comes_back(run):
    result, rows = run("""
with opened().writer() as writer:
    writer.append(0, 1.0, 1)
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
signal.signal(signal.SIGTERM, lambda *_: exit(7))
opened().writer().append(0, 1.0, 1)
os.kill(os.getpid(), signal.SIGTERM)
""")
    assert (rows, result.returncode) == (2, 7)


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), signal.SIGTERM)"], ids=["exit", "SIGTERM"])
@pytest.mark.parametrize("server_is_away", [False, True])
def test_last_rows_pass_a_full_backlog_or_are_counted_aloud(run, ending, server_is_away):
    result, rows = run(f"""
stream = opened()
stream.change(lambda spec: spec.model_copy(update={{"backlog_mb": 1e-6}}))
writer = stream.writer(timeout=0.2)
writer.append(0, 1.0, 1)
writer.flush(60)
def away(*_): raise tdstream.UnavailableError("the server is away")
if {server_is_away}: tdstream.store.log.Log.add = away
for _ in range(3):
    writer.append(0, 1.0, 1)
{ending}
""")
    assert (rows, "last 3 rows were not acknowledged" in result.stderr) == (1 if server_is_away else 4, server_is_away)


def test_a_writer_that_cannot_watch_for_sigterm_says_so(run):
    result, rows = run("""
import threading
stream = opened()
for _ in range(2):
    threading.Thread(target=lambda: stream.writer().append(0, 1.0, 1)).start()
""")
    assert rows == 2
    assert "only the main thread can watch for SIGTERM" in result.stderr


def test_a_writer_needs_nothing_posix(run):
    without = """
import logging, multiprocessing, os, random, signal, sys, concurrent.futures.thread, asyncio, numpy.random, redis
del os.register_at_fork, os.fork, signal.pthread_sigmask, signal.pthread_kill
sys.modules["fcntl"] = None
"""
    result, rows = run("with opened().writer() as writer:\n    writer.append(0, 1.0, 1)", before=without)
    assert (rows, result.stderr) == (1, "")
