"""`weir bench`: the shape of its results, the safety of a target's data, and that it leaves nothing. Never speed."""

import contextlib
import json
import os
import pty
import random
import signal
import subprocess
from pathlib import Path

import pytest

from harness import KIB, MIB, WEIR, wait_until, weir
from workers import starve_workers, without_worker

QUICK = ["--size", "1M", "--time", "1ms"]
READING = {"dd_read_first", "dd_read_later", "dd_two_readers", "char_input", "block_input", "random_seeks"}
WRITING = {"dd_write_first", "dd_write_later", "char_output", "block_output", "rewrite"}
UNSERVED = {"memcpy", "pread", "embedded", "embedded-wired"}
SERVED = {"direct", "window", "ephemeral", "direct-wired", "nbd", "nbd-wired"}
DATA = random.Random(1).randbytes(2 * MIB)


def bench(*arguments, **options):
    results = json.loads(weir("bench", *QUICK, "--format", "json", *arguments, **options).stdout)
    return {subject["name"]: subject for subject in results["subjects"]}


def refusal(*arguments, status=1):
    done = weir("bench", *QUICK, *arguments, status=status)
    assert done.stdout == "" and done.stderr.count("\n") == 1
    return done.stderr


def disk_status(name):
    return json.loads(weir("status", name, "--format", "json", status=None).stdout or "null")


def need_driver(driver):
    done = weir("bench", *QUICK, "--only", driver, status=None)
    if done.returncode != 0:
        pytest.skip(done.stderr)


def test_a_comparison_has_every_row_or_a_reason_and_leaves_nothing(rig):
    scratch = rig.folder / "scratch"
    scratch.mkdir()
    subjects = bench(env={**os.environ, "TMPDIR": str(scratch)})
    assert set(subjects) >= UNSERVED | SERVED | {"fuse", "kernel"}
    for name, subject in subjects.items():
        if subject["state"] == "skipped":
            assert name not in UNSERVED | SERVED or name.endswith("-wired")
            assert subject["reason"] and not subject["phases"]
            continue
        assert set(subject["phases"]) == READING | WRITING
        assert subject["phases"]["dd_write_first"]["bytes"] == subject["phases"]["dd_read_first"]["bytes"] == MIB
        for key, row in subject["phases"].items():
            assert row["bytes"] == row["blocks"] * (64 if key.startswith("dd_") else 8) * KIB > 0
            assert row["bytes_per_second"] == pytest.approx(row["bytes"] / row["seconds"])
            assert set(row["machine"]) == {"context_switches", "tlb_shootdowns"}
            assert set(row["client"]) == set(row["server"]) == {"cpu_seconds", "context_switches", "page_faults"}
            assert None not in row["client"].values()
            assert (row["server"]["page_faults"] is None) == (name in UNSERVED)
    assert not [*rig.run_dir.iterdir(), *scratch.iterdir()]


def test_counts_are_charged_to_the_side_that_caused_them():
    subjects = bench("--only", "ephemeral,nbd", "--size", "4M")
    read = subjects["ephemeral"]["phases"]["dd_read_first"]
    assert read["client"]["page_faults"] >= read["blocks"]
    write = subjects["nbd"]["phases"]["dd_write_first"]
    assert write["server"]["page_faults"] > 0 and write["server"]["cpu_seconds"] > 0
    assert write["client"]["context_switches"] + write["server"]["context_switches"] > 0


def test_the_table_fits_80_columns_and_says_what_was_skipped(rig):
    done = weir("bench", *QUICK, "--only", "nbd,pread,memcpy", env={**os.environ, "TMPDIR": str(rig.folder / "no")})
    lines = done.stdout.splitlines()
    assert max(map(len, lines)) <= 80 and done.stderr == ""
    assert sum(line.startswith("nbd ") for line in lines) == len(READING | WRITING)
    assert "pread was skipped: cannot make a file" in done.stdout


def test_a_terminal_gets_progress_that_is_then_erased():
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        with open(theirs, "wb") as terminal:
            command = [WEIR, "bench", "--size", "1M", "--time", "30ms", "--only", "memcpy"]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
        shown = b""
        with contextlib.suppress(OSError):
            while more := screen.read(4096):
                shown += more
    assert b"% memcpy: " in shown and shown.endswith(b"\r\033[K") and b"\033" not in done.stdout


@pytest.mark.parametrize("kind", ["file", "name", "uri"])
def test_a_target_is_written_only_with_write_and_only_within_size(rig, kind):
    target = image = rig.image("disk.img", DATA)
    if kind != "file":
        server = rig.serve(image)
        target = server.name if kind == "name" else server.uri

    def content():
        return image.read_bytes() if kind == "file" else server.connect().pread(len(DATA), 0)

    subjects = bench(target)
    assert list(subjects) == {"file": ["file"], "name": ["direct", "window", "ephemeral", "nbd"], "uri": ["nbd"]}[kind]
    for subject in subjects.values():
        assert set(subject["phases"]) == READING
        assert (subject["phases"]["block_input"]["server"]["cpu_seconds"] is None) == (kind == "file")
    assert content() == DATA

    assert all(set(subject["phases"]) == READING | WRITING for subject in bench(target, "--write").values())
    assert content()[:MIB] != DATA[:MIB] and content()[MIB:] == DATA[MIB:]


def test_a_small_file_neither_grows_nor_loses_its_odd_end(rig):
    image = rig.image("odd.img", DATA[: 64 * KIB + 5])
    assert bench(image, "--write")["file"]["phases"]["rewrite"]["span_bytes"] == 64 * KIB
    assert image.read_bytes()[64 * KIB :] == DATA[64 * KIB : 64 * KIB + 5]


def test_write_refuses_a_store_in_use_a_read_only_disk_and_a_doubtful_name(rig):
    image = rig.image("disk.img", DATA)
    server = rig.serve(image, "--read-only")
    assert "in use" in refusal(image, "--write")
    assert "read-only" in refusal(server.name, "--write")
    assert "read-only" in refusal(server.uri, "--write")
    rig.image(server.name, DATA)
    assert "both" in weir("bench", server.name, "--write", cwd=rig.folder, status=2).stderr
    assert image.read_bytes() == DATA


@pytest.mark.root
@pytest.mark.parametrize("driver", ["fuse", "kernel"])
def test_a_mounted_disk_can_be_read_but_by_no_name_written(rig, driver):
    need_driver(driver)
    folder = rig.folder / "mounted"
    folder.mkdir()
    socket = ["--socket", rig.folder / "nbd"] if driver == "fuse" else []
    weir("mount", "--size", "16M", "--name", "held", "--via", driver, *socket, folder)
    rig.callback(weir, "stop", "held")
    (folder / "kept").write_bytes(DATA)
    status = disk_status("held")
    for target in "held", status["device"], *status.get("uris", []):
        assert "mounted" in refusal(target, "--write")
        assert {subject["state"] for subject in bench(target).values()} == {"measured"}
    assert (folder / "kept").read_bytes() == DATA


def test_a_disk_with_no_worker_to_say_whether_it_is_mounted_is_refused(rig):
    image = rig.image("disk.img", DATA)
    server = rig.serve(image)
    with without_worker(server):
        starve_workers(server)
    wait_until(lambda: (disk_status(server.name) or {}).get("state") == "restarting")
    assert "no worker" in refusal(server.name, "--write")


def test_a_failing_target_is_reported_with_its_phase(rig):
    server = rig.nbdkit("--filter=error", "memory", "2M", "error-pread-rate=100%")
    done = weir("bench", *QUICK, server.uri, "--write", "--format", "json", status=1)
    (subject,) = json.loads(done.stdout)["subjects"]
    assert subject["state"] == "failed" and set(subject["phases"]) == {"dd_write_first", "dd_write_later"}
    assert '"dd read, first" failed at byte 0: Input/output error' in done.stderr


@pytest.mark.parametrize(
    "subject, how",
    [
        ("direct", signal.SIGINT),
        ("nbd", signal.SIGTERM),
        ("nbd", signal.SIGKILL),
        pytest.param("fuse", signal.SIGINT, marks=pytest.mark.root),
        pytest.param("kernel", signal.SIGHUP, marks=pytest.mark.root),
    ],
)
def test_an_interrupted_run_leaves_nothing(rig, subject, how):
    if subject in ("fuse", "kernel"):
        need_driver(subject)
    process = rig.spawn("env", "--default-signal", WEIR, "bench", "--size", "1M", "--time", "1h", "--only", subject)

    def busy_status():
        status = disk_status(f"bench-{process.pid}")
        return status if status and status["resident_bytes"] >= MIB else None

    status = wait_until(busy_status, "the temporary disk to fill")
    backing = Path("/sys/block", Path(status.get("device", "none")).name, "loop/backing_file")
    os.killpg(process.pid, how)
    assert process.wait() == -how
    if how == signal.SIGKILL:
        wait_until(lambda: not any(rig.run_dir.iterdir()), "the disk to stop")
    else:
        assert not process.pids() and not Path(f"/proc/{status['keeper_pid']}").exists()
    assert not any(rig.run_dir.iterdir())
    with contextlib.suppress(OSError):
        assert f"bench-{process.pid}" not in backing.read_text()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--only", "direct,"], "choose from memcpy, pread"),
        (["--size", "64"], "at least 1M"),
        (["--size", "1000T"], "over half of"),
        (["--time", "0"], "needs some time"),
        (["--time", "soon"], "--time"),
        (["--format", "xml"], "table or json"),
        (["one", "two"], "too many"),
    ],
)
def test_wrong_usage(arguments, words):
    assert words in refusal(*arguments, status=2)


def test_unusable_targets(rig):
    os.mkfifo(rig.folder / "fifo")
    assert "not a file or a block device" in refusal(rig.folder / "fifo")
    assert "No such file" in refusal(rig.folder / "missing", "--write")
    assert "smaller than one block" in refusal(rig.image("tiny", 100))
    assert "cannot connect" in refusal(f"nbd+unix:///?socket={rig.folder}/missing")
