"""Boot and shutdown under real systemd and udev. Each class is one boot, and inspects the drives after it."""

import pytest

from guest import HERE
from harness import MIB, Rig, run
from systemd_guest import PAYLOAD, SystemdGuest, extract, make_ext4, scenes_of

LOGIN, FSTAB = HERE / "systemd/login", HERE / "systemd/fstab"


def play(folder, file_systems):
    """Beside the named file systems, the drive `raw` is blank and `outer` holds one as inner.img."""
    with Rig() as rig:
        (rig.folder / "files").mkdir()
        inner = make_ext4(rig.folder / "files/inner.img", "16M")
        drives = [rig.image("raw.img", 16 * MIB), make_ext4(rig.folder / "outer.img", "64M", holding=inner.parent)]
        drives += [make_ext4(rig.folder / f"{name}.img") for name in file_systems]
        yield SystemdGuest(rig, folder, drives)


def image_of(guest, name):
    return guest.folder.with_name(f"{name}.img")


def check_unmounted_with_payload(image):
    assert "needs_recovery" not in run("dumpe2fs", "-h", image).stdout
    run("e2fsck", "-fn", image)
    assert extract(image, "payload").read_bytes() == PAYLOAD


class Reboot:
    """What both boots must show."""

    def test_the_shutdown_is_orderly(self, guest):
        assert "reboot: Restarting system" in guest.console
        assert "ordering cycle" not in guest.console and "may not wait for the disk" not in guest.console

    def test_a_server_in_the_foreground_drains(self, guest):
        assert image_of(guest, "raw").read_bytes()[: len(PAYLOAD)] == PAYLOAD

    def test_a_file_on_another_mount_is_written_before_that_goes(self, guest):
        assert "needs_recovery" not in run("dumpe2fs", "-h", image_of(guest, "outer")).stdout
        check_unmounted_with_payload(extract(image_of(guest, "outer"), "inner.img"))

    def test_a_remote_store_is_written_before_the_network_goes(self, guest):
        check_unmounted_with_payload(image_of(guest, "remote"))


class TestLogin(Reboot):
    @pytest.fixture(scope="class")
    def guest(self, kernel):
        yield from play(LOGIN, ["remote", "straggler", "service"])

    @pytest.mark.parametrize("scene", scenes_of(LOGIN))
    def test_scene(self, guest, scene):
        guest.check_scene(scene)

    def test_a_mounted_partition_does_not_keep_a_disk_from_stopping(self, guest):
        assert 'stop of "parted" failed' not in guest.console

    def test_a_store_that_has_failed_does_not_hold_the_shutdown_for_ever(self, guest):
        assert "doomed: warning: at shutdown, the sync failed" in guest.console

    @pytest.mark.parametrize("drive", ["straggler", "service"])
    def test_a_disk_that_cannot_stop_yet_is_made_durable(self, guest, drive):
        run("e2fsck", "-p", "-E", "journal_only", image_of(guest, drive))
        check_unmounted_with_payload(image_of(guest, drive))


class TestFstab(Reboot):
    @pytest.fixture(scope="class")
    def guest(self, kernel):
        yield from play(FSTAB, ["remote", "auto"])

    @pytest.mark.parametrize("scene", scenes_of(FSTAB))
    def test_scene(self, guest, scene):
        guest.check_scene(scene)

    def test_a_drain_outlasts_an_unmount_that_is_cut_off(self, guest):
        assert "mnt-auto.mount: Unmounting timed out" in guest.console
        check_unmounted_with_payload(image_of(guest, "auto"))
