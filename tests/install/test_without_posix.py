"""The checks for Windows, in a Python from which the parts that Windows lacks have been taken."""

import subprocess
import sys

from tests.cli.helpers import ROOT

# Libraries choose by sys.platform, so they load first.
WITHOUT_POSIX = """
import os, signal, sys
import click, duckdb, numba, psutil, pyarrow.csv, redis, scipy.sparse.linalg, threadpoolctl

for module in "fcntl resource termios tty pty pwd grp".split():
    sys.modules[module] = None
for name in (
    "fork register_at_fork sysconf getuid geteuid getpgid killpg setsid sched_getaffinity statvfs pread pwrite fchown "
    "fchmod posix_fadvise fdatasync O_DIRECTORY O_NONBLOCK"
).split():
    delattr(os, name)
for name in (
    "SIGHUP SIGKILL SIGQUIT SIGPIPE SIGALRM SIGUSR1 SIGCHLD SIGCONT alarm setitimer pthread_sigmask pthread_kill"
).split():
    delattr(signal, name)

from tests.install.windows import check

sys.stdout.reconfigure(encoding="cp1252", errors="strict")
check(sys.argv[1])
"""


def test_fit_and_a_client_with_a_url_need_nothing_posix(server_url):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_POSIX, server_url], cwd=ROOT, capture_output=True, encoding="cp1252"
    )
    assert done.returncode == 0, done.stderr
    assert "all passed" in done.stdout
