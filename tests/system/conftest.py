"""Fixtures and markers of the system tests. harness.py has the rest.

def test_a_write_reads_back(rig):
    disk = rig.serve("--size", "16M").connect()
    disk.pwrite(b"hello", 0)
    assert disk.pread(5, 0) == b"hello"

$WEIR names the binary under test. pyproject.toml has the markers, and the time limit that
`@pytest.mark.timeout(SECONDS)` overrides.
"""

import functools
import os
import re
import signal
import zlib

import pytest

import libweir
from cgroups import memory_cgroup
from harness import MIB, WEIR, Rig, run

# A shell starts a background job with SIGINT ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def is_sanitized():
    return re.search(rb"__[at]san_init", WEIR.read_bytes()) is not None


def pytest_collection_modifyitems(items):
    """WEIR_TEST_PART=2/5 keeps the second of five parts. A test's part depends only on its name."""
    part, count = map(int, os.environ.get("WEIR_TEST_PART", "1/1").split("/"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == part - 1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    if item.get_closest_marker("unsanitized") and is_sanitized():
        pytest.skip("makes no sense under a sanitizer")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """libnbd swallows the exception of a time limit that expires inside one of its calls, and the test would pass."""
    report = (yield).get_result()
    marker = item.get_closest_marker("timeout")
    limit = float(marker.args[0] if marker else item.config.getini("timeout"))
    if report.passed and call.duration > limit - 0.5:
        report.outcome, report.longrepr = "failed", f"it reached its time limit of {limit:g} s"


@pytest.fixture(autouse=True)
def skip_at_sanitized_library(monkeypatch):
    """A test that uses libweir runs under a sanitizer only up to its first call of it."""
    if is_sanitized():
        monkeypatch.setattr(libweir, "library", lambda: pytest.skip("Python cannot load a sanitized library"))


@pytest.fixture(autouse=True)
def rig():
    """Every test has one, so that none can reach the user's own disks. A sanitizer's report fails the test."""
    with Rig() as rig:
        yield rig
        rig.print_output()


@pytest.fixture
def small_cgroup(rig):
    """A wrapper that runs a command in a new cgroup of 128 MiB, below the test's own."""
    try:
        return memory_cgroup(rig, 128 * MIB)
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")


@pytest.fixture
def mount_ext4(rig):
    """Mounts a new file system of that size, which the test may freeze and must unmount."""

    def mount(size_bytes):
        volume, place = rig.image("volume", size_bytes), rig.folder / "frozen"
        place.mkdir()
        run("mkfs.ext4", "-q", volume)
        if run("mount", "-o", "loop", volume, place, status=None).returncode:
            pytest.skip("cannot mount a loop device")
        return place

    return mount
