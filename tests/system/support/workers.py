"""Killing a server's worker, and keeping the next from starting."""

import contextlib
import os
import resource
import select
import signal
from pathlib import Path

from harness import MIB, TIMEOUT_SECONDS, wait_until


def kill(pid):
    """Returns once the process has ended."""
    watch = os.pidfd_open(pid)
    try:
        os.kill(pid, signal.SIGKILL)
        assert select.select([watch], [], [], TIMEOUT_SECONDS)[0]
    finally:
        os.close(watch)


def worker_of(server):
    return wait_until(lambda: server.status().get("worker_pid"), "a worker")


@contextlib.contextmanager
def without_worker(server):
    """Kills the worker, and keeps the next from starting until the end of the block."""
    worker = worker_of(server)
    os.kill(server.pid, signal.SIGSTOP)
    try:
        kill(worker)
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def starve_workers(server, starved=True):
    """Leaves the keeper too little address space for a new worker to map its arena."""
    used = int(Path(f"/proc/{server.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    limit = used + 4 * MIB if starved else resource.RLIM_INFINITY
    resource.prlimit(server.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
