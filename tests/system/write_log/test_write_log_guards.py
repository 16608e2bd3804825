"""What a start and `weir recover` make of a write log after a crash. A refusal changes nothing."""

import gzip
import os
import shutil

import pytest

from crashes import BEFORE, commit_twice, patch
from harness import MIB, ROOT, run, weir


class LoggedCrash:
    """A file whose server was killed with flushed writes in its log alone."""

    def __init__(self, rig, name="disk"):
        self.rig, self.image, self.log = rig, rig.image(f"{name}.img", BEFORE), rig.image(f"{name}.log", 2 * MIB)
        self.after = self.crash()
        assert self.image.read_bytes() == BEFORE

    def serve(self, *options):
        return self.rig.serve(self.image, "--write-log", self.log, "--delay", "1h", *options)

    def crash(self):
        server = self.serve()
        disk = server.connect()
        after = commit_twice(disk)
        disk.flush()
        server.kill()
        return after

    def refused(self, *options):
        """Returns the message, which a start and a recovery must agree on."""
        files = [path for path in self.rig.folder.iterdir() if path.is_file()]
        contents = [path.read_bytes() for path in files]
        message = weir("serve", self.image, *options, status=1).stderr
        assert weir("recover", self.image, *options, status=1).stderr == message and message.count("\n") == 1
        assert [path.read_bytes() for path in files] == contents
        return message


@pytest.fixture
def crash(rig):
    return LoggedCrash(rig)


def test_recover_replays_once_and_frees_the_store(rig, crash):
    assert f"without its write log, {crash.log}" in crash.refused()
    assert (
        "Replayed 212 KiB of data and 64 KiB of zeroes" in weir("recover", crash.image, "--write-log", crash.log).stdout
    )
    assert "nothing to replay" in weir("recover", crash.image, "--write-log", crash.log).stdout
    assert crash.image.read_bytes() == crash.after
    rig.serve(crash.image)


def test_a_start_replays_a_store_that_was_renamed_and_has_grown(crash):
    crash.image = crash.image.rename(crash.image.with_name("renamed.img"))
    patch(crash.image, len(BEFORE), b"more" * 128)
    server = crash.serve()
    assert "from its write log" in server.log
    assert server.connect().pread(len(BEFORE) + 512, 0) == crash.after + b"more" * 128


def test_nothing_reads_a_store_that_needs_its_log(crash):
    for option in "--read-only", "--overlay":
        assert "has still to be replayed" in weir("serve", crash.image, option, status=1).stderr
    weir("recover", crash.image, "--write-log", crash.log)
    assert crash.serve("--read-only").status()["tiers"] == []


def test_a_blank_log_and_another_disks_are_refused(rig, crash):
    other = LoggedCrash(rig, "other")
    assert "it holds no log" in crash.refused("--write-log", rig.image("blank", MIB))
    assert f"it belongs to another disk, {other.image}" in crash.refused("--write-log", other.log)
    new = rig.folder / "new"
    weir("serve", crash.image, "--write-log", new, "--write-log-size", "1M", status=1)
    assert not new.exists()

    fresh = rig.image("fresh.img", MIB)
    assert "another disk" in weir("serve", fresh, "--write-log", other.log, "--force", status=1).stderr
    weir("recover", other.image, "--write-log", other.log)
    assert "add --force" in weir("serve", fresh, "--write-log", other.log, status=1).stderr
    rig.serve(fresh, "--write-log", other.log, "--force")


def test_a_copy_from_an_earlier_run_is_stale(rig, crash):
    old = shutil.copy(crash.log, rig.folder / "old.log")
    crash.crash()
    assert "it is stale, as" in crash.refused("--write-log", old)


def test_a_log_that_was_replayed_into_a_copy_is_not_taken_for_empty(rig, crash):
    copy = rig.folder / "copy.img"
    shutil.copy2(crash.image, copy)
    if not os.listxattr(copy):
        pytest.skip("this file system has no extended attributes")
    weir("recover", copy, "--write-log", crash.log)
    assert copy.read_bytes() == crash.after
    assert f"it belongs to another disk, {copy}" in crash.refused("--write-log", crash.log)


@pytest.mark.parametrize("option", ["--write-log", "--read-cache"])
def test_a_store_that_needs_its_log_is_not_taken_for_a_blank_ssd(rig, option):
    image = rig.image("disk.img", 4 * MIB)
    server = rig.serve(image, "--write-log", rig.image("log", MIB), "--delay", "1h")
    disk = server.connect()
    disk.pwrite(b"x" * 4096, 0)
    disk.flush()
    server.kill()
    message = weir("serve", rig.image("other.img", MIB), option, image, "--force", status=1, timeout=5).stderr
    assert "was not stopped cleanly" in message and image.read_bytes() == bytes(4 * MIB)


def test_a_log_that_was_given_up_is_stale_until_it_is_wiped(crash):
    weir("recover", "--force", crash.image)
    assert "has gone on without it" in crash.refused("--write-log", crash.log)
    patch(crash.log, 0, bytes(4096))
    assert crash.serve("--force").connect().pread(len(BEFORE), 0) == BEFORE


def test_a_store_that_was_written_to_since_is_refused(crash):
    patch(crash.image, 1024, b"a mount")
    assert "has been written to since" in crash.refused("--write-log", crash.log)
    weir("recover", "--force", crash.image, "--write-log", crash.log)
    assert crash.image.read_bytes() == crash.after


def test_damage_in_the_middle_is_refused_and_a_torn_tail_is_not(crash):
    whole = crash.log.read_bytes()
    patch(crash.log, 3 * 4096, b"rot")
    assert "it is damaged at byte 8192" in crash.refused("--write-log", crash.log)
    crash.log.write_bytes(whole)
    patch(crash.log, whole.rindex(b"WEIRWREC") + 4096, b"torn")
    weir("recover", crash.image, "--write-log", crash.log)
    assert crash.image.read_bytes()[: 2 * MIB] == crash.after[: 2 * MIB]


def test_a_file_system_is_erased_only_by_force(rig):
    image, ssd = rig.image("disk.img", MIB), rig.image("ssd", 8 * MIB)
    run("mkfs.ext4", "-q", ssd)
    before = ssd.read_bytes()
    assert "add --force" in weir("serve", image, "--write-log", ssd, status=1).stderr
    assert ssd.read_bytes() == before
    rig.serve(image, "--write-log", ssd, "--force").stop()
    assert run("blkid", "-p", ssd, status=None).stdout == ""
    rig.serve(image, "--write-log", ssd)


def test_a_forced_stop_keeps_what_was_flushed(rig):
    image, log = rig.image("disk.img", BEFORE), rig.image("log", 2 * MIB)
    server = rig.serve(image, "--write-log", log, "--delay", "1h")
    disk = server.connect()
    after = commit_twice(disk)
    disk.flush()
    message = weir("stop", "--force", server.name).stderr
    assert "is only in its write log" in message and "discarded" not in message
    server.wait()
    assert "without its write log" in weir("serve", image, status=1).stderr
    assert rig.serve(image, "--write-log", log).connect().pread(len(after), 0) == after


def test_a_sample_of_version_1_is_replayed_onto_a_store_that_has_grown(rig):
    """The sample's disk had 1 MiB and 512 bytes of dots."""
    image = rig.image("disk.img", b"." * 2 * MIB)
    log = rig.image("log", gzip.decompress((ROOT / "tests/fixtures/write-log-v1.gz").read_bytes()))
    try:
        os.setxattr(image, "user.weir.journal", b"write-log a2da9e51bce2a45f /old/log")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    weir("recover", image, "--write-log", log)
    after = b"a" * 4096 + b"b" * 4096 + bytes(8192)
    assert image.read_bytes() == after.ljust(MIB, b".") + (b"c" * 512).ljust(MIB, b".")
    assert os.listxattr(image) == []
