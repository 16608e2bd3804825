"""Weir itself inside the guest, on its kernel. One boot plays every script of scenes/, each in an empty folder."""

import shlex

import pytest

from guest import HERE, Guest
from harness import Rig

PLAY = """
results=$PWD
export HERE={here}
mount -t tmpfs tmpfs /mnt
head -c 4M /dev/urandom >/mnt/payload
for scene in {scenes}; do
    mkdir -p /mnt/$scene/mnt
    cd /mnt/$scene
    status=0
    BASH_ENV=$HERE/scene.sh bash -eux -o pipefail "$HERE"/scenes/$scene.sh &>$results/$scene.log || status=$?
    echo $status >status
    cp status $results/$scene.status
    touch $results/$scene.ended
    test $status = 0 || dmesg | tail -n 40
    rm -f ./*.img
done
"""


def pytest_generate_tests(metafunc):
    metafunc.parametrize("scene", sorted(path.stem for path in (HERE / "scenes").glob("*.sh")))


@pytest.fixture(scope="module")
def stage(kernel, request):
    scenes = [item.callspec.params["scene"] for item in request.session.items if item.module is request.module]
    with Rig() as rig:
        yield Guest(rig, PLAY.format(scenes=" ".join(scenes), here=shlex.quote(str(HERE))))


def test_scene(stage, scene):
    log = stage.folder / f"{scene}.log"
    try:
        stage.await_file(f"{scene}.ended")
    finally:
        print(log.read_text(errors="replace") if log.exists() else "", stage.console)
    assert (stage.folder / f"{scene}.status").read_text() == "0\n"
