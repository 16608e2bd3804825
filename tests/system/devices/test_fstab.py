"""mount.weir and umount.weir: lines that were written for tmpfs, and the conventions of mount(8)."""

import os
import stat
from pathlib import Path

import pytest

from devices import loop_devices, mount_entry, partition_table, unique_name, what_is_missing
from harness import KIB, MIB, WEIR, run, status_of, wait_until

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
USAGE, FAILURE = 1, 32


class Line:
    """Calls the helpers as mount(8) does, from the scratch folder."""

    def __init__(self, rig):
        self.folder, self.name = rig.folder, unique_name(rig)
        self.place = rig.folder / self.name
        for helper in "mount.weir", "umount.weir":
            (rig.folder / helper).symlink_to(WEIR)

    def mount(self, source, options, *flags, status=0):
        words = source, self.place, *flags, "-o", f"name={self.name},{options}"
        return run(self.folder / "mount.weir", *words, status=status, cwd=self.folder)

    def unmount(self, *flags, status=0):
        return run(self.folder / "umount.weir", self.place, *flags, status=status)

    def top(self):
        top = self.place.stat()
        return top.st_uid, top.st_gid, stat.S_IMODE(top.st_mode)

    def is_read_only(self):
        return bool(os.statvfs(self.place).f_flag & os.ST_RDONLY)


@pytest.fixture
def line(rig):
    return Line(rig)


def test_a_tmpfs_line(line):
    line.mount("tmpfs", "rw,nosuid,size=1G,uid=12,gid=34,mode=0710,inode64,huge=never,x-gvfs-hide")
    room = os.statvfs(line.place)
    assert line.top() == (12, 34, 0o710) and room.f_flag & os.ST_NOSUID
    assert room.f_favail >= room.f_bavail * room.f_frsize / (4 * KIB)
    assert status_of(line.name)["stores"] == [] and not (line.folder / "tmpfs").exists()


def test_a_line_that_compresses_has_room_for_any_data_by_default(line):
    assert "overcommit" in line.mount("tmpfs", "size=64M,memory=16M,compress=lz4", status=USAGE).stderr
    line.mount("tmpfs", "size=64M,compress=zstd")
    status = status_of(line.name)
    assert status["compression"]["algorithm"] == "zstd" and status["fill_ratio"] is None


def test_a_line_that_names_a_partition(rig, line):
    image = rig.image("disk.img", partition_table(16 * MIB, (MIB, 4 * MIB), (8 * MIB, 8 * MIB)))
    line.mount(image, "partition=2,mkfs")
    assert mount_entry(line.place)["source"].endswith("p2")
    (line.place / "file").write_text("kept")
    line.mount(image, "partition=2")
    for other in "partition=1", "defaults":
        assert "another part" in line.mount(image, other, status=FAILURE).stderr
    line.mount(image, "partition=2,remount,ro")
    assert line.is_read_only()
    line.unmount()
    assert not loop_devices(line.name) and b"kept" in image.read_bytes()[8 * MIB :]


def test_an_overlay_is_taken_neither_for_its_base_nor_for_a_memory_disk(rig, line):
    image = rig.image("disk.img", 16 * MIB)
    run("mkfs.ext4", "-q", image)
    line.mount(image, "overlay")
    line.mount(image, "overlay")
    for source, options in (image, "defaults"), ("tmpfs", "size=16M"):
        assert "another disk" in line.mount(source, options, status=FAILURE).stderr
    line.unmount()
    line.mount(image, "defaults")
    assert "another disk" in line.mount(image, "overlay", status=FAILURE).stderr


def test_the_defaults_are_those_of_tmpfs(line):
    line.mount("tmpfs", "defaults")
    assert line.top() == (0, 0, 0o1777)
    half = status_of(line.name)["size_bytes"]
    line.unmount()
    line.mount("none", "size=2%")
    assert line.top() == (0, 0, 0o755)
    assert status_of(line.name)["size_bytes"] == pytest.approx(half / 25, abs=8 * KIB)


@pytest.mark.parametrize("option, size", [("nr_blocks=2k", 2048 * os.sysconf("SC_PAGESIZE")), ("size=999999", 1003520)])
def test_sizes_as_tmpfs_reads_them(line, option, size):
    line.mount("tmpfs", option)
    assert status_of(line.name)["size_bytes"] == size


@pytest.mark.parametrize("count", [100, 100 * KIB])
def test_the_number_of_inodes(line, count):
    line.mount("tmpfs", f"size=64M,nr_inodes={count}")
    assert count <= os.statvfs(line.place).f_favail <= count * 1.01 + 32


@pytest.mark.parametrize(
    "option, status",
    [(option, FAILURE) for option in ("size=0", "nr_inodes=0", "nr_inodes=1m", "huge=always", "mpol=bind:0")]
    + [(option, FAILURE) for option in ("usrquota", "casefold", "nr_inodes=99,fs=xfs", "nonsense")]
    + [(option, USAGE) for option in ("size=lots", "uid=", "gid=nobody-here", "noswap=1", "nr_blocks=1%", 'a="b')],
)
def test_an_option_that_cannot_be_honoured_is_an_error(line, option, status):
    assert line.mount("tmpfs", f"size=8M,{option}", status=status).stderr.count("\n") == 1
    assert mount_entry(line.place) is None and loop_devices(line.name) == []


def test_quota_options_reach_ext4_unless_the_line_was_written_for_tmpfs(line):
    line.mount("none", "size=16M,usrquota")
    assert "usrquota" in run("findmnt", "--noheadings", "--output", "OPTIONS", line.place).stdout


def test_sloppy_turns_that_into_a_warning(line):
    assert "huge=always" in line.mount("tmpfs", "size=8M,huge=always", "-s").stderr
    assert mount_entry(line.place)


def test_a_bare_word_is_a_store_only_if_it_exists(line):
    assert "ambiguous" in line.mount("shm", "size=8M", status=USAGE).stderr
    assert not (line.folder / "shm").exists()
    for source in "disk.img", "./shm", "shm":
        line.mount(source, "size=8M")
        line.unmount()
        assert (line.folder / source).stat().st_size == 8 * MIB


def test_the_source_is_the_first_member_of_a_stripe(line):
    line.mount("a.img", "store=b.img,store=c.img,size=8M")
    members = [Path(store["name"]).name for store in status_of(line.name)["stores"]]
    assert members == ["a.img", "b.img", "c.img"]


def test_a_read_only_memory_disk(line):
    line.mount("tmpfs", "ro,size=8M,uid=5")
    assert line.is_read_only() and line.top() == (5, 0, 0o1777) and not list(line.place.iterdir())
    line.mount("tmpfs", "remount,rw,size=8M,uid=5")
    (line.place / "file").touch()


def test_a_remount_refuses_what_cannot_change(line):
    line.mount("disk.img", "size=8M,durability=safe")
    line.mount("disk.img", "remount,size=8192k,durability=safe,noexec")
    assert "noexec" in mount_entry(line.place)["options"]
    for option in "durability=through", "memory=4M", "mode=700", "discard":
        said = line.mount("disk.img", f"remount,ro,size=8M,{option}", status=FAILURE).stderr
        assert f"{option.partition('=')[0]} cannot change" in said and not line.is_read_only()


@pytest.mark.parametrize("source", ["tmpfs", "disk.img"])
def test_a_remount_grows_the_disk(line, source):
    """mount(8) puts the options of fstab before those of the command."""
    line.mount(source, "size=320M,fs=xfs")
    line.mount(source, "remount,size=320M,fs=xfs,size=640M")
    room = os.statvfs(line.place)
    assert room.f_blocks * room.f_frsize > 500 * MIB
    assert source != "tmpfs" or status_of(line.name)["memory_bytes"] == 640 * MIB
    assert "cannot shrink" in line.mount(source, "remount,ro,size=400M", status=FAILURE).stderr
    assert not line.is_read_only()
    line.mount(source, "remount,ro,size=320M,fs=xfs")
    assert line.is_read_only() and status_of(line.name)["size_bytes"] == 640 * MIB


@pytest.mark.parametrize("source", ["none", "disk.img"])
def test_a_remount_with_the_options_of_the_mount_table(line, source):
    """Without a line in fstab, mount(8) passes the device and the options that the kernel shows."""
    line.mount(source, "size=8M")
    options = mount_entry(line.place)["options"]
    assert "discard" in options
    line.mount(status_of(line.name)["device"], "remount,ro,relatime,discard")
    assert line.is_read_only()


def test_nofail_excuses_only_a_missing_store(line, rig):
    line.mount("absent.img", "rw", status=FAILURE)
    assert "does not exist" in line.mount("absent.img", "nofail").stderr
    line.mount(rig.image("blank.img", 8 * MIB), "nofail", status=FAILURE)
    assert mount_entry(line.place) is None


def test_the_flags(line):
    line.mount("tmpfs", "size=8M", "-x", status=USAGE)
    line.mount("tmpfs", "size=8M", "-t", "nfs", status=USAGE)
    line.mount("tmpfs", "size=8M,memory=1M", "-f", status=USAGE)
    line.unmount(status=FAILURE)
    line.unmount("-x", status=USAGE)
    printed = line.mount("tmpfs", "size=320M", "-nv", "-t", "weir.xfs").stdout
    assert (mount_entry(line.place)["source"], mount_entry(line.place)["fstype"]) == (printed.strip(), "xfs")
    (line.place / "file").write_text("kept")
    with open(line.place / "file"):
        line.unmount("-l", status=FAILURE)
        assert not line.is_read_only()
        assert "remounted read-only" in line.unmount("-r").stderr and line.is_read_only()
    assert "unmounted" in line.unmount("-v").stdout


def test_another_namespace(line, rig):
    other = rig.spawn("unshare", "--mount", "sleep", "600")
    namespace = f"/proc/{other.pid}/ns/mnt"
    wait_until(lambda: Path(f"/proc/{other.pid}/comm").read_text() == "sleep\n", "the namespace")
    line.mount("tmpfs", "size=8M", "-N", namespace)
    assert mount_entry(line.place) is None and str(line.place) in Path(f"/proc/{other.pid}/mounts").read_text()
    line.unmount("-N", other.pid)
    assert str(line.place) not in Path(f"/proc/{other.pid}/mounts").read_text()


@pytest.mark.parametrize("options, makes_holes", [("rw", False), ("discard", True), ("discard,nodiscard", False)])
def test_only_the_users_own_discard_makes_holes(line, rig, options, makes_holes):
    image = rig.image("disk.img", 0)
    run("fallocate", "--length", 32 * MIB, image)
    line.mount(image, f"mkfs,{options}")
    run("fstrim", line.place)
    line.unmount()
    assert (image.stat().st_blocks * 512 < 32 * MIB) == makes_holes
