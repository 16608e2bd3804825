"""`weir top` on a pseudo-terminal, read through a terminal emulator."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios

import pyte
import pytest

from harness import MIB, TIMEOUT_SECONDS, WEIR, wait_until, weir


class Top:
    def __init__(self, rig, *arguments, rows=30, columns=100, **environment):
        self.master, terminal = pty.openpty()
        self.screen = pyte.Screen(columns, rows)
        self.stream, self.raw = pyte.ByteStream(self.screen), b""
        self.set_size(rows, columns)
        inherited = {name: value for name, value in os.environ.items() if name not in ("LINES", "COLUMNS")}
        self.process = subprocess.Popen(
            [WEIR, "top", "--interval", "50ms", *arguments],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=inherited | {"TERM": "linux", "LC_ALL": "C.UTF-8"} | environment,
            start_new_session=True,
        )
        os.close(terminal)
        rig.callback(self.close)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
        self.master = None

    def set_size(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.screen.resize(rows, columns)

    def resize(self, rows, columns):
        self.set_size(rows, columns)
        self.process.send_signal(signal.SIGWINCH)

    def text(self):
        while select.select([self.master], [], [], 0)[0]:
            try:
                data = os.read(self.master, 65536)
            except OSError:
                break
            self.raw += data
            self.stream.feed(data)
        return "\n".join(self.screen.display)

    def expect(self, *texts, without=None):
        def is_shown():
            shown = self.text()
            return all(text in shown for text in texts) and (without is None or without not in shown)

        try:
            wait_until(is_shown)
        except AssertionError:
            pytest.fail(f"expected {texts} without {without!r} on:\n{self.text()}")

    def press(self, keys):
        os.write(self.master, keys)

    def status(self):
        wait_until(lambda: self.text() and self.process.poll() is not None)
        return self.process.returncode


def dirty_disk(rig, file_name="disk.img"):
    server = rig.serve(rig.image(file_name, 64 * MIB), "--memory", "64M", "--delay", "1h", name="cached")
    server.connect().pwrite(b"x" * 8 * MIB, 0)
    return server


def test_it_graphs_unwritten_data_against_its_marks_at_any_size(rig):
    dirty_disk(rig)
    top = Top(rig, rows=50, columns=120)
    top.expect("cached", "Unwritten: 8 MiB", "█", "┄ limit", "┄ high", "Written to stores", "SIZE", "q: quit")
    top.resize(24, 40)
    top.expect("UNWRITTEN", "┄ limit", without="READ/s")
    for rows, columns in (1, 1), (3, 12), (200, 700), (8, 200):
        top.resize(rows, columns)
        drawn = len(top.raw)
        wait_until(lambda: top.text() and len(top.raw) > drawn)
    top.resize(30, 100)
    weir("sync", "cached")
    top.expect("Unwritten: 0 B", "all is safe", "READ/s")
    top.press(b"q")
    assert top.status() == 0
    assert termios.tcgetattr(top.master)[3] & termios.ECHO


def test_disks_come_and_go_and_the_choice_stays(rig):
    top = Top(rig)
    top.expect("No disk is running")
    middle = rig.serve("--size", "2M", name="middle")
    top.expect("middle", "0 B of 2 MiB")
    first = rig.serve("--size", "1M", name="first")
    top.expect("disk 2 of 2", "0 B of 2 MiB")
    top.press(b"\x1b[A")
    top.expect("disk 1 of 2", "0 B of 1 MiB")

    os.killpg(first.pid, signal.SIGSTOP)
    top.expect("does not answer")
    os.killpg(first.pid, signal.SIGCONT)
    first.stop()
    top.expect("disk 1 of 1", "0 B of 2 MiB", without="first")
    middle.stop()
    top.expect("No disk is running", without="middle")


def test_it_shows_raw_and_compressed_data(rig):
    server = rig.serve("--size", "8M", "--compress", "lz4", "--delay", "0")
    server.connect().pwrite(b"text" * 65536, 0)
    Top(rig).expect("0 B raw", "in lz4 (ratio")


def test_it_shows_a_disk_that_is_down(rig):
    rig.serve("--size", "1M", name="dead").kill()
    Top(rig, "dead").expect("down", "weir stop dead")


def test_it_shows_throughput(rig):
    disk = rig.serve("--size", "8M").connect()
    top = Top(rig)
    top.expect("Written by clients: 0 B/s")
    wait_until(lambda: disk.pwrite(b"x" * MIB, 0) or "iB/s" in top.text().partition("Written by clients")[2][:20])


@pytest.mark.parametrize("locale, shown", [("C", "a?[2Jb??.img"), ("C.UTF-8", "a?[2Jbé.img")])
def test_odd_names_stay_text_in_any_locale(rig, locale, shown):
    dirty_disk(rig, os.fsdecode("a\x1b[2Jbé.img".encode()))
    top = Top(rig, "cached", LC_ALL=locale)
    top.expect(shown, "Unwritten: 8 MiB", "- limit" if locale == "C" else "┄ limit")
    assert top.raw.isascii() == (locale == "C")


def test_it_ends_when_its_terminal_does(rig):
    top = Top(rig)
    top.expect("No disk")
    top.hang_up()
    top.process.wait(TIMEOUT_SECONDS)


def test_without_a_fit_terminal_it_points_to_status(rig):
    assert "weir status" in weir("top", status=1).stderr
    for kind in "dumb", "no-such-terminal":
        top = Top(rig, TERM=kind, columns=200)
        assert top.status() == 1
        top.expect("weir status")
    assert "no disk named" in weir("top", "missing", status=1).stderr
    assert "--interval" in weir("top", "--interval", "0", status=2).stderr
